"""Rows of JSON Lines, or of one JSON array."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import msgspec

from slmgate.files.rows import Reading, SourceRow, row_error
from slmgate.files.text import format_of, known_encoding, open_bytes
from slmgate.limits import MAX_LINE_BYTES, MAX_NESTING

_decode = msgspec.json.Decoder().decode
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep."
_OPENS_DOCUMENT = re.compile(r'\s*(\[|\{\s*$|\{\s*"[^"]*"\s*:\s*\[\s*$)')


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    with open_bytes(path) as stream:
        encoding = known_encoding(reading.encoding or json.detect_encoding(stream.peek(4)[:4]))
        # Bytes that do not decode are kept, so that the parser refuses them on their own line.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            yield from _rows(path, text)
        except UnicodeError as error:
            raise row_error(path, 1, f"from here on the file is not all {encoding} text: {error}.") from None


def _rows(path: Path, text: io.TextIOWrapper) -> Iterator[SourceRow]:
    lines = _filled_lines(text)
    for number, line in lines:
        if _OPENS_DOCUMENT.match(line):
            yield from _document_rows(path, number, line + text.read())
        else:
            yield from _line_rows(path, chain([(number, line)], lines))


def _filled_lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number in count(1):
        line = text.readline(MAX_LINE_BYTES + 1)
        if not line:
            return
        # Files that were joined have a byte-order mark in the middle.
        if not line.isspace() and line != "\ufeff\n":
            yield number, line.removeprefix("\ufeff")


def _line_rows(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[SourceRow]:
    for number, line in lines:
        if len(line) > MAX_LINE_BYTES:
            raise row_error(path, number, f"the line is longer than {MAX_LINE_BYTES:,} bytes. Write one row a line.")
        yield _row(path, number, line)


def _document_rows(path: Path, first_line: int, text: str) -> Iterator[SourceRow]:
    """An array of rows, bare or as the `data`, `examples` or `rows` of an object."""
    parsed = _parse(path, first_line, text, _Document.decode)
    data = text.encode()
    if isinstance(parsed, dict):
        lists = [parsed[key] for key in ("data", "examples", "rows") if bytes(parsed.get(key, b"")).startswith(b"[")]
        parsed = _Document.decode(lists[0]) if len(lists) == 1 else [data]
    line, position = first_line, 0
    for item in map(bytes, parsed):
        start = data.index(item, position)
        line += data.count(b"\n", position, start)
        yield _row(path, line, item.decode())
        line, position = line + item.count(b"\n"), start + len(item)


_Document = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw])


def _row(path: Path, line: int, text: str) -> SourceRow:
    values = _parse(path, line, text, _decode)
    if type(values) is not dict:
        raise row_error(path, line, f"a row must be a JSON object, not {text.strip()[:40]}.")
    if text.count("{") + text.count("[") > MAX_NESTING and too_deep(values):
        raise row_error(path, line, _TOO_DEEP)
    return SourceRow(line, values)


def _parse(path: Path, line: int, text: str, decode: Any) -> Any:
    try:
        return decode(text)
    except RecursionError:
        raise row_error(path, line, _TOO_DEEP) from None
    except UnicodeEncodeError as error:
        cause = "the text is not UTF-8, as JSON must be. Save the file as UTF-8."
        raise row_error(path, line + text.count("\n", 0, error.start), cause) from None
    except msgspec.DecodeError as error:
        found = re.search(r" \(byte (\d+)\)", str(error))
        data = text.rstrip().encode()
        position = int(found[1]) if found else len(data)
        near = data[max(0, position - 20) : position + 20].decode(errors="ignore")
        cause = str(error).replace(found[0] if found else "\n", "")
        hint = "" if format_of(path).endswith(("json", "jsonl")) else " A table needs a suffix such as .csv."
        raise row_error(path, line + data.count(b"\n", 0, position), f"{cause}, near {near!r}.{hint}") from None


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        parts = (part.values() if isinstance(part, dict) else part for part in level)
        level = [inner for inner in chain.from_iterable(parts) if isinstance(inner, dict | list)]
        if not level:
            return False
    return True
