"""Merges, converts, quantizes and repairs the model that ships."""
