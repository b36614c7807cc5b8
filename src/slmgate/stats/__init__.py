"""Intervals, tests and corrections on plain arrays."""
