"""Variables as values: `with_values`, `apply`, recomputation and stacking, which all bind variables for one call."""
