"""Other tools' logs and harnesses."""
