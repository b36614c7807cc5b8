"""What programs may depend on, one fact to a line. Run this file to add today's facts to surface.txt."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import msgspec
import typer

import slmgate
import slmgate.results
from slmgate.cli.main import app
from slmgate.plugins import load_plugin, plugin_names
from slmgate.runs.options import RunOptions
from slmgate.settings import Place

RECORD = Path(__file__).with_name("surface.txt")
MODULES = [
    *(f"results.{module.name}" for module in pkgutil.iter_modules(slmgate.results.__path__)),
    *(
        "records",
        "errors",
        "backends.base",
        "scorers.base",
        "config.spec",
        "config.policy",
        "config.device",
        "config.canary",
    ),
]
OTHER_CLASSES = ["slmgate.data.examples.Columns", "slmgate.files.rows.Reading"]


def facts():
    return {*_functions(), *_classes(), *_plugin_settings(), *_commands(typer.main.get_command(app), "slmgate")}


def _functions():
    for name in filter(str.islower, slmgate.__all__):
        for place, p in enumerate(inspect.signature(getattr(slmgate, name)).parameters.values()):
            position = f" at {place}" if p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL) else ""
            yield f"slmgate.{name}({p.name}{position}{'' if p.default is p.empty else f' = {p.default!r}'})"
    yield from (f"run option {name}" for name in RunOptions.__annotations__)


def _classes():
    places = {}
    for module in (importlib.import_module(f"slmgate.{name}") for name in MODULES):
        own = {name: kind for name, kind in vars(module).items() if getattr(kind, "__module__", "") == module.__name__}
        places |= {f"{module.__name__}.{name}": kind for name, kind in own.items() if not name.startswith("_")}
    places |= {place: pkgutil.resolve_name(place) for place in OTHER_CLASSES}
    for place, kind in places.items():
        if inspect.isclass(kind):
            members = kind.__struct_encode_fields__ if issubclass(kind, msgspec.Struct) else vars(kind)
            yield place
            yield from (f"{place}.{name}" for name in members if not name.startswith("_"))


def _plugin_settings():
    for kind in ("backend", "scorer"):
        for name in plugin_names(kind):
            yield from (f"{kind} {name}: {key}" for key in load_plugin(kind, name, Place()).Settings.__struct_fields__)


def _commands(command, path):
    yield path
    yield from (f"{path} {flag}" for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(facts().union(recorded))))
