"""Streams training files of any size as chunks that can be searched independently, and cleans them."""

import codecs
import functools
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import regex
from numpy.typing import NDArray

from slmgate.data.images import hashes_in, is_image_file
from slmgate.errors import DataError, UsageError
from slmgate.files.digests import file_sha256
from slmgate.files.rows import (
    FORMATS,
    Format,
    Reading,
    check_file,
    is_document,
    parse_json,
    pyarrow_module,
    read_cells,
    read_rows,
    read_sheets,
    row_error,
)
from slmgate.files.text import HEAD_BYTES, encoding_of, format_of, open_bytes, open_file, text_lines
from slmgate.files.writing import replacing
from slmgate.limits import MAX_LINE_BYTES
from slmgate.progress import log

Hashes = NDArray[np.uint64]
Positions = NDArray[np.intp]

# The kinds of gap before a word: punctuation, a colon or line break in a field, a field boundary, a row boundary.
SPACE, PAUSE, FIELD, ROW = range(4)
FIELD_SEPARATOR = "\x1e"

_GAPS = {":": PAUSE, "\r": PAUSE, "\t": FIELD, FIELD_SEPARATOR: FIELD, "\n": ROW}
_ASCII = bytes(ord(c.lower()) if c.isalnum() else _GAPS.get(c, SPACE) for c in map(chr, range(128)))
_FOLD_BYTES = _ASCII + bytes(range(128, 256))
_IGNORED = regex.compile(r"[\p{Cf}\u0300-\u036f\u3099\u309a\p{Variation_Selector}--\u200b]", regex.V1)
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc]")
_NOT_WORD = regex.compile(r"[^\p{L}\p{N}\p{M}:]")

_MIX = np.uint64(0x9E3779B97F4A7C15)
_BASE = 0xD6E8FEB86659FD93
_KEEP_BYTES = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
_HASHED_WORD_BYTES = 256
_NEAR_BYTES = 32


class _Folded(dict[int, str]):
    """Removes case, accents and width from each character. A Chinese or Japanese character counts as one word."""

    def __missing__(self, code: int) -> str:
        folded = chr(code)
        if code > 127:
            folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", folded).casefold())
            folded = _UNSPACED.sub(r" \g<0> ", _NOT_WORD.sub(" ", _IGNORED.sub("", folded)))
        self[code] = folded
        return folded


_FOLD_CHARACTERS = _Folded()


def _fold(data: bytes) -> bytes:
    """Only non-ASCII stretches are processed in Python."""
    if not data.isascii():
        wide = np.flatnonzero(np.frombuffer(data, np.uint8) > 127)
        last = np.append(np.diff(wide) > _NEAR_BYTES, True)
        pieces: list[bytes] = []
        done = 0
        for start, end in zip(wide[np.roll(last, 1)].tolist(), (wide[last] + 1).tolist(), strict=True):
            pieces += data[done:start], data[start:end].decode(errors="replace").translate(_FOLD_CHARACTERS).encode()
            done = end
        data = b"".join([*pieces, data[done:]])
    return data.translate(_FOLD_BYTES)


@functools.lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """The powers of the base and of its inverse, modulo 2**64."""
    rising, falling = (np.cumprod(np.full(2**bits, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64)))
    return rising.view(np.uint64), falling.view(np.uint64)


def _word_hashes(text: bytes, starts: Positions, lengths: Positions) -> Hashes:
    """Reads eight bytes of every word at once, then the next eight of the few that are longer."""
    eights: Hashes = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    hashes = _mixed(eights[starts] & _KEEP_BYTES.take(lengths, mode="clip"))
    longer = np.flatnonzero(lengths > 8)
    for offset in range(8, _HASHED_WORD_BYTES, 8):
        if not len(longer):
            break
        left = lengths[longer] - offset
        hashes[longer] = _mixed(
            hashes[longer] + (eights[starts[longer] + offset] & _KEEP_BYTES.take(left, mode="clip"))
        )
        longer = longer[left > 8]
    return hashes


def _mixed(values: Hashes) -> Hashes:
    values *= _MIX
    values ^= values >> np.uint64(29)
    return values


