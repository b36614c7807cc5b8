"""A model as the scorer, and its calibration against people's labels."""
