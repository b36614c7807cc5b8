"""Rows of an Excel or OpenDocument workbook."""

import datetime
import functools
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from slmgate.errors import DataError
from slmgate.files.grid import Line, rows_under_header
from slmgate.files.rows import Reading, SourceRow, row_error
from slmgate.files.text import open_bytes, too_large
from slmgate.limits import MAX_UNPACKED_BYTES
from slmgate.progress import log
from slmgate.settings import suggest

_EXCEL_DIGITS = 15
_MOST_CELLS = 50_000_000
_CORNER = re.compile(rb'<dimension ref="\w+:(([A-Z]{1,3})(\d{1,7}))"')
_ERROR_CELL = re.compile(rb'<c r="(\w+)"[^<>]* t="e"')


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    return rows_under_header(path, _lines(path, _choose(path, read_sheets(path), reading.sheet)), reading.columns)


def read_sheets(path: Path) -> dict[str, list[list[Any]]]:
    """The cells of each visible sheet, from A1."""
    with open_bytes(path) as stream:
        data = io.BytesIO(stream.read())
    try:
        if zipfile.is_zipfile(data):
            _check_archive(path, zipfile.ZipFile(data))
        data.seek(0)
        book = CalamineWorkbook.from_filelike(data)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        return {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise DataError(f"{path} is not a workbook that can be read: {error}.") from None


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    """The reader allocates a sheet's whole rectangle, and gives a cell with an error as empty."""
    if sum(member.file_size for member in archive.filelist) > MAX_UNPACKED_BYTES:
        raise too_large(path)
    for sheet in (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/sheet")):
        if corner := _CORNER.search(sheet):
            width = functools.reduce(lambda number, letter: number * 26 + letter - ord("@"), corner[2], 0)
            if width * int(corner[3]) > _MOST_CELLS:
                raise DataError(f"{path}: a sheet reaches to {corner[1].decode()}. Delete its unused rows and columns.")
        if errors := b", ".join(_ERROR_CELL.findall(sheet)[:5]):
            log.warning("%s: cells with an error such as #N/A are read as empty: %s.", path, errors.decode())


def _choose(path: Path, sheets: dict[str, list[list[Any]]], asked: str | None) -> list[list[Any]]:
    """The requested sheet, or the only one with a table. Single-column sheets next to a table count as notes."""
    if asked:
        if asked not in sheets:
            raise DataError(f"{path} has no sheet {asked!r}. {suggest(asked, sheets)}")
        return sheets[asked]
    widths = {name: max((len(row) - row.count("") for row in rows), default=0) for name, rows in sheets.items()}
    tables = [name for name in sheets if widths[name] > 1] or [name for name in sheets if widths[name]]
    if len(tables) > 1:
        fix = "Name one with `slmgate data add --sheet`, or save it as a separate file."
        raise DataError(f"{path} has a table on several sheets: {', '.join(tables)}. {fix}")
    return sheets[tables[0]] if tables else []


def _lines(path: Path, rows: list[list[Any]]) -> Iterator[Line]:
    margin = min((next(i for i, cell in enumerate([*row, 0]) if cell != "") for row in rows), default=0)
    for number, row in enumerate(rows, 1):
        for cell in row:
            if isinstance(cell, int | float) and abs(cell) >= 10**_EXCEL_DIGITS:
                cause = f"{cell:.0f} is stored as a number, and Excel keeps only {_EXCEL_DIGITS} digits."
                raise row_error(path, number, f"{cause} Format the column as text and enter it again.")
        yield number, [cell_text(cell) for cell in row[margin:]]


def cell_text(cell: Any) -> str:
    """As the cell would be typed: 12 and not 12.0, 0.3 and not 0.30000000000000004."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return f"{cell:.{_EXCEL_DIGITS}g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n").replace("\r", "\n")
