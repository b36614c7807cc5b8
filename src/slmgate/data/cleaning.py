"""Writes a copy of a training file without the rows that contain evaluation examples."""

import json
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from slmgate.data.overlap import CHUNK_BYTES
from slmgate.data.training import kind_of, line_blocks, rows_of
from slmgate.errors import UsageError
from slmgate.files.parquet_rows import pyarrow_module
from slmgate.files.text import format_of, opener_of, text_lines
from slmgate.files.writing import replacing


def check_cleanable(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        raise UsageError(f"{target} is the training file itself. Give the cleaned file another name.")
    if kind_of(source) == "workbook_rows":
        raise UsageError(f"{source}: a workbook can be checked but not cleaned. Save it as CSV first.")
    if kind_of(source) in ("arrow_rows", "conll_rows"):
        raise UsageError(f"{source}: this format can be checked but not cleaned. Save it as Parquet or JSON Lines.")
    if format_of(target) != format_of(source):
        raise UsageError(f"{target}: a cleaned file keeps its format, so its name must end in {format_of(source)!r}.")


def write_cleaned(source: Path, target: Path, dropped: set[int]) -> None:
    """`dropped` counts rows from 0, as the search does. The rest stay as they are, in UTF-8."""
    kind = kind_of(source)
    with replacing(target) as draft, opener_of(target)(draft, "wb") as file:
        if kind == "parquet_rows":
            _write_parquet(source, file, dropped)
            return
        pieces = {"delimited_rows": _kept_records, "json_rows": _kept_items}.get(kind, _kept_lines)
        for piece in pieces(source, dropped):
            file.write(piece)


def _kept_lines(source: Path, dropped: set[int]) -> Iterator[bytes]:
    row = 0
    for block in line_blocks(source, kind_of(source), CHUNK_BYTES):
        *ended, rest = block.split(b"\n")
        yield b"".join(line + b"\n" for index, line in enumerate(ended, row) if index not in dropped)
        row += len(ended)
        if row not in dropped:
            yield rest


def _kept_records(source: Path, dropped: set[int]) -> Iterator[bytes]:
    """A table row may span several lines, so lines are copied up to the start of the next row."""
    lines = text_lines(source, bounded=False)
    starts = chain((line for line, _ in rows_of(source, "delimited_rows")), [None])
    for row, (start, following) in enumerate(pairwise(starts)):
        record = "".join(lines if start is None or following is None else map(next, [lines] * (following - start)))
        if row not in dropped:
            yield record.encode()


def _kept_items(source: Path, dropped: set[int]) -> Iterator[bytes]:
    items = [values for row, (_, values) in enumerate(rows_of(source, "json_rows")) if row not in dropped]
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
