"""Reads rows from a user's file: JSON, YAML, CSV, a workbook, Parquet, Arrow or CoNLL."""

import csv
import datetime
import functools
import io
import json
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby, islice, tee
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from slmgate.errors import DataError, MissingExtraError, UsageError
from slmgate.files.text import HEAD_BYTES, decoded_lines, format_of, open_bytes, text_lines, too_large
from slmgate.limits import MAX_LINE_BYTES, MAX_NESTING, MAX_UNPACKED_BYTES
from slmgate.progress import log
from slmgate.settings import suggest

Format = Literal["json", "yaml", "delimited", "workbook", "parquet", "arrow", "conll"]
Line = tuple[int, list[str]]

# Any other suffix is tried as JSON.
FORMATS: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".yaml", ".yml"], "yaml"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], "delimited"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    ".parquet": "parquet",
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".conll", ".bio", ".iob", ".iob2"], "conll"),
}


class SourceRow(Struct, frozen=True, gc=False):
    """A row and the line, from 1, on which it starts. A row from a list inside that line is its `item`, from 1.

    A row of a table is not `typed`: its values are all text, "" for an empty cell, under their `column_name`.
    """

    line: int
    values: dict[str, Any]
    typed: bool = True
    item: int = 0


class Reading(Struct, frozen=True, kw_only=True):
    """Options for a file whose layout cannot be detected.

    Attributes:
        columns: The names for a table that has no header.
        rows: The path to the list of rows, in a JSON or YAML document.
        verbatim: For a sheet that slmgate wrote. Cells keep their spaces, and lose the guard against formulas.
        bounded: Only a caller that keeps no rows may lift the bound on unpacked size.
    """

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    columns: tuple[str, ...] = ()
    rows: str | None = None
    verbatim: bool = False
    bounded: bool = True


AS_FOUND = Reading()


def read_rows(path: str | Path, reading: Reading = AS_FOUND) -> Iterator[SourceRow]:
    """The rows of a file in any known format, or of a folder that `save_to_disk` wrote. Blank rows are left out."""
    path = Path(path)
    if is_saved_dataset(path):
        return _read_arrow(path, reading)
    check_file(path)
    kind = "conll" if _is_conll(path, reading) else FORMATS.get(format_of(path), "json")
    rows = _READERS[kind](path, reading)
    return _rows_at(path, rows, reading.rows) if reading.rows else rows


def _rows_at(path: Path, documents: Iterable[SourceRow], where: str) -> Iterator[SourceRow]:
    for document in documents:
        if not isinstance(items := lookup(document.values, where), list):
            raise row_error(path, document.line, f"there is no list at {where!r}. {suggest(where, document.values)}")
        yield from inner_rows(path, document, items)


def inner_rows(path: Path, outer: SourceRow, items: list[Any]) -> Iterator[SourceRow]:
    """The items of a list in a row, as rows of their own."""
    for number, item in enumerate(items, 1):
        yield SourceRow(outer.line, _as_row(path, outer.line, item), item=number)


def is_saved_dataset(path: Path) -> bool:
    """Whether this is a folder that the `datasets` library wrote."""
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def check_file(path: Path) -> None:
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")


def column_name(written: str) -> str:
    """Normalizes `Order ID`, `order-id` and `order_id` to one name that is valid as a prompt variable."""
    return "_".join(written.lower().replace("-", " ").split())


def row_error(path: Path, line: int, cause: str) -> DataError:
    has_rows = path.is_dir() or FORMATS.get(format_of(path)) in ("workbook", "parquet", "arrow")
    return DataError(f"{path}, {'row' if has_rows else 'line'} {line}: {cause}")


# Paths

_JMESPATH = re.compile(r"[\[(|*'\"]")


def is_path(name: str) -> bool:
    """Whether a name could be a path into a row, as well as the name of a column."""
    return "." in name or bool(_JMESPATH.search(name))


def lookup(values: Mapping[str, Any], key: str) -> Any:
    """The value of a column, or None.

    Args:
        values: A row.
        key: A column in any spelling, a dotted path such as `metadata.subject` or `turns.0`, or a JMESPath
            expression such as `turns[?role=='user'].text | [0]`. A path also descends into a cell that holds JSON.
    """
    if key in values:
        return values[key]
    if (column := column_name(key)) in values:
        return values[column]
    head, dot, rest = key.partition(".")
    inner = from_json(lookup(values, head)) if dot else None
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)} | ({"-1": inner[-1]} if inner else {})
    if not _JMESPATH.search(key):
        return lookup(inner, rest) if isinstance(inner, dict) else None
    import jmespath

    try:
        return jmespath.search(key, {name: from_json(value) for name, value in values.items()})
    except jmespath.exceptions.JMESPathError:  # A column may be called "Score (1-5)".
        return lookup(inner, rest) if isinstance(inner, dict) else None


