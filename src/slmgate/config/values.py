"""Python values in a config. The typed config names each by a reference, and holds the value in `Config.values`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

from slmgate.errors import ConfigError
from slmgate.files.fingerprint import name_of
from slmgate.settings import Place

PYTHON = "python"


def is_written(value: object) -> bool:
    """Whether a value is a name or a path, as a config file could hold."""
    return isinstance(value, str | PathLike)


def locator_of(name: str) -> str:
    return f"<{name}>"


def plain(value: Any) -> Any:
    """Settings with dicts for mappings, lists for sets and text for paths, as YAML would give them."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(inner) for inner in (sorted(value) if isinstance(value, set) else value)]
    return str(value) if isinstance(value, PathLike) else value


def split_values(sections: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sections with a reference in the place of each model and each task's rows, and the values by reference."""
    values: dict[str, Any] = {}
    document = dict(sections)
    if isinstance(models := sections.get("models"), Mapping):
        document["models"] = {name: _model_keys(name, given, values) for name, given in models.items()}
    if isinstance(tasks := sections.get("tasks"), Mapping):
        document["tasks"] = {name: task_keys(name, given, values) for name, given in tasks.items()}
    return plain(document), values


def _model_keys(name: str, given: Any, values: dict[str, Any]) -> dict[str, Any]:
    has_keys = isinstance(given, Mapping) and ("source" in given or "adapter" in given)
    keys = dict(given) if has_keys else {"source": given}
    if is_written(keys.get("source", "")):
        return keys
    locator = locator_of(f"models.{name}")
    values[locator] = keys["source"]
    return keys | {"source": locator, "backend": PYTHON}


def task_keys(name: str, given: Any, values: dict[str, Any]) -> Any:
    """A task's keys as a file would hold them. Its rows go into `values`."""
    if not isinstance(given, Mapping):
        return given
    keys = dict(given)
    if not is_written(keys.get("data", "")):
        keys["data"] = keep_rows(name, keys["data"], values)
    if "scorers" in keys:
        keys["scorers"] = scorer_specs(keys["scorers"], Place(keys=("tasks", name, "scorers")))
    return plain(keys)


class GivenRows(NamedTuple):
    """Rows as they were passed from Python, in any form. A call copies them when it starts."""

    name: str
    data: Any


def keep_rows(name: str, data: Any, values: dict[str, Any]) -> str:
    """Puts the rows in `data` into `values` under a `name`, and returns the reference to them."""
    values[locator_of(name)] = GivenRows(name, data)
    return locator_of(name)


def scorer_specs(given: Any, place: Place) -> tuple[str | dict[str, Any], ...]:
    """One scorer or several, as a config's `scorers`. Of several, the first is the main one unless another says so."""
    specs = [_scorer_spec(one, place) for one in (given if isinstance(given, list | tuple) else [given])]
    if len(specs) < 2:
        return tuple(specs)
    keyed = [{"type": spec} if isinstance(spec, str) else spec for spec in specs]
    named = [{"name": name_of(k["function"]) if callable(k.get("function")) else k.get("type"), **k} for k in keyed]
    if not any(spec.get("main") for spec in named):
        named[0]["main"] = True
    return tuple(named)


def _scorer_spec(given: Any, place: Place) -> str | dict[str, Any]:
    if isinstance(given, str):
        return given
    if callable(given):
        return {"type": PYTHON, "function": given}
    if isinstance(given, Mapping):
        return {**({"type": PYTHON} if "function" in given else {}), **plain(given)}
    raise ConfigError(f"{place}: a scorer is a type's name, a mapping of keys or a function, not {given!r:.40}.")
