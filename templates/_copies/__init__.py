"""Clones, deep copies and pickles."""
