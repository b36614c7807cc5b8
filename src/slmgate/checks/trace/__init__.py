"""Finds the step between a fine-tune and its server that made the model worse."""
