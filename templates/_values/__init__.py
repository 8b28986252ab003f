"""`with_values`."""
