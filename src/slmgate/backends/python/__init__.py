"""Models that are Python values: a function, existing outputs, and a model that is already loaded."""