@dataclass(frozen=True)
class Words:
    """`gaps` has one more entry than there are words: what lies before each, and after the last."""

    text: bytes
    starts: Positions
    gaps: NDArray[np.uint8]
    row_starts: Positions
    sums: Hashes
    unwind: Hashes

    @classmethod
    def of(cls, data: bytes) -> "Words":
        text = bytes([FIELD]) + _fold(data) + bytes([FIELD] * 8)
        codes = np.frombuffer(text, np.uint8)
        in_word = codes > ROW
        edges = np.flatnonzero(in_word[1:] != in_word[:-1])
        starts = edges[::2] + 1
        marks = np.flatnonzero(codes - np.uint8(PAUSE) < ROW)
        before, kinds = np.searchsorted(starts, marks), codes[marks]
        gaps = np.zeros(len(starts) + 1, np.uint8)
        np.maximum.at(gaps, before, kinds)

        # With the running sum of word * base**position, any run's hash is one subtraction and one product.
        wind, unwind = _powers(max(18, len(starts).bit_length()))
        hashes = _word_hashes(text, starts, edges[1::2] - edges[::2])
        hashes *= wind[: len(hashes)]
        sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(hashes, out=sums[1:])
        return cls(text, starts, gaps, before[kinds == ROW], sums, unwind)

    def __len__(self) -> int:
        return len(self.starts)

    def every_run(self, length: int) -> Hashes:
        """The hash of the `length` words from each position."""
        runs = self.sums[length:] - self.sums[:-length]
        runs *= self.unwind[: len(runs)]
        return runs

    def runs(self, first: Positions, length: int | Positions) -> Hashes:
        runs: Hashes = (self.sums[first + length] - self.sums[first]) * self.unwind[first]
        return runs

    def rows(self, positions: Positions) -> Positions:
        return np.searchsorted(self.row_starts, positions, "right")

    def spell(self, first: int, length: int) -> str:
        end = self.starts[first + length] if first + length < len(self) else None
        words = regex.split(rb"[\x00-\x03]+", self.text[self.starts[first] : end])
        return unicodedata.normalize("NFC", b" ".join(words).decode().strip())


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
    images: bool = False  # whether a row's images are read, and stand in it as their hashes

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
        values = ((number, parse_json(self.path, number, line) if line.strip() else "") for number, line in rows)
        return "\n".join(_searched(self.path, *row, self.images) for row in values).encode()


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
    kind: Kind = "text" if format_of(path) in (".txt", ".yaml", ".yml") else FORMATS.get(format_of(path), "text")
    if kind == "json":
        with open_bytes(path, bounded=False) as stream:
            return "json" if is_document(stream.peek(HEAD_BYTES)) else "json_lines"
    return kind


def chunks(path: Path, size: int, images: bool = False) -> Iterator[Chunk]:
    if images and is_image_file(path):
        return iter([Chunk(path, "text", 0, [1], file_sha256(path).encode())])
    if (megabytes := path.stat().st_size // 10**6) >= _WORTH_TELLING_MB:
        log.info("Searching %s (%s MB)", path, f"{megabytes:,}")
    kind = kind_of(path)
    return (_line_chunks if kind in ("text", "json_lines") else _row_chunks)(path, kind, size, images)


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
        encoding = encoding_of(head) if kind == "text" else json.detect_encoding(head)
        blocks = iter(lambda: stream.read(size), b"")
        if not encoding.startswith("utf-8"):
            try:
                yield from map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))
            except LookupError:
                raise DataError(f"{path}: its encoding is unclear. Save the file as UTF-8.") from None
        elif head.count(0) > len(head) / 10:
            raise DataError(f"{path} is not text. Give text, JSON Lines, CSV, Excel or Parquet.")
        else:
            yield from blocks


def _line_chunks(path: Path, kind: Kind, size: int, images: bool) -> Iterator[Chunk]:
    first = 0
    for block, following in pairwise(chain(line_blocks(path, kind, size), [b""])):
        ended, open_ended = block.count(b"\n"), not block.endswith(b"\n")
        if kind == "text":
            block += following[:_LOOK_AHEAD_BYTES]
        elif open_ended and len(block) > MAX_LINE_BYTES:
            raise row_error(path, first + 1, f"the line is longer than {MAX_LINE_BYTES:,} bytes.")
        yield Chunk(path, kind, first, range(first + 1, first + 1 + ended + open_ended), block, images)
        first += ended


