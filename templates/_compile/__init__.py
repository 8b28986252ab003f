"""`compile=True`: which graph serves a call, and the short ways to run it."""
