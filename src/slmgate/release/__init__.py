"""What a person asks for: one module to a verb."""
