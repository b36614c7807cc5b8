"""Examples, released datasets and the overlap check."""
