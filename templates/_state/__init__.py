"""What a template has recorded, its paths, and the saved values that wait for them."""