def from_json(value: Any) -> Any:
    """The object or list that a text spells, or else the value as it is."""
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        decoded = msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return value
    return value if too_deep(decoded) else decoded


# JSON and YAML

_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep."
_LISTS = ("data", "examples")
_KEYS_OF_A_ROW = frozenset({"input", "messages", "conversations", "prompt", "question", "text"})
_OPENS_DOCUMENT = re.compile(
    rf"""\s*+(
        \[(?![^\n]*\]\s*\n\[)  # an array, unless each line is one
        | \{{[ ]*[\r\n]  # an indented object
        | \{{[ ]*("version":[^,]+,[ ]*)?"({"|".join(_LISTS)})"[ ]*:[ ]*\[  # a wrapped array,
            (?![^\n]*\}}\s*\n\{{)  # unless each line is one
    )""",
    re.VERBOSE,
)

_decode = msgspec.json.Decoder().decode
_decode_document = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw]).decode


def _read_json(path: Path, reading: Reading) -> Iterator[SourceRow]:
    with open_bytes(path, reading.bounded) as stream:
        head = stream.peek(HEAD_BYTES)
        encoding = reading.encoding or json.detect_encoding(head)  # JSON is always in a form of Unicode.
        if is_document(head):
            text = "".join(decoded_lines(path, stream, encoding, MAX_UNPACKED_BYTES))
            yield from _document_rows(path, text, reading)
            return
        numbered = enumerate(decoded_lines(path, stream, encoding), 1)
        lines = ((number, line) for number, line in numbered if line and not line.isspace())
        top = list(islice(lines, 2))
        if len(top) == 1 and _KEYS_OF_A_ROW.isdisjoint(map(column_name, _json_row(path, *top[0]).values)):
            yield from _document_rows(path, "\n" * (top[0][0] - 1) + top[0][1], reading)  # it may wrap the rows
            return
        for number, line in chain(top, lines):
            yield _json_row(path, number, line)


def is_document(head: bytes) -> bool:
    """Whether a file with this start is one JSON value and not JSON Lines. The suffix is not reliable."""
    return bool(_OPENS_DOCUMENT.match(head[: 2**18].decode(json.detect_encoding(head), "ignore")))


def _document_rows(path: Path, text: str, reading: Reading) -> Iterator[SourceRow]:
    """An array of rows, bare or in an object under one of the usual keys."""
    items = parse_json(path, 1, text, _decode_document)
    data = text.encode()
    if isinstance(items, dict):
        lists = [items[key] for key in _LISTS if bytes(items.get(key, b"")).startswith(b"[")]
        items = _decode_document(lists[0]) if len(lists) == 1 and not reading.rows else [data]
    line, position = 1, 0
    for item in map(bytes, items):
        start = data.index(item, position)
        line += data.count(b"\n", position, start)
        yield _json_row(path, line, item.decode())
        line, position = line + item.count(b"\n"), start + len(item)


def _json_row(path: Path, line: int, text: str) -> SourceRow:
    value = parse_json(path, line, text)
    if text.count("{") + text.count("[") > MAX_NESTING and too_deep(value):
        raise row_error(path, line, _TOO_DEEP)
    return SourceRow(line, value if type(value) is dict else _as_row(path, line, value))


def _as_row(path: Path, line: int, value: Any) -> dict[str, Any]:
    """A pair is a text with its gold or, as spaCy writes it, with its annotations."""
    match value:
        case dict():
            return value
        case [str(text), dict(notes)] if notes.keys() & {"entities", "cats"}:
            return {"text": text, **notes}
        case [str(text), gold]:
            return {"text": text, "answer": gold}
        case [{"role": str()}, *_]:
            return {"messages": value}
    shown = msgspec.json.encode(value).decode()[:40]
    raise row_error(path, line, f"a row must be a JSON object, or a pair of a text and its gold, not {shown}.")


def parse_json(path: Path, line: int, text: str, decode: Callable[[str], Any] = _decode) -> Any:
    """The value of a text that starts on `line`."""
    try:
        return decode(text)
    except RecursionError:
        raise row_error(path, line, _TOO_DEEP) from None
    except msgspec.DecodeError as error:
        cause, _, where = str(error).partition(" (byte ")
        data = text.rstrip().encode()
        position = int(where[:-1]) if where[:-1].isdigit() else len(data)
        near = data[max(0, position - 20) : position + 20].decode(errors="ignore")
        hint = "" if "json" in format_of(path) else " A table needs a suffix such as .csv."
        raise row_error(path, line + data.count(b"\n", 0, position), f"{cause}, near {near!r}.{hint}") from None


