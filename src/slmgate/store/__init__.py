"""The SQLite store of generations and runs."""
