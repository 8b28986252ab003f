"""The private names of TensorFlow 2."""
