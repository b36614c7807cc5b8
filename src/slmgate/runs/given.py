"""Turns the Python values among a call's options into a config, so that later steps see only names."""

from collections.abc import Mapping
from typing import Any, cast

from msgspec.structs import replace

from slmgate.config.loading import load_config, overridden
from slmgate.config.spec import Config, TaskSpec
from slmgate.config.values import is_written, keep_rows, plain, task_keys
from slmgate.errors import UsageError
from slmgate.runs.options import RunOptions, check_options
from slmgate.settings import Place, convert

UNNAMED_TASK = "data"


def resolve(given: Mapping[str, Any]) -> tuple[Config, RunOptions]:
    """The config with the options' policy, task and rows in it, and the options that name them."""
    check_options(given)
    options = {key: value for key, value in given.items() if value is not None}
    options |= {key: int(options[key]) for key in ("limit", "max_tokens", "concurrency") if key in options}
    config = load_config(options.get("config"))
    config = replace(config, values=dict(config.values))
    if isinstance(options.get("task"), Mapping):
        config, options["task"] = _with_task(config, options["task"], options.pop("data", None))
    if not is_written(options.get("data", "")):
        options["data"] = keep_rows(UNNAMED_TASK, options["data"], config.values)
    if policy := options.get("policy"):
        config = _with_policy(config, plain(policy))
    return config, cast(RunOptions, options)


def _with_task(config: Config, given: Mapping[str, Any], data: Any) -> tuple[Config, str]:
    keys = {**given, **({} if data is None else {"data": data})}
    name = str(keys.pop("name", UNNAMED_TASK))
    if "data" not in keys:
        raise UsageError("A task that is given as a mapping needs `data`, as one of its keys or as an option.")
    if is_written(keys["data"]) and Place().path(str(keys["data"])).exists():
        keys["data"] = Place().path(str(keys["data"]))  # It starts from the current folder, not from the config's.
    spec = convert(task_keys(name, keys, config.values), TaskSpec, Place(keys=("task",)))
    return replace(config, tasks=config.tasks | {name: spec}), name


def _with_policy(config: Config, policy: dict[str, Any]) -> Config:
    """The policy wins over the config's `gate`, and over each task's own."""
    lists = {key: [policy[key]] for key in ("critical", "metrics", "lower_is_better") if type(policy.get(key)) is str}
    gate = overridden(config.gate, policy | lists, Place(keys=("policy",)))
    tasks = {
        name: spec if spec.smoke else replace(spec, gate=_without(spec.gate, policy))
        for name, spec in config.tasks.items()
    }
    return replace(config, gate=gate, tasks=tasks)


def _without(own: dict[str, Any], taken: dict[str, Any]) -> dict[str, Any]:
    merged = {key for key in own if isinstance(own[key], dict) and isinstance(taken.get(key), dict)}
    kept = {key: value for key, value in own.items() if key not in taken}
    return kept | {key: _without(own[key], taken[key]) for key in merged}
