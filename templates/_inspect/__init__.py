"""`with_outputs`, `summary`, and the names of ops."""
