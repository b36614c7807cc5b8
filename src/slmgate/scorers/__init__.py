"""From an example and a generation to a score."""
