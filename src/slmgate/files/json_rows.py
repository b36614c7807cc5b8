"""Rows of JSON Lines, or of one JSON array."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from slmgate.files.rows import Reading, SourceRow, column_name, row_error
from slmgate.files.text import HEAD_BYTES, decoded_lines, format_of, open_bytes
from slmgate.limits import MAX_LINE_BYTES, MAX_NESTING, MAX_UNPACKED_BYTES

_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep."
_LISTS = ("data", "examples")
_KEYS_OF_A_ROW = frozenset({"input", "messages", "conversations", "prompt", "question", "text"})
_OPENS_DOCUMENT = re.compile(
    rf"""\s*+(
        \[(?![^\n]*\]\s*\n\[)  # an array, unless each line is one
        | \{{[ ]*[\r\n]  # an indented object
        | \{{[ ]*("version":[^,]+,[ ]*)?"({"|".join(_LISTS)})"[ ]*:[ ]*\[  # a wrapped array,
            (?![^\n]*\}}\s*\n\{{)  # unless each line is one
    )""",
    re.VERBOSE,
)

_decode = msgspec.json.Decoder().decode
_decode_document = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw]).decode


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    with open_bytes(path, reading.bounded) as stream:
        head = stream.peek(HEAD_BYTES)
        encoding = reading.encoding or json.detect_encoding(head)
        if is_document(head):
            yield from _document_rows(path, "".join(decoded_lines(path, stream, encoding, MAX_UNPACKED_BYTES)))
            return
        numbered = enumerate(decoded_lines(path, stream, encoding, MAX_LINE_BYTES), 1)
        lines = ((number, line) for number, line in numbered if line and not line.isspace())
        top = list(islice(lines, 2))
        if len(top) == 1 and _KEYS_OF_A_ROW.isdisjoint(map(column_name, _row(path, *top[0]).values)):
            yield from _document_rows(path, "\n" * (top[0][0] - 1) + top[0][1])  # it may wrap the rows
            return
        for number, line in chain(top, lines):
            yield _row(path, number, line)


def is_document(head: bytes) -> bool:
    """Whether a file with this start is one JSON value and not JSON Lines. The suffix is not reliable."""
    return bool(_OPENS_DOCUMENT.match(head[: 2**18].decode(json.detect_encoding(head), "ignore")))


def _document_rows(path: Path, text: str) -> Iterator[SourceRow]:
    """An array of rows, bare or in an object under one of the usual keys."""
    items = parse(path, 1, text, _decode_document)
    data = text.encode()
    if isinstance(items, dict):
        lists = [items[key] for key in _LISTS if bytes(items.get(key, b"")).startswith(b"[")]
        items = _decode_document(lists[0]) if len(lists) == 1 else [data]
    line, position = 1, 0
    for item in map(bytes, items):
        start = data.index(item, position)
        line += data.count(b"\n", position, start)
        yield _row(path, line, item.decode())
        line, position = line + item.count(b"\n"), start + len(item)


def _row(path: Path, line: int, text: str) -> SourceRow:
    values = parse(path, line, text)
    if type(values) is not dict:
        raise row_error(path, line, f"a row must be a JSON object, not {text.strip()[:40]}.")
    if text.count("{") + text.count("[") > MAX_NESTING and too_deep(values):
        raise row_error(path, line, _TOO_DEEP)
    return SourceRow(line, values)


def parse(path: Path, line: int, text: str, decode: Callable[[str], Any] = _decode) -> Any:
    """The value of a text that starts on `line`."""
    try:
        return decode(text)
    except RecursionError:
        raise row_error(path, line, _TOO_DEEP) from None
    except msgspec.DecodeError as error:
        cause, _, where = str(error).partition(" (byte ")
        data = text.rstrip().encode()
        position = int(where[:-1]) if where[:-1].isdigit() else len(data)
        near = data[max(0, position - 20) : position + 20].decode(errors="ignore")
        hint = "" if "json" in format_of(path) else " A table needs a suffix such as .csv."
        raise row_error(path, line + data.count(b"\n", 0, position), f"{cause}, near {near!r}.{hint}") from None


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        parts = (part.values() if isinstance(part, dict) else part for part in level)
        level = [inner for inner in chain.from_iterable(parts) if isinstance(inner, dict | list)]
        if not level:
            return False
    return True
