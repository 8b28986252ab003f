"""Rule 2: `get_variable`, and what else TF1's code expects of variables that go by name."""
