"""Finds slmgate.yaml and validates all of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from slmgate.config.device import DeviceSpec
from slmgate.config.policy import LIST_KEYS, Policy
from slmgate.config.spec import Config, ModelSpec, PromptSpec, SuiteSpec, TaskSpec
from slmgate.config.values import split_values
from slmgate.errors import ConfigError
from slmgate.plugins import plugin_names
from slmgate.settings import Place, convert, suggest

T = TypeVar("T")

CONFIG_NAMES = ("slmgate.yaml", "slmgate.yml")
_SECTIONS = ("models", "defaults", "tasks", "suites", "gate", "device")
_COMMON_MODEL_KEYS = set(ModelSpec.__struct_fields__) - {"options"}


def find_config() -> Path | None:
    here = Path.cwd()
    candidates = (folder / name for folder in (here, *here.parents) for name in CONFIG_NAMES)
    return next(filter(Path.is_file, candidates), None)


def load_config(path: str | Path | Mapping[str, Any] | Config | None = None) -> Config:
    """The given config, or else the one in the current folder or above, or else an empty one.

    Args:
        path: A config file, a mapping of its sections, or a config that is already loaded.
    """
    if isinstance(path, Config):
        return path
    if isinstance(path, Mapping):
        document, values = split_values(path)
        return replace(_checked(document, Place()), values=values)
    found = Path(path).absolute() if path else find_config()
    if found is None:
        return Config()
    from slmgate.config.yaml_file import read_yaml

    return _checked(*read_yaml(found))


def _checked(document: object, place: Place) -> Config:
    sections = _mapping(document, place)
    for name in sections.keys() - _SECTIONS:
        raise ConfigError(f"{place / name}: unknown key. {suggest(name, _SECTIONS)}")

    def entries(section: str) -> list[tuple[str, dict[str, Any], Place]]:
        named = _mapping(sections.get(section), place / section).items()
        return [(name, _mapping(value, place / section / name), place / section / name) for name, value in named]

    config = Config(
        place=place,
        models={name: _model(value, at) for name, value, at in entries("models")},
        defaults={name: value for name, value, _ in entries("defaults")},
        tasks={name: convert(value, TaskSpec, at) for name, value, at in entries("tasks")},
        suites={name: convert(value, SuiteSpec, at) for name, value, at in entries("suites")},
        gate=convert(_mapping(sections.get("gate"), place / "gate"), Policy, place / "gate"),
        device=convert(_mapping(sections.get("device"), place / "device"), DeviceSpec, place / "device"),
    )
    _check_names(config)
    return config


def policy_for(config: Config, name: str = "", task: TaskSpec | None = None) -> Policy:
    """The policy in force: the config's `gate`, then the task's own, then the call's overrides.

    A task's list replaces the config's. A call's list adds to both, so that a flag never removes a guard.

    Args:
        config: The config.
        name: The task's name.
        task: The task, or None for the policy that holds outside any task.
    """
    policy, overrides = config.gate, dict(config.overrides)
    if task and task.smoke:  # The direction of the other tasks' metrics is not that of a smoke task's.
        policy = replace(policy, lower_is_better=())
        overrides.pop("lower_is_better", None)
    if task:
        policy = overridden(policy, task.gate, config.place / "tasks" / name / "gate")
    lists = {key: overrides.pop(key) for key in LIST_KEYS if key in overrides}
    return overridden(policy, overrides, Place(keys=("policy",))).adding(**lists)


def overridden(base: T, changes: dict[str, Any], place: Place) -> T:
    """A copy of a section with some keys changed. Mappings merge; anything else is replaced."""
    return convert(_merged(base, changes), type(base), place)


def _merged(base: Any, changes: Any) -> Any:
    if isinstance(base, msgspec.Struct) and isinstance(changes, dict):
        base = {field.encode_name: getattr(base, field.name) for field in msgspec.structs.fields(base)}
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes


def _mapping(value: object, place: Place) -> dict[str, Any]:
    return {} if value is None else convert(value, dict[str, Any], place)


def _model(keys: dict[str, Any], place: Place) -> ModelSpec:
    common = {key: value for key, value in keys.items() if key in _COMMON_MODEL_KEYS}
    options = {key: value for key, value in keys.items() if key not in common}
    if "adapter" in options:
        common.setdefault("source", options["adapter"])
    if isinstance(common.get("training_data"), str):
        common["training_data"] = [common["training_data"]]
    return convert({**common, "options": options}, ModelSpec, place)


def _check_names(config: Config) -> None:
    for backend in config.defaults:
        if backend not in plugin_names("backend"):
            hint = suggest(backend, plugin_names("backend"))
            raise ConfigError(f"{config.place / 'defaults' / backend}: unknown backend. {hint}")
    for name, task in config.tasks.items():
        policy_for(config, name, task)
    for name, model in config.models.items():
        for task_name, changes in model.tasks.items():
            convert(changes, PromptSpec, config.place / "models" / name / "tasks" / task_name)
