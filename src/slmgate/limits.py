"""Limits on input sizes. They are far above real use, and make a wrong file fail quickly."""

MAX_LINE_BYTES = 16 * 2**20
MAX_NESTING = 100
MAX_OUTPUT_BYTES = 16 * 2**20
MAX_UNPACKED_BYTES = 2 * 2**30
MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
MAX_CONFIG_VALUES = 100_000
