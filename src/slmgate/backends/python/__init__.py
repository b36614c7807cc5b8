"""Models that are Python values: a function, outputs that are at hand, and a model that is already loaded."""
