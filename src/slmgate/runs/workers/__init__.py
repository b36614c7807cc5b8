"""Spreads inference over the workers of a Dask cluster."""
