"""From a model and a task to a stored, scored run."""
