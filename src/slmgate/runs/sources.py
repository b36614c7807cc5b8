"""From a model's name or source to its backend."""

from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from slmgate.backends.base import Backend, traits_of
from slmgate.backends.served.settings import is_url
from slmgate.config.spec import Config, ModelSpec
from slmgate.config.values import PYTHON
from slmgate.errors import UsageError
from slmgate.plugins import load_plugin, plugin_names
from slmgate.settings import Place, convert, suggest

_FOR_CHECKPOINTS = "transformers"


def find_model(config: Config, reference: str) -> tuple[str, ModelSpec, Place]:
    """The name to show, the settings with their backend and its defaults, and where they were written."""
    if reference in config.models:
        name, spec, place = reference, config.models[reference], config.place / "models" / reference
    else:
        name, spec = _bare_source(config, reference)
        place = config.place / "defaults" / _backend_of(spec.source, Place())
    backend = spec.backend or _backend_of(spec.source, place)
    options = config.defaults.get(backend, {}) | spec.options
    source, _, served_name = spec.source.partition("#") if is_url(spec.source) else (spec.source, "", "")
    if served_name:
        options["name"] = served_name
    return name, replace(spec, source=source, backend=backend, options=options), place


def _bare_source(config: Config, source: str) -> tuple[str, ModelSpec]:
    if is_url(source):
        # An API key may be in the URL's user part, path or query.
        parts = urlsplit(source)
        return parts.fragment or parts.netloc.rpartition("@")[2], ModelSpec(source=source)
    if (path := Path(source).expanduser()).exists():
        return source, ModelSpec(source=str(path.absolute()))
    if "/" not in source and not path.suffix:
        known = f" {suggest(source, config.models)}" if config.models else ""
        raise UsageError(f"{source!r} is not a model in the config, a file, a folder, a Hub id or a stored run.{known}")
    return source, ModelSpec(source=source)


def _backend_of(source: str, place: Place) -> str:
    """The first backend that claims the source. What none claims is taken for a checkpoint or a Hub id."""
    claiming = (name for name in plugin_names("backend") if traits_of(name).claims(source, place.path(source)))
    return next(claiming, _FOR_CHECKPOINTS)


def takes_option(spec: ModelSpec, place: Place, option: str) -> bool:
    if spec.backend == PYTHON:  # A Python value gets its settings when it is passed.
        return False
    return option in load_plugin("backend", str(spec.backend), place / "backend").Settings.__struct_fields__


def open_backend(spec: ModelSpec, place: Place) -> Backend:
    kind: type[Backend] = load_plugin("backend", str(spec.backend), place / "backend")
    common = set(ModelSpec.__struct_fields__) - {"options"}
    return kind(convert({**spec.options, "source": spec.source}, kind.Settings, place, also_known=common), place)
