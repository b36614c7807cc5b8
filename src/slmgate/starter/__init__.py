"""The first five minutes: `init` and `demo`."""