def too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        parts = (part.values() if isinstance(part, dict) else part for part in level)
        level = [inner for inner in chain.from_iterable(parts) if isinstance(inner, dict | list)]
        if not level:
            return False
    return True


def _read_yaml(path: Path, reading: Reading) -> Iterator[SourceRow]:
    """Every scalar stays text, so that the label `no` is not read as false."""
    import yaml

    text, depth = "".join(text_lines(path, reading.encoding)), 0
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING or isinstance(event, yaml.AliasEvent):
                cause = f"data cannot use an alias, or be nested more than {MAX_NESTING} levels deep."
                raise row_error(path, event.start_mark.line + 1 if event.start_mark else 1, cause)
        document = yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if isinstance(document, dict):
        return iter([SourceRow(1, document)])
    return inner_rows(path, SourceRow(1, {}), document if isinstance(document, list) else [])


# Tables

NO_HEADER_HINT = "If the table has no header, name its columns with `slmgate data add --header A,B,C`."
# A cell that a spreadsheet would run, and one that would look like such a cell with its guard.
FORMULA = re.compile(r"'*+(?:\s*[=+\-@＝＋－＠]|[\t\r])")

_TOP_ROWS = 50
_USUAL_NAMES = frozenset({"id", "input", "expected"})
_TABLE_COMMENT = re.compile(r"#+ .*|#.*:.*")
_OFFSETS = re.compile(r'\[ ?\d+, ?\d+, ?"|"(?:start\w*|begin)": ?\d')


def _rows_under_header(path: Path, lines: Iterable[Line], reading: Reading) -> Iterator[SourceRow]:
    """Finds the header, and rejects rows that do not fit it."""
    tidied = ((number, _tidied(cells, reading.verbatim)) for number, cells in lines)
    filled = (line for line in tidied if any(line[1]))
    top = list(islice(filled, _TOP_ROWS))
    if not top:
        return
    if reading.columns:
        top.insert(0, (0, list(reading.columns)))
    start = 0 if reading.columns else _header_index(top)
    names = _names(path, *top[start])
    is_padded = reading.verbatim and any(cell != cell.strip() for cell in top[start][1])
    for number, cells in chain(top[start + 1 :], filled):
        _check_fit(path, number, cells, names)
        cells = _tidied(cells, verbatim=False) if is_padded else cells
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if any(column_name(cell) != name for name, cell in values.items()):  # joined files repeat their header
            yield SourceRow(number, values, typed=False)


def _tidied(cells: list[str], verbatim: bool) -> list[str]:
    """Spaces around a single line are padding. Around several lines, they may be code indentation."""
    if verbatim:
        cells = ["" if cell.isspace() else unguarded(cell) for cell in cells]
    else:
        cells = [cell if "\n" in cell and not cell.isspace() else cell.strip() for cell in cells]
    composed = [unicodedata.normalize("NFC", cell) for cell in cells]
    # Offsets count in the text as it was saved.
    return cells if composed != cells and any(map(_OFFSETS.search, cells)) else composed


