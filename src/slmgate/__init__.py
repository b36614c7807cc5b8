"""Decide whether a small language model may ship.

The functions here are the command line's verbs, and return the types in `slmgate.results`.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, so that the command line starts quickly.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)

# The callback imports transformers, which `from slmgate import *` and `help(slmgate)` must not need.
__all__ = [name for name in _names if name not in ("GateCallback", "errors", "results")]


def __dir__() -> list[str]:
    return [*__all__, "errors", "results"]
