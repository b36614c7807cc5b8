"""The JSON Schema of slmgate.yaml, generated from the types that validate it."""

from typing import Any

import msgspec

from slmgate.config.device import DeviceSpec
from slmgate.config.policy import Policy
from slmgate.config.spec import ModelSpec, PromptSpec, SuiteSpec, TaskSpec
from slmgate.plugins import Kind, load_plugin, plugin_names
from slmgate.settings import Place

Schema = dict[str, Any]


def config_schema() -> Schema:
    """It covers every installed backend and scorer, including plugins."""
    backends, scorers = _settings("backend"), _settings("scorer")
    types = [ModelSpec, PromptSpec, TaskSpec, SuiteSpec, Policy, DeviceSpec, *backends.values(), *scorers.values()]
    pointers, definitions = msgspec.json.schema_components(types)
    pointer = dict(zip(types, pointers, strict=True))
    for definition in definitions.values():
        definition.pop("title", None)

    def defined(kind: type) -> Schema:
        found: Schema = definitions[pointer[kind]["$ref"].removeprefix("#/$defs/")]
        return found

    task = defined(TaskSpec)["properties"]
    task["gate"] = pointer[Policy]
    task["scorers"]["items"] = _scorer({name: pointer[kind] for name, kind in scorers.items()})
    _widen_model(defined(ModelSpec), {name: defined(kind) for name, kind in backends.items()}, pointer[PromptSpec])
    for kind in backends.values():
        defined(kind)["required"] = []  # They now serve as `defaults`, which name no source.

    sections = {
        "models": _named(pointer[ModelSpec]),
        "defaults": _closed({name: pointer[kind] for name, kind in backends.items()}),
        "tasks": _named(pointer[TaskSpec]),
        "suites": _named(pointer[SuiteSpec]),
        "gate": pointer[Policy],
        "device": pointer[DeviceSpec],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "slmgate.yaml",
        **_closed({name: {"anyOf": [section, {"type": "null"}]} for name, section in sections.items()}),
        "$defs": definitions,
    }


def _settings(kind: Kind) -> dict[str, type]:
    return {name: load_plugin(kind, name, Place()).Settings for name in plugin_names(kind)}


def _named(entry: Schema) -> Schema:
    return {"type": "object", "additionalProperties": entry}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _when(key: str, value: str, then: Schema) -> Schema:
    return {"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": then}


def _scorer(settings: dict[str, Schema]) -> Schema:
    """A scorer is its type alone, or a mapping with that type's keys."""
    types = {"enum": list(settings)}
    cases = [_when("type", name, keys) for name, keys in settings.items()]
    return {"anyOf": [types, {"type": "object", "properties": {"type": types}, "required": ["type"], "allOf": cases}]}


def _widen_model(model: Schema, backends: dict[str, Schema], prompt: Schema) -> None:
    """The backend can be inferred from the source, so a model accepts any backend's keys unless it names a backend."""
    common = {key: value for key, value in model["properties"].items() if key != "options"}
    common["backend"] = {"enum": list(backends)}
    common["tasks"] = _named(prompt)
    common["training_data"] = {"anyOf": [{"type": "string"}, common["training_data"]]}
    forms: dict[str, list[Schema]] = {}
    for backend in backends.values():
        for key, form in backend["properties"].items():
            if form not in forms.setdefault(key, []):
                forms[key].append(form)
    options = {key: ways[0] if len(ways) == 1 else {"anyOf": ways} for key, ways in forms.items()}
    model |= _closed(options | common)
    model["description"] = "A model: its source, and the keys of its backend."
    model["required"] = []
    model["anyOf"] = [{"required": ["source"]}, {"required": ["adapter"]}]
    model["allOf"] = [
        _when("backend", name, {"propertyNames": {"enum": list(common | backend["properties"])}})
        for name, backend in backends.items()
    ]