def unguarded(cell: str) -> str:
    """A CSV cell's text without the apostrophe that keeps it from being run as a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _header_index(top: list[Line]) -> int:
    """The first row that has a known column name or as many cells as most rows. An unnamed first column is an index."""
    fullness = [0 if _TABLE_COMMENT.fullmatch(cells[0]) else 1 + sum(map(bool, cells[1:])) for _, cells in top]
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


# CSV and TSV

_TITLE_LINES = 12
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 20_000
_PLAIN_HEADER = re.compile(r'[\w ".-]++([,;\t|])(?! )[\w ".-]++(?:\1[\w ".-]*+)*+')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)


def _read_delimited(path: Path, reading: Reading) -> Iterator[SourceRow]:
    return _rows_under_header(path, read_cells(path, reading), reading)


def read_cells(path: Path, reading: Reading) -> Iterator[Line]:
    """Each record is checked, because a quote that is never closed would swallow the rows after it."""
    lines = text_lines(path, reading.encoding, reading.bounded)
    top = list(islice(lines, _SAMPLE_LINES))
    if hint := _EXCEL_HINT.fullmatch("".join(top[:1])):
        top[0] = "\n"
    separator = reading.separator or (hint[1] if hint else _separator(path, "".join(top)[:_SAMPLE_CHARACTERS]))
    if len(separator) != 1 or separator in '"\r\n':
        raise UsageError(f"{separator!r} cannot be a separator. Give one character, such as ';'.")
    is_padded = separator != " " and (not reading.verbatim or any(f"{separator} " in line for line in top[:1]))
    mark, before, after = re.escape(separator), " *+" if is_padded else "", " *+" if separator != " " else ""
    quoted = rf'{before}"(?:[^"]++|"")*+"'
    cell = rf'(?:{quoted}{after}|(?!{before}")[^{mark}\n]*+)'
    spaced = re.compile(rf"((?:^|{mark}){quoted}){after}")
    well_quoted = re.compile(rf"{cell}(?:{mark}{cell})*+\n?")
    parsed, written = tee(chain(top, lines))
    csv.field_size_limit(MAX_LINE_BYTES)
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=is_padded)
    start = 1
    try:
        for cells in reader:
            record = "".join(islice(written, reader.line_num + 1 - start))
            if '"' in record and not well_quoted.fullmatch(record):
                raise csv.Error("a quote is never closed, or text follows it")
            if after and '" ' in record:  # Spaces after a closing quote are no part of the cell.
                [cells] = csv.reader([spaced.sub(r"\1", record)], delimiter=separator, skipinitialspace=is_padded)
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


# Workbooks

_EXCEL_DIGITS = 15
_MOST_CELLS = 50_000_000
_CORNER = re.compile(rb'<dimension ref="\w+:(([A-Z]{1,3})(\d{1,7}))"')
_ERROR_CELL = re.compile(rb'<c r="(\w+)"[^<>]* t="e"')


def _read_workbook(path: Path, reading: Reading) -> Iterator[SourceRow]:
    return _rows_under_header(path, _sheet_lines(path, _choose_sheet(path, read_sheets(path), reading.sheet)), reading)


def read_sheets(path: Path) -> dict[str, list[list[Any]]]:
    """The cells of each visible sheet, from A1."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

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


def _choose_sheet(path: Path, sheets: dict[str, list[list[Any]]], asked: str | None) -> list[list[Any]]:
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


def _sheet_lines(path: Path, rows: list[list[Any]]) -> Iterator[Line]:
    margin = min((next(i for i, cell in enumerate([*row, 0]) if cell != "") for row in rows), default=0)
    for number, row in enumerate(rows, 1):
        for cell in row:
            if isinstance(cell, int | float) and abs(cell) >= 10**_EXCEL_DIGITS:
                cause = f"{cell:.0f} is stored as a number, and Excel keeps only {_EXCEL_DIGITS} digits."
                raise row_error(path, number, f"{cause} Format the column as text and enter it again.")
        yield number, [_cell_text(cell) for cell in row[margin:]]


def _cell_text(cell: Any) -> str:
    """As the cell would be typed: 12 and not 12.0, 0.3 and not 0.30000000000000004."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return f"{cell:.{_EXCEL_DIGITS}g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n").replace("\r", "\n")


# Parquet and Arrow

_ARROW_MAGIC = b"ARROW1"
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**21


def pyarrow_module(needed_for: str = "Parquet") -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError.naming(needed_for, "parquet") from None
    return pyarrow


def _read_parquet(path: Path, reading: Reading) -> Iterator[SourceRow]:
    pyarrow = pyarrow_module()
    try:
        with path.open("rb") as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)
            size = _rows_at_once(file.metadata.num_rows, path.stat().st_size)
            yield from _batch_rows(path, file.iter_batches(size, use_threads=False), reading)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is not a Parquet file that can be read: {error}") from None


def _batch_rows(path: Path, batches: Iterable[Any], reading: Reading) -> Iterator[SourceRow]:
    """The rows of Arrow record batches, numbered from 1."""
    number = unpacked = 0
    for batch in batches:
        batch.validate(full=True)  # A damaged offset would crash the process.
        unpacked += batch.nbytes
        if reading.bounded and unpacked > MAX_UNPACKED_BYTES:
            raise too_large(path)
        for start in range(0, len(batch), size := _rows_at_once(len(batch), batch.nbytes)):
            # Through JSON, so that dates, decimals and NaN become what a JSON Lines export would hold.
            for values in msgspec.json.decode(msgspec.json.encode(batch.slice(start, size).to_pylist(), enc_hook=str)):
                number += 1
                yield SourceRow(number, values)


def _rows_at_once(rows: int, size: int) -> int:
    """Fewer where rows are large, as those with images are."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))


