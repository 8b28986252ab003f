"""Rule 7: makes a real variable, in whatever trace or loop it is asked for."""
