"""Turns a file's rows into examples."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.data.chat import answer_of, as_list, gold_of, is_turns, read_messages, request_in, system_turn, turns_in
from slmgate.data.columns import CHAT_KEYS, USUAL, asking, from_cell, from_json, keys_by_name
from slmgate.data.columns import EXPECTED_KEYS as EXPECTED_KEYS
from slmgate.data.columns import INPUT_KEYS as INPUT_KEYS
from slmgate.data.columns import Columns as Columns
from slmgate.data.images import IMAGE_KEYS, listed_images, with_image_parts
from slmgate.files.rows import NO_HEADER_HINT, SourceRow, column_name, is_path, row_error
from slmgate.records import OVERALL, Example, Message, digest
from slmgate.settings import suggest

SLICE_SEPARATOR = re.compile(r"[,;|\n]")
SAMPLE_ID = re.compile(r"sample-[0-9a-f]{16}")
SHOWN_ENTRY = "slmgate_entry"  # A sheet's column for the id of the label that a row shows.
_OFFSET_KEYS = ("start", "end", "start_offset", "end_offset", "start_char", "end_char", "begin")
_OWN_KEYS = ("id", "input", "expected", "slices", "source", "label_version", "heldout")
_JSON_KEYS = ("tools", "check", "choices")
_SHEET_ERROR = re.compile(r"#(N/A|REF!|NAME\?|VALUE!|DIV/0!|NUM!|NULL!|SPILL!)")
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+")


class _Layout(Struct, frozen=True):
    """Which key of a row holds the input, the label and so on. It is worked out once per set of keys."""

    parts: dict[str, str]
    slices: dict[str, str]
    extra: dict[str, str]
    images: list[str]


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
    without_input = None
    unmet = {column_name(name): name for name in (columns.id, columns.expected, *columns.slices) if name}
    for row in rows:
        try:
            keys = tuple(row.values)
            if keys not in layouts:
                layouts[keys] = _layout(row, columns)
                unmet = {name: typed for name, typed in unmet.items() if name not in map(column_name, keys)}
            example = _example(row, layouts[keys], repeats, path.parent)
        except ValueError as error:
            if traffic and isinstance(error, _NoInputError):
                without_input = without_input or row_error(path, row.line, str(error))
                continue
            raise row_error(path, row.line, f"item {row.item}: {error}" if row.item else str(error)) from None
        if example.id in lines and not traffic:
            raise row_error(path, row.line, f"the id {example.id!r} is already used on line {lines[example.id]}.")
        lines[example.id] = row.line
        yield row.line, example
    if without_input and not lines:
        raise without_input
    if unmet and lines:
        missing, known = unmet.popitem()[1], (key for keys in layouts for key in keys)
        raise row_error(path, min(lines.values()), f"there is no column {missing!r}. {suggest(missing, known)}")


def input_id(value: str | list[Message]) -> str:
    return digest(value)[:16]


def _layout(row: SourceRow, columns: Columns) -> _Layout:
    keys = tuple(row.values)
    named = keys_by_name(keys)
    wanted = {
        **{key: (key,) for key in _OWN_KEYS},
        "id": (columns.id or "id",),
        "input": (columns.input,) if columns.input else INPUT_KEYS,
        "expected": (columns.expected,) if columns.expected else EXPECTED_KEYS,
    }
    found = {part: [named[name] for name in map(column_name, names) if name in named] for part, names in wanted.items()}
    parts = {part: matches[0] for part, matches in found.items() if matches}
    images = [named[name] for name in IMAGE_KEYS if name in named and columns.images]
    if parts.get("input") in images:
        del parts["input"]
    elif "input" not in parts and (columns.input or not images):
        raise _NoInputError(_without_input(row, columns))
    slices = {name: named[name] for name in map(column_name, ("category", *columns.slices)) if name in named}
    slices = {name: key for name, key in slices.items() if key != parts.get("slices")}
    # A path gives its slices the name of its last step, as it does in `compare`.
    slices = {_last_step(name) if _is_path(name, named) else name: key for name, key in slices.items()}
    rest = (key for key in keys if key not in (*parts.values(), *slices.values(), SHOWN_ENTRY))
    return _Layout(parts, slices, {f"original_{key}" if key in _OWN_KEYS else key: key for key in rest}, images)


def _is_path(name: str, named: dict[str, str]) -> bool:
    return is_path(name) and re.split(r"[.\[]", name)[0] in named.keys() - {name}


def _last_step(path: str) -> str:
    return re.sub(r"\[.*?\]|_?\|.*", "", path).rpartition(".")[2]


def _without_input(row: SourceRow, columns: Columns) -> str:
    """Offers the texts in a row as its input, or the lists in a document as its rows."""
    values = {key: value for key, value in row.values.items() if key not in ("expected", "check")}
    cause = f"there is no column {columns.input!r}." if columns.input else "no column holds the input."
    lists = [path for path, value in _leaves(values) if isinstance(value, list)]
    if lists and not row.item and row.line == 1 and not columns.input and "id" not in values:
        return asking(f"{cause} The rows may be in a list inside this one.", values, "rows", lists)
    texts = {path: text for path, text in _leaves(values, into_lists=True) if isinstance(text, str) and path != "id"}
    likeliest = sorted(texts, key=lambda path: (not path.endswith(INPUT_KEYS), -len(texts[path].split())))
    cause += "" if row.typed else f" {NO_HEADER_HINT}"
    return asking(cause, values, "input", likeliest)


def _leaves(values: dict[str, Any], into_lists: bool = False) -> Iterator[tuple[str, Any]]:
    """The path to each single value, and to each list of rows or else into its first row."""
    for key, value in values.items():
        has_rows = isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)
        if has_rows and into_lists and not is_turns(value):
            value = {"0": value[0]}
        if isinstance(value, dict):
            yield from ((f"{key}.{path}", inner) for path, inner in _leaves(value, into_lists))
        elif into_lists and is_turns(value):
            yield key, spelled(value)
        elif has_rows or not isinstance(value, list):
            yield key, value


def _example(row: SourceRow, layout: _Layout, repeats: Counter[str], folder: Path) -> Example:
    values = row.values
    part = {"input": None} | {name: values[key] for name, key in layout.parts.items()}
    extra = {name: _composed(values[key]) for name, key in layout.extra.items() if values[key] is not None}
    for key in _JSON_KEYS:
        if isinstance(extra.get(key), str):
            extra[key] = from_json(extra[key])
            if extra[key] == "":
                del extra[key]
    given_id = as_name(part.get("id"), "id")
    if not row.typed:
        part = _typed_cells(part, given_id, "tools" in extra)
    images = [image for key in layout.images for image in listed_images(values[key])]
    if images and part["input"] is None:
        part["input"] = ""
    written, expected = _input_and_answer(part, extra, layout.parts.get("input", "input"))
    if layout.images and not any(values[key] for key in layout.images) and "<image>" in spelled(written):
        raise ValueError("the input has an `<image>` mark, and the row lists no image.")
    asked = with_image_parts(written, images, folder)
    if images:
        extra = {key: value for key, value in extra.items() if key not in layout.images}
    if isinstance(written, str) and isinstance(asked, list) and extra.get("system"):
        asked.insert(0, system_turn(extra.pop("system")))
    return Example(
        given_id or numbered_id(input_id(asked), repeats),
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
    turns, answer = from_cell(asked), from_json(expected)
    is_structured = (
        isinstance(answer, dict) or _is_objects(answer) or _is_offsets(answer) or (with_tools and answer == [])
    )
    if SAMPLE_ID.fullmatch(given_id):  # What a person typed into a sample's sheet stays text.
        is_structured = is_structured and with_tools
        turns = asked if given_id.endswith(input_id(asked)) else turns
    return {
        **part,
        "input": turns if is_turns(turns) else None if asked == "" else asked,
        "expected": answer if is_structured else None if expected == "" else expected,
    }


def _input_and_answer(part: dict[str, Any], extra: dict[str, Any], key: str) -> tuple[str | list[Message], Any]:
    is_chat = key.lower().endswith(CHAT_KEYS) and column_name(key).rpartition(".")[2] in CHAT_KEYS
    asked = _composed(part["input"])
    if is_chat and isinstance(asked, str):
        asked = from_cell(asked)
    if isinstance(asked, str):
        asked = turns_in(asked) or asked
    if (request := request_in(asked)) and is_turns(request.turns):
        asked = request.turns
        extra |= {"tools": request.tools} if request.tools else {}
    with_tools = bool(extra.get("tools"))
    expected = _composed(gold_of(part.get("expected"), with_tools))
    if isinstance(asked, str) and asked != part["input"]:
        expected = _with_composed_offsets(expected, part["input"])
    if isinstance(asked, list):
        asked = read_messages(asked)
        if is_chat and asked[0]["role"] != "system" and isinstance(extra.get("system"), str | list) and extra["system"]:
            asked.insert(0, system_turn(extra.pop("system")))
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
        paths = [path for path, _ in _leaves({key: asked}, into_lists=True)]
        raise ValueError(asking("the input must be text or a list of messages, not an object.", asked, "input", paths))
    return spelled(asked), expected


def _with_composed_offsets(gold: Any, saved: str) -> Any:
    """Offsets count in the text as it was saved, which is longer by each accent that was a character of its own."""

    def moved(offset: Any) -> Any:
        return len(_composed(saved[:offset])) if type(offset) is int else offset

    match gold:
        case [int(start), int(end), str(kind)]:
            return [moved(start), moved(end), kind]
        case list():
            return [_with_composed_offsets(item, saved) for item in gold]
        case {"start": int(start), "end": int(end), "text": str(text)} if _composed(saved)[start:end] == _composed(
            text
        ):
            return gold
        case dict():
            is_span = len(gold.keys() & _OFFSET_KEYS) == 2
            return {
                key: moved(value) if is_span and key in _OFFSET_KEYS else _with_composed_offsets(value, saved)
                for key, value in gold.items()
            }
    return gold


def slice_names(listed: Any, columns: dict[str, Any]) -> tuple[str, ...]:
    if isinstance(listed, str):
        listed = from_json(listed)
    if isinstance(listed, dict):
        listed, columns = None, {**listed, **columns}
    if isinstance(listed, str):
        listed = SLICE_SEPARATOR.split(listed)
    names = {as_name(name, "slice") for name in as_list(listed)}
    for column, values in columns.items():
        names.update(f"{column}:{text}" for value in as_list(values) if (text := as_name(value, column)))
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


def as_name(value: Any, what: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"the {what} must be text or a number, not {spelled(value)[:40]}.")
    return "" if value is None else unicodedata.normalize("NFC", spelled(value).strip())


def spelled(value: Any) -> str:
    """A value as a table would hold it."""
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value, order="sorted").decode().removesuffix(".0")


def numbered_id(name: str, repeats: Counter[str]) -> str:
    """The name, with a number from its second use on."""
    repeats[name] += 1
    return name if repeats[name] == 1 else f"{name}-{repeats[name]}"


def _composed(value: Any) -> Any:
    """macOS stores accents as separate combining characters."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _is_offsets(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_triple, value))


def is_triple(span: Any) -> bool:
    """Whether a span is written as `[start, end, type]`."""
    return isinstance(span, list) and list(map(type, span)) == [int, int, str]


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
