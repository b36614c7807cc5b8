"""Runs lm-evaluation-harness on slmgate's backends. The harness builds the prompts and scores the answers."""
