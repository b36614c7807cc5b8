"""Rows of CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from slmgate.errors import UsageError
from slmgate.files.grid import Line, rows_under_header
from slmgate.files.rows import Reading, SourceRow, row_error
from slmgate.files.text import format_of, read_text
from slmgate.limits import MAX_LINE_BYTES

SAMPLE_CHARACTERS = 20_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    text = read_text(path, reading.encoding)
    hint = _EXCEL_HINT.match(text)
    if hint:
        text = text[hint.end() - 1 :]
    separator = reading.separator or (hint[1] if hint else separator_of(path, text[:SAMPLE_CHARACTERS]))
    yield from rows_under_header(path, split_cells(path, io.StringIO(text), separator), reading.columns)


def separator_of(path: Path, sample: str) -> str:
    from clevercsv import Detector

    dialect = Detector().detect(sample, delimiters=[",", ";", "\t", "|"]) if sample.strip() else None
    return (dialect and dialect.delimiter) or ("," if format_of(path) == ".csv" else "\t")


def split_cells(path: Path, lines: Iterable[str], separator: str) -> Iterator[Line]:
    """Strict, because a quote that is never closed would swallow the rows after it."""
    if len(separator) != 1 or separator in '"\r\n':
        raise UsageError(f"{separator!r} cannot be a separator. Give one character, such as ';'.")
    csv.field_size_limit(MAX_LINE_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        fix = 'A cell that starts with a quote must end with one, and a quote inside it is doubled ("").'
        raise row_error(path, start, f"{error}. {fix}") from None
