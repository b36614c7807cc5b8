"""Decide whether a small language model may ship.

The functions here are the command line's verbs, and return the types in `slmgate.results`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slmgate.release.build import build as build
    from slmgate.release.compare import compare as compare
    from slmgate.release.gate import gate as gate
    from slmgate.release.plan import plan as plan
    from slmgate.release.promote import promote as promote
    from slmgate.release.run import run as run
    from slmgate.release.run import show as show
    from slmgate.release.start import demo as demo
    from slmgate.release.start import init as init

# Each verb's module in `slmgate.release`, imported on first use so that the command line starts quickly.
_VERBS = {
    "build": "build",
    "compare": "compare",
    "gate": "gate",
    "plan": "plan",
    "promote": "promote",
    "demo": "start",
    "init": "start",
    "run": "run",
    "show": "run",
}
__all__ = sorted(_VERBS)


def __getattr__(name: str) -> object:
    if name not in _VERBS:
        raise AttributeError(f"module 'slmgate' has no attribute {name!r}")
    return getattr(import_module(f"slmgate.release.{_VERBS[name]}"), name)
