"""Conversations of several steps: the model calls tools, reads their results, and answers each of the user's turns."""
