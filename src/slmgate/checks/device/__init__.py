"""The device lane: agreement with a reference, the context limit, speed and memory."""
