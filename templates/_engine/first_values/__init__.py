"""Rule 1: an initial value counts once, so whatever is meant to happen on each call is refused."""
