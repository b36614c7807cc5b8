"""Reading, writing and hashing files."""