def _read_arrow(path: Path, reading: Reading) -> Iterator[SourceRow]:
    """A column of class numbers gives the names of its classes, where the file lists them."""
    pyarrow = pyarrow_module("Arrow")
    classes: dict[str, list[str]] = {}

    def batches() -> Iterator[Any]:
        for file in _shards(path) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                if stream.peek(len(_ARROW_MAGIC)).startswith(_ARROW_MAGIC):
                    reader = pyarrow.ipc.open_file(stream)
                    found = map(reader.get_batch, range(reader.num_record_batches))
                else:
                    found = reader = pyarrow.ipc.open_stream(stream)
                classes.update(_class_names(reader.schema.metadata or {}))
                yield from found

    try:
        for row in _batch_rows(path, batches(), reading):
            named = {key: class_name(row.values[key], names) for key, names in classes.items() if key in row.values}
            yield SourceRow(row.line, row.values | named)
    except MemoryError:
        raise DataError(f"{path} is damaged, or it has a batch of rows that does not fit in memory.") from None
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not Arrow data that can be read: {error}") from None


def _shards(folder: Path) -> list[Path]:
    """Other Arrow files in the folder are caches."""
    if not (folder / "state.json").exists():
        splits = sorted(state.parent for state in folder.glob("*/state.json"))
        if len(splits) != 1:
            raise DataError(f"{folder} holds {len(splits)} splits. Name one: {', '.join(map(str, splits))}.")
        [folder] = splits
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / Path(shard["filename"]).name for shard in state["_data_files"]]


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    kinds = {key: feature.get("feature", feature) for key, feature in features.items() if isinstance(feature, dict)}
    return {key: kind["names"] for key, kind in kinds.items() if kind.get("_type") == "ClassLabel"}


def class_name(number: Any, names: list[str]) -> Any:
    """The number -1 marks a label that was withheld."""
    if isinstance(number, list):
        return [class_name(item, names) for item in number]
    return None if number is None or number < 0 else names[number]


# CoNLL: a token and its tag on each line, and a blank line after each sentence

_TYPED_TAG = re.compile(r"O|[BIESLU]-\S+")
_UNTYPED_TAG = re.compile(r"[OBI]")
_CONLL_COMMENT = re.compile(r"-DOCSTART-|# ?[\w.]+ ?[=:] |# id ")
_CONLL_SUFFIXES = (".txt", ".tsv", ".train", ".dev", ".test", ".testa", ".testb", "")


def _is_conll(path: Path, reading: Reading) -> bool:
    """Whether a text file starts as CoNLL does. These files seldom have a suffix of their own."""
    if format_of(path) not in _CONLL_SUFFIXES or not path.is_file() or reading.columns:
        return False
    fields = [line for _, line in islice(_conll_lines(path, reading), _SAMPLE_LINES) if line]
    column = _tag_column(fields)
    tags = set() if column is None else {line[column] for line in fields}
    return any("-" in tag for tag in tags) or {"O", "B"} <= tags


def _conll_lines(path: Path, reading: Reading) -> Iterator[Line]:
    """The fields of each line that is no comment. A hashtag is a token, since it has a tag."""
    for number, line in enumerate(text_lines(path, reading.encoding, reading.bounded), 1):
        fields = line.split()
        if not _CONLL_COMMENT.match(line) and not (line.startswith("#") and _tag_column([fields]) is None):
            yield number, fields


def _read_conll(path: Path, reading: Reading) -> Iterator[SourceRow]:
    """A row of `tokens` and `ner_tags` for each sentence."""
    for filled, group in groupby(_conll_lines(path, reading), key=lambda line: bool(line[1])):
        if not filled:
            continue
        numbers, fields = zip(*group, strict=True)
        column = _tag_column(list(fields))
        if column is None:
            raise row_error(path, numbers[0], "each line of this sentence needs a token, and a tag such as O or B-LOC.")
        counted = all(len(line) > 2 and line[0] == str(place) for place, line in enumerate(fields, 1))
        tokens = [line[1 if counted or column == 0 else 0] for line in fields]
        yield SourceRow(numbers[0], {"tokens": tokens, "ner_tags": [line[column] for line in fields]})


def _tag_column(fields: list[list[str]]) -> int | None:
    """The last column that holds only tags."""
    width = min(map(len, fields), default=0)
    columns = range(-1, -width, -1) if width > 2 else (-1, 0) if width == 2 else ()
    for tag in (_TYPED_TAG, _UNTYPED_TAG):
        for column in columns:
            if all(tag.fullmatch(line[column]) for line in fields):
                return column
    return None


_READERS: dict[Format, Callable[[Path, Reading], Iterator[SourceRow]]] = {
    "json": _read_json,
    "yaml": _read_yaml,
    "delimited": _read_delimited,
    "workbook": _read_workbook,
    "parquet": _read_parquet,
    "arrow": _read_arrow,
    "conll": _read_conll,
}
