"""Converts Berkeley Function Calling Leaderboard files to slmgate's rows."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slmgate.data.tools import JSON_TYPES
from slmgate.errors import DataError
from slmgate.files.rows import SourceRow, read_rows, row_error

ANSWERS = "possible_answer"

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def is_bfcl(values: dict[str, Any]) -> bool:
    question = values.get("question")
    return "function" in values and isinstance(question, list) and bool(question) and isinstance(question[0], list)


def read_bfcl(path: Path) -> Iterator[SourceRow]:
    """The answers are in the file of the same name in `possible_answer`, beside this one."""
    answers_file = path.parent / ANSWERS / path.name
    rows = read_rows(answers_file) if answers_file.exists() else ()
    answers = {row.values.get("id"): row.values.get("ground_truth") for row in rows}
    for row in read_rows(path):
        name = str(row.values.get("id"))
        truth = [] if "irrelevance" in name else answers.get(name)
        if truth is None and not answers:
            raise DataError(f"{path}: its answers belong in {answers_file}, which does not exist or is empty.")
        if truth is None:
            raise row_error(path, row.line, f"{answers_file} has no answer for {name!r}.")
        try:
            yield SourceRow(row.line, _example(name, row.values, truth))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise row_error(path, row.line, f"{name!r} is not a single-turn BFCL question with Python types.") from None


def _example(name: str, values: dict[str, Any], truth: list[dict[str, Any]]) -> dict[str, Any]:
    [messages] = values["question"]
    functions = [{**function, "parameters": _schema(function["parameters"])} for function in values["function"]]
    required = {function["name"]: function["parameters"].get("required", ()) for function in functions}
    return {
        "id": name,
        "input": messages,
        "tools": [{"type": "function", "function": function} for function in functions],
        "expected": [
            {
                "name": tool,
                "arguments": {key: _choice(allowed, key in required[tool]) for key, allowed in given.items()},
            }
            for call in truth
            for tool, given in call.items()
        ],
        "category": re.sub(r"_[\d-]+$", "", name),
    }


def _schema(written: dict[str, Any]) -> dict[str, Any]:
    schema = {key: value for key, value in written.items() if key not in ("type", "optional")}
    if (kind := written.get("type", "any")) != "any":
        schema = {"type": _TYPES.get(kind, kind), **schema}
        if schema["type"] not in JSON_TYPES:
            raise ValueError(kind)
    if "properties" in schema:
        schema["properties"] = {key: _schema(value) for key, value in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        schema["items"] = _schema(schema["items"])
    return schema


def _choice(allowed: Any, required: bool = False) -> Any:
    """BFCL lists each value's alternatives, with "" for leaving it out."""
    if not isinstance(allowed, list):
        return allowed
    if required and allowed == [""]:
        return ""
    values = [_value(value) for value in allowed if value != ""]
    if not allowed or ("" in allowed and not required):
        return {"$any": values, "$optional": True}
    return values[0] if len(values) == 1 else {"$any": values}


def _value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _choice(allowed) for key, allowed in value.items()}
    return [_value(item) for item in value] if isinstance(value, list) else value
