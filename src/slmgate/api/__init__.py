"""The public verbs, `Project` and the Trainer callback."""
