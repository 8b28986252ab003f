"""Checkpoints, Keras files and `load`."""
