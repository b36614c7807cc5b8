"""Gating during training: a callback for the Trainer of transformers, and logging to MLflow."""
