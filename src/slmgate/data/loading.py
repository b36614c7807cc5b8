"""Finds the examples that a reference names: a released dataset, the built-in smoke set or a file."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.data.chat import gold_of
from slmgate.data.columns import LOGGED_KEYS, USUAL, Columns, asking
from slmgate.data.examples import SAMPLE_ID, read_examples
from slmgate.data.hashing import content_hash
from slmgate.data.image_folders import image_rows, is_image_folder, metadata_file, with_image_column
from slmgate.data.presentation import JSON_TYPES
from slmgate.data.registry import Registry, released_at, to_row
from slmgate.data.shapes import shaped, with_paths
from slmgate.errors import DataError
from slmgate.files.rows import AS_FOUND, Reading, SourceRow, column_name, is_saved_dataset, read_rows, row_error
from slmgate.records import Dataset, Example
from slmgate.settings import suggest

SMOKE = "smoke"
_SMOKE_FILE = Path(__file__).with_name("smoke.jsonl")
_SMOKE_TASK = {"scorers": ["check"], "decoding": {"max_tokens": 64}, "smoke": True}


def load_dataset(locator: str, root: Path, columns: Columns = USUAL, reading: Reading = AS_FOUND) -> Dataset:
    """The examples that a `locator` names.

    Args:
        locator: `name@3`, `name` for its latest version, `smoke`, or the path of a file.
        root: The folder from which paths start, and which holds the released datasets.
        columns: Columns to read in place of the usual ones. A released dataset keeps its ids and splits.
        reading: How to read a file that does not say it itself.
    """
    path = root / os.path.expanduser(locator)  # noqa: PTH111 (Path's raises for an unknown user)
    if released := _released(locator, root):
        registry, name, version = released
        dataset = registry.load(name, version)
        return dataset if columns == USUAL else _remapped(dataset, registry.path(name, version), columns)
    if locator == SMOKE:
        return _plain(SMOKE, load_examples(_SMOKE_FILE))
    if not path.exists() and not path.suffix:
        known = suggest(locator, [SMOKE, *Registry(root).names()])
        raise DataError(f"{locator!r} is neither a file nor a dataset in {Registry(root).folder}. {known}")
    return _plain(path.name.partition(".")[0] or path.name, load_examples(path, columns, reading))


def is_data_file(path: Path) -> bool:
    """Whether a path names rows: a file, an image folder, or a folder that `save_to_disk` wrote."""
    return path.is_file() or is_saved_dataset(path) or is_image_folder(path)


def ready_task(locator: str, root: Path) -> dict[str, Any] | None:
    """The keys of the task that comes with a dataset: the smoke set, or one that `data fetch` froze."""
    if released := _released(locator, root):
        registry, name, version = released
        task = registry.meta(name, version).task
    else:
        task = _SMOKE_TASK if locator == SMOKE else None
    return task and {**task, "data": locator}


def load_examples(path: Path, columns: Columns = USUAL, reading: Reading = AS_FOUND) -> list[Example]:
    path = metadata_file(path) or path
    return examples_in(path, written_rows(path, reading), columns)


def examples_in(path: Path, rows: Iterable[SourceRow], columns: Columns) -> list[Example]:
    """The examples in the `rows` of the file at `path`."""
    examples = [example for _, example in read_examples(path, _shaped_rows(path, iter(rows), columns), columns)]
    if not examples:
        raise DataError(f"{path} holds no examples.")
    return examples


def load_traffic(path: Path, columns: Columns = USUAL, reading: Reading = AS_FOUND) -> Iterator[Example]:
    """Every row of a log that has an input. Its `expected` is the answer that was logged, if there is one."""
    path = metadata_file(path) or path
    rows = _shaped_rows(path, written_rows(path, reading), columns, golds=False)
    for line, example in read_examples(path, rows, columns, traffic=True):
        try:
            yield example if columns.expected else _with_logged(example)
        except ValueError as error:
            raise row_error(path, line, str(error)) from None


def _with_logged(example: Example) -> Example:
    keys = [key for key in example.extra if column_name(key) in LOGGED_KEYS]
    if not keys:
        return example
    keys.sort(key=lambda key: LOGGED_KEYS.index(column_name(key)))
    answers = [gold_of(example.extra[key], bool(example.extra.get("tools"))) for key in keys]
    if len({answer for answer in answers if answer and isinstance(answer, str)}) > 1:
        cause = f"the logged answer could be in {' or '.join(map(repr, keys))}."
        raise ValueError(asking(cause, {"input": example.input, **example.extra}, "expected", keys))
    extra = {name: value for name, value in example.extra.items() if name != keys[0]}
    return replace(example, expected=None if answers[0] == "" else answers[0], extra=extra)


def written_rows(path: Path, reading: Reading) -> Iterator[SourceRow]:
    """A file's rows. Those of a sheet that `data sample` wrote are exactly as they were typed."""
    rows = image_rows(path) if is_image_folder(path) else read_rows(path, reading)
    first = next(rows, None)
    if first and not first.typed and SAMPLE_ID.fullmatch(first.values.get("id", "")):
        return read_rows(path, replace(reading, verbatim=True))
    return chain([first] if first else [], rows)


def _shaped_rows(path: Path, rows: Iterator[SourceRow], columns: Columns, golds: bool = True) -> Iterable[SourceRow]:
    if path.stem == "metadata":
        rows = map(with_image_column, rows)
    first = next(rows, None)
    if first and is_bfcl(first.values):
        return with_paths(read_bfcl(path), columns)
    return shaped(path, chain([first] if first else [], rows), columns, golds)


def _remapped(dataset: Dataset, path: Path, columns: Columns) -> Dataset:
    rows = (SourceRow(line, to_row(example)) for line, example in enumerate(dataset.examples, 1))
    examples = [example for _, example in read_examples(path, with_paths(rows, columns), columns)]
    return replace(dataset, sha256=content_hash(examples), examples=examples)


def _released(locator: str, root: Path) -> tuple[Registry, str, int] | None:
    registry = Registry(root)
    found = None if (root / locator).is_file() else registry.find(locator)
    return (registry, *found) if found else released_at(root / locator)


def _plain(name: str, examples: list[Example]) -> Dataset:
    examples = [e if e.split == "dev" else replace(e, split="dev") for e in examples]
    return Dataset(name, None, content_hash(examples), examples)


# Converts Berkeley Function Calling Leaderboard files to slmgate's rows.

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