def _row_chunks(path: Path, kind: Kind, size: int, images: bool) -> Iterator[Chunk]:
    first = filled = 0
    lines: list[int] = []
    texts: list[str] = []
    for line, values in rows_of(path, kind):
        lines.append(line)
        texts.append(_searched(path, line, values, images))
        filled += len(texts[-1]) + 1
        if filled >= size:
            yield Chunk(path, kind, first, lines, "\n".join(texts).encode())
            first, filled, lines, texts = first + len(lines), 0, [], []
    yield Chunk(path, kind, first, lines, "\n".join(texts).encode())


def rows_of(path: Path, kind: Kind) -> Iterator[tuple[int, Any]]:
    """Every row of a table, since a training file need not have a header."""
    if kind == "delimited":
        return read_cells(path, STREAMED)
    if kind == "workbook":
        return (row for sheet in read_sheets(path).values() for row in enumerate(sheet, 1))
    return ((row.line, row.values) for row in read_rows(path, STREAMED))


def _searched(path: Path, line: int, row: Any, images: bool) -> str:
    try:
        hashes = hashes_in(row, path.parent) if images else []
    except ValueError as error:
        raise row_error(path, line, str(error)) from None
    return _flat([row, hashes, " ".join(hashes)] if hashes else row)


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


# A copy without the rows that hold evaluation examples


def check_cleanable(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        raise UsageError(f"{target} is the training file itself. Give the cleaned file another name.")
    if kind_of(source) == "workbook":
        raise UsageError(f"{source}: a workbook can be checked but not cleaned. Save it as CSV first.")
    if kind_of(source) in ("arrow", "conll"):
        raise UsageError(f"{source}: this format can be checked but not cleaned. Save it as Parquet or JSON Lines.")
    if format_of(target) != format_of(source):
        raise UsageError(f"{target}: a cleaned file keeps its format, so its name must end in {format_of(source)!r}.")


def write_cleaned(source: Path, target: Path, dropped: set[int]) -> None:
    """`dropped` counts rows from 0, as the search does. The rest stay as they are, in UTF-8."""
    kind = kind_of(source)
    with replacing(target) as draft, open_file(draft, "wb") as file:
        if kind == "parquet":
            _write_parquet(source, file, dropped)
            return
        pieces = {"delimited": _kept_records, "json": _kept_items}.get(kind, _kept_lines)
        for piece in pieces(source, dropped):
            file.write(piece)


def _kept_lines(source: Path, dropped: set[int]) -> Iterator[bytes]:
    row = 0
    for block in line_blocks(source, kind_of(source), HEAD_BYTES):
        *ended, rest = block.split(b"\n")
        yield b"".join(line + b"\n" for index, line in enumerate(ended, row) if index not in dropped)
        row += len(ended)
        if row not in dropped:
            yield rest


def _kept_records(source: Path, dropped: set[int]) -> Iterator[bytes]:
    """A table row may span several lines, so lines are copied up to the start of the next row."""
    lines = text_lines(source, bounded=False)
    starts = chain((line for line, _ in rows_of(source, "delimited")), [None])
    for row, (start, following) in enumerate(pairwise(starts)):
        record = "".join(lines if start is None or following is None else map(next, [lines] * (following - start)))
        if row not in dropped:
            yield record.encode()


def _kept_items(source: Path, dropped: set[int]) -> Iterator[bytes]:
    items = [values for row, (_, values) in enumerate(rows_of(source, "json")) if row not in dropped]
    yield json.dumps(items, ensure_ascii=False, indent=2).encode() + b"\n"


def _write_parquet(source: Path, file: Any, dropped: set[int]) -> None:
    parquet = pyarrow_module().parquet
    row = 0
    with source.open("rb") as stream:
        table = parquet.ParquetFile(stream)
        with parquet.ParquetWriter(file, table.schema_arrow) as writer:
            for batch in table.iter_batches():
                writer.write_batch(batch.filter([index not in dropped for index in range(row, row + len(batch))]))
                row += len(batch)
