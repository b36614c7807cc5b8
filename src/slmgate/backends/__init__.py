"""Runtimes that turn requests into generations."""
