"""A verdict from unlabelled traffic, for which only the disagreements are labelled."""
