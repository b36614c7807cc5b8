"""Benchmarks, which borrow the tests' servers and simulations."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
