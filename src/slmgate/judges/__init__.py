"""Pairwise judging and the calibration of judges."""
