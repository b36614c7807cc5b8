"""Reads rows from a user's file in any supported format."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from slmgate.errors import DataError
from slmgate.files.text import format_of

Format = Literal["json_rows", "delimited_rows", "workbook_rows", "parquet_rows", "arrow_rows", "conll_rows"]

# Any other suffix is tried as JSON.
READERS: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json_rows"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], "delimited_rows"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook_rows"),
    ".parquet": "parquet_rows",
    **dict.fromkeys([".arrow", ".feather"], "arrow_rows"),
    **dict.fromkeys([".conll", ".bio", ".iob", ".iob2"], "conll_rows"),
}


class SourceRow(Struct, frozen=True, gc=False):
    """A row and the line, from 1, on which it starts.

    A row of a table is not `typed`: its values are all text, "" for an empty cell, under their `column_name`.
    """

    line: int
    values: dict[str, Any]
    typed: bool = True


class Reading(Struct, frozen=True, kw_only=True):
    """Options for a file whose layout cannot be detected. `columns` replaces a missing header.

    Only a caller that keeps no rows may lift the bound on unpacked size.
    """

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    columns: tuple[str, ...] = ()
    bounded: bool = True


AS_FOUND = Reading()


def read_rows(path: str | Path, reading: Reading = AS_FOUND) -> Iterator[SourceRow]:
    """The rows of a file in any known format, or of a folder that `save_to_disk` wrote. Blank rows are left out."""
    path = Path(path)
    if is_saved_dataset(path):
        return _reader("arrow_rows")(path, reading)
    check_file(path)
    return _reader(READERS.get(format_of(path), "json_rows"))(path, reading)


def _reader(kind: Format) -> Callable[[Path, Reading], Iterator[SourceRow]]:
    """The readers import this module, and the one for workbooks is slow to load."""
    if kind == "workbook_rows":
        from slmgate.files import workbook_rows

        return workbook_rows.read
    from slmgate.files import arrow_rows, conll_rows, delimited_rows, json_rows, parquet_rows

    return {
        "json_rows": json_rows.read,
        "delimited_rows": delimited_rows.read,
        "parquet_rows": parquet_rows.read,
        "arrow_rows": arrow_rows.read,
        "conll_rows": conll_rows.read,
    }[kind]


def is_saved_dataset(path: Path) -> bool:
    """Whether this is a folder that the `datasets` library wrote."""
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def check_file(path: Path) -> None:
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")


def column_name(written: str) -> str:
    """Normalizes `Order ID`, `order-id` and `order_id` to one name that is valid as a prompt variable."""
    return "_".join(written.lower().replace("-", " ").split())


def lookup(values: Mapping[str, Any], key: str) -> Any:
    """The value of a column, or None.

    Args:
        values: A row.
        key: A column in any spelling, or a path such as `metadata.subject` or `turns.0`.
            A path also descends into a cell that holds JSON.
    """
    if key in values:
        return values[key]
    if (column := column_name(key)) in values:
        return values[column]
    head, dot, rest = key.partition(".")
    if not dot:
        return None
    inner = lookup(values, head)
    if isinstance(inner, str) and inner.startswith(("{", "[")):
        try:
            inner = msgspec.json.decode(inner)
        except (msgspec.DecodeError, RecursionError):
            return None
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)} | ({"-1": inner[-1]} if inner else {})
    return lookup(inner, rest) if isinstance(inner, dict) else None


def row_error(path: Path, line: int, cause: str) -> DataError:
    has_rows = path.is_dir() or READERS.get(format_of(path)) in ("workbook_rows", "parquet_rows", "arrow_rows")
    return DataError(f"{path}, {'row' if has_rows else 'line'} {line}: {cause}")
