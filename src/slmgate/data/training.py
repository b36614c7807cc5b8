"""Streams training files of any size as chunks that can be searched independently."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

from slmgate.data.words import FIELD_SEPARATOR
from slmgate.errors import DataError
from slmgate.files import delimited_rows, json_rows
from slmgate.files.rows import READERS, Format, Reading, check_file, read_rows, row_error
from slmgate.files.text import HEAD_BYTES, encoding_of, format_of, open_bytes
from slmgate.limits import MAX_LINE_BYTES
from slmgate.progress import log

Kind = Literal["text", "json_lines"] | Format

STREAMED = Reading(bounded=False)
_LOOK_AHEAD_BYTES = 2**14
_WORTH_TELLING_MB = 100


@dataclass(frozen=True)
class Chunk:
    """Whole rows, one per line of `data`. Plain text also includes the next chunk's start, for phrases that cross over.

    `first` counts the file's rows before this chunk, and `lines` gives the line on which each row starts.
    """

    path: Path
    kind: Kind
    first: int
    lines: Sequence[int]
    data: bytes

    def text(self) -> bytes:
        """JSON Lines are parsed here, so that parsing runs in parallel too."""
        if self.kind != "json_lines":
            return self.data
        try:
            lines = self.data.decode().replace("\ufeff", "").split("\n")
        except UnicodeDecodeError as error:
            line = self.lines[self.data.count(b"\n", 0, error.start)]
            raise row_error(self.path, line, "the text is not utf-8. Save the file as UTF-8.") from None
        rows = zip(self.lines, lines, strict=False)
        values = (json_rows.parse(self.path, number, line) if line.strip() else "" for number, line in rows)
        return "\n".join(map(_flat, values)).encode()


def training_files(paths: Iterable[Path]) -> list[Path]:
    """A folder is expanded to its files, except hidden ones."""
    files = []
    for path in paths:
        inside = (found for found in sorted(path.rglob("*")) if found.is_file())
        files += [f for f in inside if not any(part.startswith(".") for part in f.relative_to(path).parts)] or [path]
    for file in files:
        check_file(file)
    return list(dict.fromkeys(files))


def kind_of(path: Path) -> Kind:
    kind: Kind = "text" if format_of(path) == ".txt" else READERS.get(format_of(path), "text")
    if kind == "json_rows":
        with open_bytes(path, bounded=False) as stream:
            return "json_rows" if json_rows.is_document(stream.peek(HEAD_BYTES)) else "json_lines"
    return kind


def chunks(path: Path, size: int) -> Iterator[Chunk]:
    if (megabytes := path.stat().st_size // 10**6) >= _WORTH_TELLING_MB:
        log.info("Searching %s (%s MB)", path, f"{megabytes:,}")
    kind = kind_of(path)
    return _line_chunks(path, kind, size) if kind in ("text", "json_lines") else _row_chunks(path, kind, size)


def line_blocks(path: Path, kind: Kind, size: int) -> Iterator[bytes]:
    """UTF-8 in blocks of whole lines. Text may have lines of any length, which are then cut."""
    rest = b""
    for block in _utf8_blocks(path, kind, size):
        if end := block.rfind(b"\n") + 1:
            yield b"".join([rest, memoryview(block)[:end]])
            rest = block[end:]
        elif len(rest := rest + block) > (size if kind == "text" else MAX_LINE_BYTES):
            yield rest
            rest = b""
    if rest:
        yield rest


def _utf8_blocks(path: Path, kind: Kind, size: int) -> Iterator[bytes]:
    with open_bytes(path, bounded=False) as stream:
        head = stream.peek(HEAD_BYTES)
        encoding = encoding_of(path, head) if kind == "text" else json.detect_encoding(head)
        blocks = iter(lambda: stream.read(size), b"")
        if not codecs.lookup(encoding).name.startswith("utf-8"):
            yield from map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))
        elif head.count(0) > len(head) / 10:
            raise DataError(f"{path} is not text. Give text, JSON Lines, CSV, Excel or Parquet.")
        else:
            yield from blocks


def _line_chunks(path: Path, kind: Kind, size: int) -> Iterator[Chunk]:
    first = 0
    for block, following in pairwise(chain(line_blocks(path, kind, size), [b""])):
        ended, open_ended = block.count(b"\n"), not block.endswith(b"\n")
        if kind == "text":
            block += following[:_LOOK_AHEAD_BYTES]
        elif open_ended and len(block) > MAX_LINE_BYTES:
            raise row_error(path, first + 1, f"the line is longer than {MAX_LINE_BYTES:,} bytes.")
        yield Chunk(path, kind, first, range(first + 1, first + 1 + ended + open_ended), block)
        first += ended


def _row_chunks(path: Path, kind: Kind, size: int) -> Iterator[Chunk]:
    first = filled = 0
    lines: list[int] = []
    texts: list[str] = []
    for line, values in rows_of(path, kind):
        lines.append(line)
        texts.append(_flat(values))
        filled += len(texts[-1]) + 1
        if filled >= size:
            yield Chunk(path, kind, first, lines, "\n".join(texts).encode())
            first, filled, lines, texts = first + len(lines), 0, [], []
    yield Chunk(path, kind, first, lines, "\n".join(texts).encode())


def rows_of(path: Path, kind: Kind) -> Iterator[tuple[int, Any]]:
    """Every row of a table, since a training file need not have a header."""
    if kind == "delimited_rows":
        return delimited_rows.read_cells(path, STREAMED)
    if kind == "workbook_rows":
        from slmgate.files.workbook_rows import read_sheets

        return (row for sheet in read_sheets(path).values() for row in enumerate(sheet, 1))
    return ((row.line, row.values) for row in read_rows(path, STREAMED))


def _flat(value: Any) -> str:
    """Every text in a row, at any depth, as the fields of one line."""
    texts, values = [], [value]
    for value in values:
        if type(value) is str:
            texts.append(value)
        elif type(value) is dict:
            values += value.values()
        elif type(value) is list:
            values += value
    return FIELD_SEPARATOR.join(texts).replace("\n", "\r")
