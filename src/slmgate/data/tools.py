"""Tools whose parameters are described with Python's type names, as JSON Schema."""

import re
from typing import Any

from msgspec.structs import replace

from slmgate.records import Example

JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_PYTHON_TYPES = {
    **dict.fromkeys(["list", "tuple", "set", "sequence"], "array"),
    **dict.fromkeys(["float", "double"], "number"),
    **{"dict": "object", "str": "string", "int": "integer", "bool": "boolean", "none": "null"},
    **dict.fromkeys(["any", "union", "callable"], ""),
    **{name: name for name in JSON_TYPES},
}
# `List[int]`, `Optional[str]` and `str, optional` are all named by their first word.
_TYPE_NAME = re.compile(r"(?:optional\[)?(?:typing\.)?(\w+)")


def with_json_types(example: Example) -> Example:
    """The example with JSON Schema's type names in its tools. One that already has them is returned as it is."""
    tools = example.extra.get("tools")
    if not isinstance(tools, list):
        return example
    converted = list(map(_tool, tools))
    return example if converted == tools else replace(example, extra=example.extra | {"tools": converted})


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _tool(tool["function"])}
    return tool | {"parameters": _schema(tool["parameters"])} if "parameters" in tool else tool


def _schema(written: Any) -> Any:
    if isinstance(written, list):
        return list(map(_schema, written))
    if not isinstance(written, dict):
        return written
    schema = dict(written)
    name = _TYPE_NAME.match(kind.lower()) if isinstance(kind := schema.get("type"), str) else None
    if name and name[1] in _PYTHON_TYPES:
        schema["type"] = _PYTHON_TYPES[name[1]]
        if not schema["type"]:
            del schema["type"]
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
        schema[key] = _schema(schema[key])
    for key in schema.keys() & {"properties", "$defs"}:
        if isinstance(schema[key], dict):
            schema[key] = {name: _schema(inner) for name, inner in schema[key].items()}
    return schema
