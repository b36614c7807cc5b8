"""The main commands as functions, one module per command."""
