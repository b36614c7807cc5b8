"""Writes rows as CSV, Parquet or JSON Lines."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from slmgate.errors import UsageError
from slmgate.files.rows import FORMULA, pyarrow_module
from slmgate.files.writing import replacing

Rows = Iterable[Mapping[str, Any]]

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def write_table(path: str | Path, rows: Rows) -> None:
    """The suffix chooses the format. The file is written atomically."""
    path = Path(path)
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise UsageError(f"{path}: the name must end in {', '.join(_WRITERS)}.")
    with replacing(path) as temporary:
        write(temporary, rows)


def _write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)


def _write_csv(path: Path, rows: Rows) -> None:
    columns = _columns(rows)
    write_cells(path, [tuple(columns), *zip(*columns.values(), strict=True)])


def write_cells(path: Path, lines: Iterable[Sequence[Any]]) -> None:
    """Writes `lines` of cells to `path` as CSV."""
    # Excel reads a file as UTF-8 only if it has a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(_csv_cell, line) for line in lines)


def _csv_cell(value: Any) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = _text(value) or ""
    return f"'{text}" if isinstance(value, str) and FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_parquet(path: Path, rows: Rows) -> None:
    pyarrow = pyarrow_module()
    table = pyarrow.table({name: _arrow_column(pyarrow, values) for name, values in _columns(rows).items()})
    pyarrow.parquet.write_table(table, path)


def _arrow_column(pyarrow: Any, values: list[Any]) -> Any:
    """Objects and mixed types are written as JSON text, because Parquet would give each object the keys of all."""
    try:
        column = pyarrow.array(values)
        if "struct" not in str(column.type):
            return column
    except (pyarrow.ArrowException, OverflowError):
        pass
    return pyarrow.array([_text(value) for value in values])


def _columns(rows: Rows) -> dict[str, list[Any]]:
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else msgspec.json.encode(value).decode()


_WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
