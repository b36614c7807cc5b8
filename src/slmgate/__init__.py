"""Decide whether a small language model may ship.

The functions here are the command line's verbs, and return the types in `slmgate.results`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slmgate.data.examples import Columns as Columns
    from slmgate.files.rows import Reading as Reading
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

# Each name's module, imported on first use so that the command line starts quickly.
_MODULES = {
    "Columns": "data.examples",
    "Reading": "files.rows",
    "bisect": "release.bisect",
    "build": "release.build",
    "canary": "release.canary",
    "compare": "release.compare",
    "data_add": "release.datasets",
    "data_diff": "release.datasets",
    "data_fetch": "release.datasets",
    "data_incident": "release.labels",
    "data_list": "release.datasets",
    "data_relabel": "release.labels",
    "data_sample": "release.datasets",
    "data_show": "release.datasets",
    "data_verify": "release.datasets",
    "demo": "release.start",
    "device": "release.device",
    "doctor": "release.device",
    "export": "release.export",
    "gate": "release.gate",
    "history": "release.history",
    "init": "release.start",
    "judge_calibrate": "release.judge",
    "judge_sheet": "release.judge",
    "list_runs": "release.listing",
    "measure": "release.device",
    "overlap": "release.overlap",
    "pack": "release.pack",
    "plan": "release.plan",
    "promote": "release.promote",
    "run": "release.run",
    "show": "release.run",
    "sql": "release.listing",
    "sweep": "release.sweep",
    "unpack": "release.pack",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'slmgate' has no attribute {name!r}")
    return getattr(import_module(f"slmgate.{_MODULES[name]}"), name)
