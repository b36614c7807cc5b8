"""The checks of a release. Each module here that defines a `Check` adds it to every decision."""
