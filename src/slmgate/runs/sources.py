"""From a model's name or source to its backend."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from slmgate.backends.base import Backend, traits_of
from slmgate.backends.child import split_flags
from slmgate.backends.served.settings import is_url
from slmgate.config.spec import Config, ModelSpec
from slmgate.config.values import PYTHON
from slmgate.errors import ConfigError, UsageError
from slmgate.plugins import load_plugin, plugin_names
from slmgate.progress import log
from slmgate.settings import Place, convert, suggest

_FOR_CHECKPOINTS = "transformers"
_FOR_GGUF = "llamacpp"
_FOR_GGUF_ON_TARGETS = "llama-server"
_OF_THIS_MACHINE = ("threads", "batch_tokens", "gpu_layers")


def find_model(config: Config, locator: str) -> tuple[str, ModelSpec, Place]:
    """The name to show, the settings with their backend and its defaults, and where they were written."""
    if locator in config.models:
        name, spec, place = locator, config.models[locator], config.place / "models" / locator
    else:
        name, spec = _bare_source(config, locator)
        place = config.place / "defaults" / _backend_of(spec.source, Place())
    backend = spec.backend or _backend_of(spec.source, place)
    if backend == _FOR_GGUF and (spec.options.get("target") or spec.options.get("mmproj")):
        backend = _FOR_GGUF_ON_TARGETS
    elif backend == _FOR_GGUF and not (spec.backend or spec.options):
        backend = _server_for_gguf(name) or backend
    options = config.defaults.get(backend, {}) | spec.options
    source, _, served_name = spec.source.partition("#") if is_url(spec.source) else (spec.source, "", "")
    if served_name:
        options["name"] = served_name
    spec = replace(spec, source=source, backend=backend, options=options)
    if options.get("target") and not can_move(spec):
        raise ConfigError(f"{place / 'target'}: only a GGUF file or a `command` can run on a target.")
    return name, spec, place


def _server_for_gguf(name: str) -> str | None:
    """A program that can run a GGUF file in place of llama-cpp-python, which takes minutes to compile."""
    if find_spec("llama_cpp") or not (server := next(filter(shutil.which, ("llama-server", "ollama")), None)):
        return None
    log.info("llama-cpp-python is not installed, so %s runs on %s.", name, server)
    return server


def can_move(spec: ModelSpec) -> bool:
    """Whether the model can run on a target."""
    return spec.backend in (_FOR_GGUF, _FOR_GGUF_ON_TARGETS, "command") and not is_url(spec.source)


def moved(config: Config, spec: ModelSpec, target: str) -> ModelSpec:
    """The model's settings for a target. What tunes llama.cpp for this machine is left behind."""
    if spec.backend == _FOR_GGUF:
        shared = config.defaults.get(_FOR_GGUF, {}).keys() - {"context", "template_args"}
        kept = {key: value for key, value in spec.options.items() if key not in {*shared, *_OF_THIS_MACHINE}}
        spec = replace(spec, backend=_FOR_GGUF_ON_TARGETS, options=config.defaults.get(_FOR_GGUF_ON_TARGETS, {}) | kept)
    return replace(spec, options=spec.options | {"target": target})


def with_target_keys(config: Config, spec: ModelSpec) -> ModelSpec:
    """The settings with a listed target's address and keys. Its flags follow the model's, and so they win."""
    if not (written := spec.options.get("target")):
        return spec
    _, target = config.device.target(str(written))
    options = spec.options | {"target": target.target}
    if spec.backend == _FOR_GGUF_ON_TARGETS:
        options |= {key: value for key in ("binary", "context") if (value := getattr(target, key))}
        if target.flags:
            options["flags"] = [*split_flags(options.get("flags", ())), *split_flags(target.flags)]
    return replace(spec, options=options)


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
