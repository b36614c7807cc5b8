"""The one reader of users' rows, whatever the format."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from slmgate.errors import DataError
from slmgate.files.text import format_of

# A reader is imported when its format is met. Any other suffix is tried as JSON.
READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json_rows"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], "delimited_rows"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook_rows"),
    ".parquet": "parquet_rows",
}


class SourceRow(Struct, frozen=True, gc=False):
    """A row and the line, from 1, on which it starts.

    A row of a table is not `typed`: its values are all text, "" for an empty cell, under their `column_name`.
    """

    line: int
    values: dict[str, Any]
    typed: bool = True


class Reading(Struct, frozen=True, kw_only=True):
    """What a user says about a file that does not say it itself. `columns` stands in for a missing header.

    Only a caller that keeps no rows may lift the bound on unpacked size.
    """

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    columns: tuple[str, ...] = ()
    bounded: bool = True


AS_FOUND = Reading()


def read_rows(path: str | Path, reading: Reading = AS_FOUND) -> Iterator[SourceRow]:
    """The rows of a JSON Lines, JSON, CSV, TSV, Excel or Parquet file. Blank rows are left out."""
    path = Path(path)
    check_file(path)
    reader = importlib.import_module(f"slmgate.files.{READERS.get(format_of(path), 'json_rows')}")
    rows: Iterator[SourceRow] = reader.read(path, reading)
    return rows


def check_file(path: Path) -> None:
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")


def column_name(written: str) -> str:
    """One spelling for `Order ID`, `order-id` and `order_id`, fit to be a prompt's variable."""
    return "_".join(written.lower().replace("-", " ").split())


def row_error(path: Path, line: int, cause: str) -> DataError:
    unit = "line" if READERS.get(format_of(path)) not in ("workbook_rows", "parquet_rows") else "row"
    return DataError(f"{path}, {unit} {line}: {cause}")
