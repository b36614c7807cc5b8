"""Turns a file's rows into examples."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.data.chat import answer_of, as_list, gold_of, is_turns, read_messages
from slmgate.data.columns import CHAT_KEYS, USUAL, from_cell, from_json, keys_by_name
from slmgate.data.columns import EXPECTED_KEYS as EXPECTED_KEYS
from slmgate.data.columns import INPUT_KEYS as INPUT_KEYS
from slmgate.data.columns import Columns as Columns
from slmgate.files.grid import NO_HEADER_HINT
from slmgate.files.rows import SourceRow, column_name, row_error
from slmgate.records import OVERALL, Example, Message, digest
from slmgate.settings import suggest

SLICE_SEPARATOR = re.compile(r"[,;|\n]")
_OWN_KEYS = ("id", "input", "expected", "slices", "source", "label_version", "heldout")
_JSON_KEYS = ("tools", "check", "choices")
_SHEET_ERROR = re.compile(r"#(N/A|REF!|NAME\?|VALUE!|DIV/0!|NUM!|NULL!|SPILL!)")
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+")


class _Layout(Struct, frozen=True):
    """Which key of a row holds the input, the label and so on. It is worked out once per set of keys."""

    parts: dict[str, str]
    slices: dict[str, str]
    extra: dict[str, str]


class _NoInputError(ValueError):
    pass


def read_examples(
    path: Path, rows: Iterable[SourceRow], columns: Columns = USUAL, traffic: bool = False
) -> Iterator[tuple[int, Example]]:
    """Each example with its line. A missing id is the input's hash, numbered where an input repeats.

    A log of `traffic` may repeat an id, and have rows without an input.
    """
    layouts: dict[tuple[str, ...], _Layout] = {}
    lines: dict[str, int] = {}
    repeats: Counter[str] = Counter()
    unmet = {column_name(name): name for name in (columns.id, columns.expected, *columns.slices) if name}
    for row in rows:
        try:
            keys = tuple(row.values)
            if keys not in layouts:
                layouts[keys] = _layout(keys, columns, row.typed)
                unmet = {name: typed for name, typed in unmet.items() if name not in map(column_name, keys)}
            example = _example(row, layouts[keys], repeats)
        except ValueError as error:
            if traffic and isinstance(error, _NoInputError):
                continue
            raise row_error(path, row.line, str(error)) from None
        if example.id in lines and not traffic:
            raise row_error(path, row.line, f"the id {example.id!r} is already used on line {lines[example.id]}.")
        lines[example.id] = row.line
        yield row.line, example
    if unmet and lines:
        missing, known = unmet.popitem()[1], (key for keys in layouts for key in keys)
        raise row_error(path, min(lines.values()), f"there is no column {missing!r}. {suggest(missing, known)}")


def input_id(value: str | list[Message]) -> str:
    return digest(value)[:16]


def _layout(keys: tuple[str, ...], columns: Columns, typed: bool) -> _Layout:
    named = keys_by_name(keys)
    wanted = {
        **{key: (key,) for key in _OWN_KEYS},
        "id": (columns.id or "id",),
        "input": (columns.input,) if columns.input else INPUT_KEYS,
        "expected": (columns.expected,) if columns.expected else EXPECTED_KEYS,
    }
    found = {part: [named[name] for name in map(column_name, names) if name in named] for part, names in wanted.items()}
    parts = {part: matches[0] for part, matches in found.items() if matches}
    if "input" not in parts:
        missing = f"there is no column {columns.input!r}" if columns.input else "no column holds the input"
        fix = "Call it `input`, or name it with `slmgate data add --input`." + f" {NO_HEADER_HINT}" * (not typed)
        others = ", ".join(key[:40] for key in keys[:20] if key not in ("expected", "check"))
        raise _NoInputError(f"{missing}. The columns are: {others}. {fix}")
    slices = {name: named[name] for name in map(column_name, ("category", *columns.slices)) if name in named}
    slices = {name: key for name, key in slices.items() if key != parts.get("slices")}
    # A path gives its slices the name of its last step, as it does in `compare`.
    slices = {name.rpartition(".")[2] if _is_path(name, named) else name: key for name, key in slices.items()}
    rest = (key for key in keys if key not in parts.values() and key not in slices.values())
    return _Layout(parts, slices, {f"original_{key}" if key in _OWN_KEYS else key: key for key in rest})


def _is_path(name: str, named: dict[str, str]) -> bool:
    return "." in name and name.partition(".")[0] in named


def _example(row: SourceRow, layout: _Layout, repeats: Counter[str]) -> Example:
    values = row.values
    part = {name: values[key] for name, key in layout.parts.items()}
    extra = {name: _composed(values[key]) for name, key in layout.extra.items() if values[key] is not None}
    for key in _JSON_KEYS:
        if isinstance(extra.get(key), str):
            extra[key] = from_json(extra[key])
            if extra[key] == "":
                del extra[key]
    given_id = label(part.get("id"), "id")
    is_chat = column_name(layout.parts["input"]).rpartition(".")[2] in CHAT_KEYS
    if not row.typed:
        part = _typed_cells(part, given_id, "tools" in extra)
    asked, expected = _input_and_answer(part, extra, is_chat)
    return Example(
        given_id or _numbered(input_id(asked), repeats),
        asked,
        expected,
        slice_names(part.get("slices"), {name: values[key] for name, key in layout.slices.items()}),
        _source(part.get("source")),
        _label_version(part.get("label_version")),
        "heldout" if str(part.get("heldout")).lower() in ("true", "yes", "1") else "dev",
        extra,
    )


def _typed_cells(part: dict[str, Any], given_id: str, with_tools: bool) -> dict[str, Any]:
    """Table cells are text, so objects, messages and calls are stored in them as JSON."""
    if _ROUNDED_ID.fullmatch(given_id):
        raise ValueError(
            f"a spreadsheet has rounded the id to {given_id}. Format the column as text, and enter it again."
        )
    asked, expected = part["input"], part.get("expected", "")
    for cell in (asked, expected):
        if isinstance(cell, str) and _SHEET_ERROR.fullmatch(cell):
            raise ValueError(f"a cell holds the spreadsheet error {cell}.")
    if isinstance(asked, str) and asked.startswith("'") and given_id.endswith(input_id(asked[1:])):
        asked = asked[1:]  # Remove the formula guard that `data sample` writes.
    turns, answer = from_cell(asked), from_json(expected)
    is_structured = isinstance(answer, dict) or _is_objects(answer) or (with_tools and answer == [])
    return {
        **part,
        "input": turns if is_turns(turns) else None if asked == "" else asked,
        "expected": answer if is_structured else None if expected == "" else expected,
    }


def _input_and_answer(part: dict[str, Any], extra: dict[str, Any], is_chat: bool) -> tuple[str | list[Message], Any]:
    with_tools = bool(extra.get("tools"))
    asked, expected = _composed(part["input"]), _composed(gold_of(part.get("expected"), with_tools))
    if is_chat and isinstance(asked, str):
        asked = from_cell(asked)
    if isinstance(asked, list):
        asked = read_messages(asked)
        if is_chat and asked[0]["role"] != "system" and isinstance(extra.get("system"), str) and extra["system"]:
            asked.insert(0, {"role": "system", "content": extra.pop("system")})
        if asked[-1]["role"] == "assistant" and (is_chat or expected is None):
            answer = answer_of(asked.pop(), with_tools)
            expected = answer if expected is None else expected
        if all(turn["role"] == "system" for turn in asked):
            raise _NoInputError("there is no message before the assistant's answer, other than a system message.")
        return asked, expected
    # With other columns, a task's prompt may still have something to say.
    if asked is None or (isinstance(asked, str) and not asked.strip() and not extra):
        raise _NoInputError("the input is empty. Fill it in, or delete the row.")
    if isinstance(asked, dict):
        fix = f"A dotted path names a part of it, such as `input.{next(iter(asked), 'text')}`."
        raise ValueError(f"the input must be text or a list of messages, not an object. {fix}")
    return spelled(asked), expected


def slice_names(listed: Any, columns: dict[str, Any]) -> tuple[str, ...]:
    if isinstance(listed, str):
        listed = from_json(listed)
    if isinstance(listed, dict):
        listed, columns = None, {**listed, **columns}
    if isinstance(listed, str):
        listed = SLICE_SEPARATOR.split(listed)
    names = {label(name, "slice") for name in as_list(listed)}
    for column, values in columns.items():
        names.update(f"{column}:{text}" for value in as_list(values) if (text := label(value, column)))
    if OVERALL in names:
        raise ValueError(f"the slice name {OVERALL!r} is reserved for all examples together. Rename it.")
    return tuple(sorted(filter(None, names)))


def _source(value: Any) -> str | None:
    return None if value is None or value == "" else _composed(spelled(value))


def _label_version(value: Any) -> int:
    if value is None or value == "":
        return 1
    found = re.fullmatch(r"v?([0-9]{1,9})(\.0)?", spelled(value), re.IGNORECASE)
    if not found:
        raise ValueError(f"label_version must be a whole number, not {value!r}.")
    return int(found[1])


def label(value: Any, what: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"the {what} must be text or a number, not {spelled(value)[:40]}.")
    return "" if value is None else unicodedata.normalize("NFC", spelled(value).strip())


def spelled(value: Any) -> str:
    """A value as a table would hold it."""
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value, order="sorted").decode().removesuffix(".0")


def _numbered(name: str, repeats: Counter[str]) -> str:
    repeats[name] += 1
    return name if repeats[name] == 1 else f"{name}-{repeats[name]}"


def _composed(value: Any) -> Any:
    """macOS stores accents as separate combining characters."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
