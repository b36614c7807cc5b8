"""Decide whether a small language model may ship."""
