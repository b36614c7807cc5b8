"""Turns a table's cells into rows. It finds the header, and rejects rows that do not fit it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from slmgate.files.rows import SourceRow, column_name, row_error

Line = tuple[int, list[str]]

NO_HEADER_HINT = "If the table has no header, name its columns with `slmgate data add --header A,B,C`."

_TOP_ROWS = 50
_USUAL_NAMES = frozenset({"id", "input", "expected"})
_COMMENT = re.compile(r"#+ .*|#.*:.*")


def rows_under_header(path: Path, lines: Iterable[Line], columns: Sequence[str] = ()) -> Iterator[SourceRow]:
    tidied = ((number, [_tidy(cell) for cell in cells]) for number, cells in lines)
    filled = (line for line in tidied if any(line[1]))
    top = list(islice(filled, _TOP_ROWS))
    if not top:
        return
    if columns:
        top.insert(0, (0, list(columns)))
    start = 0 if columns else _header_index(top)
    names = _names(path, *top[start])
    for number, cells in chain(top[start + 1 :], filled):
        _check_fit(path, number, cells, names)
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if any(column_name(cell) != name for name, cell in values.items()):  # joined files repeat their header
            yield SourceRow(number, values, typed=False)


def _tidy(cell: str) -> str:
    """Spaces around a single line are padding. Around several lines, they may be code indentation."""
    return unicodedata.normalize("NFC", cell if "\n" in cell and not cell.isspace() else cell.strip())


def _header_index(top: list[Line]) -> int:
    """The first row that has a known column name or as many cells as most rows. An unnamed first column is an index."""
    fullness = [0 if _COMMENT.fullmatch(cells[0]) else 1 + sum(map(bool, cells[1:])) for _, cells in top]
    counted = sorted(filter(None, fullness)) or [0]
    named = [not _USUAL_NAMES.isdisjoint(map(column_name, cells)) for _, cells in top]
    return next(index for index, full in enumerate(fullness) if named[index] or full >= counted[len(counted) // 2])


def _names(path: Path, number: int, cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    if not any(names):
        raise row_error(path, number, f"the header names no column. {NO_HEADER_HINT}")
    while not names[-1]:
        names.pop()
    seen: set[str] = set()
    for name in filter(None, names):
        if name in seen:
            raise row_error(path, number, f"two columns are named {name!r}. Rename one. {NO_HEADER_HINT}")
        seen.add(name)
    return names


def _check_fit(path: Path, number: int, cells: list[str], names: list[str]) -> None:
    if len(cells) < len(names):
        cause = (
            f"the row has {len(cells)} of the header's {len(names)} cells. Put quotes around text that has line breaks."
        )
        raise row_error(path, number, cause)
    for index, cell in enumerate(cells):
        if cell and index and not (index < len(names) and names[index]):
            cause = f"column {index + 1} holds {cell[:40]!r} but has no name in the header."
            raise row_error(path, number, f"{cause} Name it, or put quotes around text that contains the separator.")
