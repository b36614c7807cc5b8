"""Decide whether a small language model may ship.

The functions here are the command line's verbs, and return the types in `slmgate.results`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slmgate.release.bisect import bisect as bisect
    from slmgate.release.build import build as build
    from slmgate.release.canary import canary as canary
    from slmgate.release.compare import compare as compare
    from slmgate.release.datasets import data_add as data_add
    from slmgate.release.datasets import data_diff as data_diff
    from slmgate.release.datasets import data_fetch as data_fetch
    from slmgate.release.datasets import data_list as data_list
    from slmgate.release.datasets import data_sample as data_sample
    from slmgate.release.datasets import data_show as data_show
    from slmgate.release.datasets import data_verify as data_verify
    from slmgate.release.device import device as device
    from slmgate.release.device import doctor as doctor
    from slmgate.release.device import measure as measure
    from slmgate.release.export import export as export
    from slmgate.release.gate import gate as gate
    from slmgate.release.history import history as history
    from slmgate.release.judge import judge_calibrate as judge_calibrate
    from slmgate.release.judge import judge_sheet as judge_sheet
    from slmgate.release.labels import data_incident as data_incident
    from slmgate.release.labels import data_relabel as data_relabel
    from slmgate.release.listing import list_runs as list_runs
    from slmgate.release.listing import sql as sql
    from slmgate.release.overlap import overlap as overlap
    from slmgate.release.pack import pack as pack
    from slmgate.release.pack import unpack as unpack
    from slmgate.release.plan import plan as plan
    from slmgate.release.promote import promote as promote
    from slmgate.release.run import run as run
    from slmgate.release.run import show as show
    from slmgate.release.start import demo as demo
    from slmgate.release.start import init as init
    from slmgate.release.sweep import sweep as sweep

# Each verb's module in `slmgate.release`, imported on first use so that the command line starts quickly.
_VERBS = {
    "bisect": "bisect",
    "build": "build",
    "canary": "canary",
    "compare": "compare",
    "data_add": "datasets",
    "data_diff": "datasets",
    "data_fetch": "datasets",
    "data_incident": "labels",
    "data_list": "datasets",
    "data_relabel": "labels",
    "data_sample": "datasets",
    "data_show": "datasets",
    "data_verify": "datasets",
    "demo": "start",
    "device": "device",
    "doctor": "device",
    "export": "export",
    "gate": "gate",
    "history": "history",
    "init": "start",
    "judge_calibrate": "judge",
    "judge_sheet": "judge",
    "list_runs": "listing",
    "measure": "device",
    "overlap": "overlap",
    "pack": "pack",
    "plan": "plan",
    "promote": "promote",
    "run": "run",
    "show": "run",
    "sql": "listing",
    "sweep": "sweep",
    "unpack": "pack",
}
__all__ = sorted(_VERBS)


def __getattr__(name: str) -> object:
    if name not in _VERBS:
        raise AttributeError(f"module 'slmgate' has no attribute {name!r}")
    return getattr(import_module(f"slmgate.release.{_VERBS[name]}"), name)
