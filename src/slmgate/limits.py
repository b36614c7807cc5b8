"""Bounds on what is read, well above real use, so that a wrong file is refused quickly."""

MAX_LINE_BYTES = 16 * 2**20
MAX_NESTING = 100
MAX_OUTPUT_BYTES = 16 * 2**20
MAX_UNPACKED_BYTES = 2 * 2**30
MAX_CONFIG_VALUES = 100_000
