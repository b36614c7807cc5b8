"""Converts an export's rows to table rows, and back."""

import json
import unicodedata
from typing import Any

import msgspec

from slmgate.files.rows import SourceRow, column_name

_VERBATIM = "verbatim"
_READ_BACK = ("id", "input", "output", "tool_calls", "repeats")


def flattened(row: dict[str, Any]) -> dict[str, Any]:
    """One column per metric. `verbatim` repeats, as JSON, the values that a table cell could alter."""
    exact = {key: row[key] for key in _READ_BACK if not _fits_a_cell(row.get(key))}
    if any(column_name(metric) != metric for metric in row["scores"]):
        exact["scores"] = row["scores"]
    cells = {key: value for key, value in row.items() if key != "scores"}
    scores = {f"scores.{metric}": value for metric, value in row["scores"].items()}
    return cells | scores | {_VERBATIM: json.dumps(exact) if exact else None}


def restored(row: SourceRow) -> SourceRow:
    """The row as it was before `flattened`. Any other row stays as it is."""
    if not isinstance(exact := row.values.get(_VERBATIM), str):
        return row
    try:
        return SourceRow(row.line, row.values | msgspec.json.decode(exact, type=dict[str, Any]), row.typed)
    except (msgspec.DecodeError, RecursionError):
        return row


def _fits_a_cell(value: Any) -> bool:
    """A cell is guarded against formulas when it is written, and tidied when it is read."""
    if not isinstance(value, str):
        return value is None
    tidy = unicodedata.normalize("NFC", value.strip())
    return value == tidy and value.replace("\n", "").isprintable() and (value[:1].isalnum() or value[:1] in '{["<')
