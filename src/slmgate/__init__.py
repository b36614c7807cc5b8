"""Decide whether a small language model may ship.

The functions here are the command line's verbs, and return the types in `slmgate.results`.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, so that the command line starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
