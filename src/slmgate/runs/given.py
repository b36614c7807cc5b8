"""Turns the Python values among a call's options into a config, so that later steps see only names."""

from collections.abc import Mapping
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from slmgate.config.loading import load_config, overridden
from slmgate.config.policy import LIST_KEYS, Policy
from slmgate.config.spec import Config, TaskSpec
from slmgate.config.values import GivenRows, is_written, keep_rows, plain, task_keys
from slmgate.data.values import plain_rows
from slmgate.errors import UsageError
from slmgate.runs.options import RunOptions, check_options
from slmgate.settings import Place, convert

UNNAMED_TASK = "data"
_EXCLUDES = {"suite": ("task", "data"), "task": ("suite",), "data": ("suite",)}


def resolve(given: Mapping[str, Any]) -> tuple[Config, RunOptions]:
    """The config with the options' policy, task and rows in it, and the options that name them."""
    check_options(given)
    options = {key: value for key, value in given.items() if value is not None}
    options |= {key: int(options[key]) for key in ("limit", "max_tokens", "concurrency") if key in options}
    if isinstance(options.get("critical"), str):
        options["critical"] = [options["critical"]]
    config = load_config(options.get("config"))
    config = replace(config, values=dict(config.values))
    if isinstance(options.get("task"), Mapping):
        config, options["task"] = _with_task(config, options["task"], options.pop("data", None))
    if not is_written(options.get("data", "")):
        options["data"] = keep_rows(UNNAMED_TASK, options["data"], config.values)
    for locator, rows in config.values.items():
        if isinstance(rows, GivenRows):
            config.values[locator] = plain_rows(rows.data, rows.name)
    config = replace(config, overrides=_overrides(config, options))
    return config, cast(RunOptions, options)


def amended(config: Config, options: RunOptions, changes: Mapping[str, Any]) -> Any:
    """A resolved `config` and its `options` as the options of a new call, with `changes` in place of their own."""
    if "config" in changes:
        raise UsageError("A project has one config. Make another project for another config.")
    replaced = {other for key in changes for other in _EXCLUDES.get(key, ())}
    merged = {key: value for key, value in options.items() if key not in replaced} | {"config": config, **changes}
    if isinstance(changes.get("policy"), Mapping):
        merged["policy"] = joined_policies(options.get("policy") or {}, changes["policy"])
    return merged


def _with_task(config: Config, given: Mapping[str, Any], data: Any) -> tuple[Config, str]:
    keys = {**given, **({} if data is None else {"data": data})}
    name = str(keys.pop("name", UNNAMED_TASK))
    if "data" not in keys:
        raise UsageError("A task that is given as a mapping needs `data`, as one of its keys or as an option.")
    if is_written(keys["data"]) and Place().path(str(keys["data"])).exists():
        keys["data"] = Place().path(str(keys["data"]))  # It starts from the current folder, not from the config's.
    spec = convert(task_keys(name, keys, config.values), TaskSpec, Place(keys=("task",)))
    return replace(config, tasks=config.tasks | {name: spec}), name


def _overrides(config: Config, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the policy that the suite, `policy` and `critical` set."""
    suite = config.suites.get(options.get("suite", ""))
    flags = {"critical": critical} if (critical := options.get("critical")) else {}
    return joined_policies(msgspec.to_builtins(suite.gate) if suite else {}, options.get("policy", {}), flags)


def joined_policies(*policies: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of several `policies` as one. A later one wins, but its lists and mappings add to the earlier ones."""
    joined: dict[str, Any] = {}
    for keys in map(plain, policies):
        keys |= {key: [keys[key]] for key in LIST_KEYS if isinstance(keys.get(key), str)}
        overridden(Policy(), keys, Place(keys=("policy",)))
        for key, value in keys.items():
            if isinstance(value, dict):
                value = joined.get(key, {}) | value
            joined[key] = [*joined.get(key, ()), *value] if key in LIST_KEYS else value
    return joined
