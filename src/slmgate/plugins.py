"""Finds backends and scorers by name. Built-in ones register the same way as a plugin's."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any, Literal

from slmgate.errors import ConfigError
from slmgate.settings import Place, suggest

Kind = Literal["backend", "scorer"]


@cache
def _installed() -> EntryPoints:
    everything = entry_points()
    return EntryPoints(point for kind in ("backend", "scorer") for point in everything.select(group=f"slmgate.{kind}s"))


def plugin_names(kind: Kind) -> list[str]:
    return sorted(_installed().select(group=f"slmgate.{kind}s").names)


def load_plugin(kind: Kind, name: str, place: Place) -> Any:
    if name not in plugin_names(kind):
        raise ConfigError(f"{place}: unknown {kind} {name!r}. {suggest(name, plugin_names(kind))}")
    return _installed().select(group=f"slmgate.{kind}s")[name].load()
