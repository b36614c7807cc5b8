"""From two runs and a policy to a decision."""
