"""Rows of CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from slmgate.errors import UsageError
from slmgate.files.grid import Line, rows_under_header
from slmgate.files.rows import Reading, SourceRow, row_error
from slmgate.files.text import format_of, text_lines
from slmgate.limits import MAX_LINE_BYTES

_TITLE_LINES = 12
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 20_000
_PLAIN_HEADER = re.compile(r'[\w ".-]++([,;\t|])(?! )[\w ".-]++(?:\1[\w ".-]*+)*+')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    return rows_under_header(path, read_cells(path, reading), reading.columns)


def read_cells(path: Path, reading: Reading) -> Iterator[Line]:
    """Strict, because a quote that is never closed would swallow the rows after it."""
    lines = text_lines(path, reading.encoding, reading.bounded)
    top = list(islice(lines, _SAMPLE_LINES))
    if hint := _EXCEL_HINT.fullmatch("".join(top[:1])):
        top[0] = "\n"
    separator = reading.separator or (hint[1] if hint else _separator(path, "".join(top)[:_SAMPLE_CHARACTERS]))
    if len(separator) != 1 or separator in '"\r\n':
        raise UsageError(f"{separator!r} cannot be a separator. Give one character, such as ';'.")
    csv.field_size_limit(MAX_LINE_BYTES)
    reader = csv.reader(chain(top, lines), delimiter=separator, skipinitialspace=separator != " ", strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        fix = 'A cell that starts with a quote must end with one, and a quote inside it is doubled ("").'
        raise row_error(path, start, f"{error}. {fix}") from None


def _separator(path: Path, sample: str) -> str:
    """A first line of plain names shows the separator. With a title line or no header, it is sniffed."""
    top = sample.lstrip("\n").split("\n")[:_TITLE_LINES]
    if names := _PLAIN_HEADER.fullmatch(top[0]):
        return names[1]
    from clevercsv import Detector

    candidates = [mark for mark in ",;\t|" if any(mark in line for line in top)]
    dialect = Detector().detect(sample.replace("\0", ""), delimiters=candidates) if candidates else None
    return (dialect and dialect.delimiter) or ("," if format_of(path) == ".csv" else "\t")
