"""Reads Python's stack, source and heap: which call is this, and on whose behalf."""
