"""Runs lm-evaluation-harness on our backends: it writes the questions and marks the answers, and we answer."""
