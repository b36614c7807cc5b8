"""Sheets: the files in which people type labels. A sheet is a view of the labels that are kept."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.data.examples import SAMPLE_ID, SHOWN_ENTRY, spelled
from slmgate.data.labels import SHEETS, Label, LabelFile
from slmgate.errors import DataError
from slmgate.files.rows import (
    AS_FOUND,
    Reading,
    SourceRow,
    check_file,
    column_name,
    read_cells,
    read_rows,
    row_error,
    unguarded,
)
from slmgate.files.tables import write_cells, write_table
from slmgate.files.writing import replacing
from slmgate.progress import log
from slmgate.records import as_text, digest

Cells = dict[str, Any]
ANSWER_COLUMNS = (("output_a", "output_b"), ("output_1", "output_2"), ("output",))
_OWN_ID = re.compile(rf"{SAMPLE_ID.pattern}|row-[0-9a-f]{{12}}")


class SavedMeanwhileError(DataError):
    """Someone saved a sheet after it was read, so it may hold labels that are not kept."""


def filled(row: SourceRow) -> Cells:
    """The cells of a `row` that are not blank, each under its `column_name`."""
    return {column_name(name): cell for name, cell in row.values.items() if cell is not None and as_text(cell).strip()}


class Sheet:
    """The file at `path` as it was at one moment, with its `rows` exactly as they were typed."""

    def __init__(self, path: Path, reading: Reading = AS_FOUND) -> None:
        check_file(path)
        self.path, self._reading, self._saved = path, replace(reading, verbatim=True), path.read_bytes()
        self.rows = list(read_rows(path, self._reading))

    def has_changed(self) -> bool:
        return not self.path.exists() or self.path.read_bytes() != self._saved

    def rewrite(self, edits: Mapping[int, Cells | None], added: Sequence[Cells] = ()) -> None:
        """Changes some cells, and leaves all others as they are. It refuses if the file was saved since it was read.

        Args:
            edits: For a place in `rows`, its new cells, or None to remove that row.
            added: Rows to put before the others.
        """
        with replacing(self.path) as draft:
            if self.rows and not self.rows[0].typed:
                write_cells(draft, self._edited_lines(edits, added))
            else:
                kept = ((row, edit) for n, row in enumerate(self.rows) if (edit := edits.get(n, {})) is not None)
                write_table(draft, [*added, *(_with_cells(row.values, edit) for row, edit in kept)])
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self.has_changed():
            raise SavedMeanwhileError(f"{self.path} was saved while it was being read, so it is left as it is.")

    def _edited_lines(self, edits: Mapping[int, Cells | None], added: Sequence[Cells]) -> list[list[Any]]:
        """A table is edited cell by cell, so that its titles and the spelling of its columns stay."""
        lines: dict[int, list[Any]] = {n: [*map(unguarded, cells)] for n, cells in read_cells(self.path, self._reading)}
        self._check_unchanged()
        start = min(n for n, cells in lines.items() if {*map(column_name, cells)} >= self.rows[0].values.keys())
        header, edited = lines[start], {self.rows[place].line: edit for place, edit in edits.items()}
        used = {column_name(name): name for cells in (*added, *edits.values()) for name in cells or ()}
        while not header[-1].strip():
            header.pop()
        header += [spelling for name, spelling in used.items() if name not in map(column_name, header)]
        places = {column_name(name): place for place, name in enumerate(header)}

        def line(cells: list[Any], edit: Cells) -> list[Any]:
            changed = {places[column_name(name)]: cell for name, cell in edit.items()}
            return [changed.get(n, cell) for n, cell in enumerate(cells + [""] * (len(header) - len(cells)))]

        kept = ((n, cells, edit) for n, cells in lines.items() if cells and (edit := edited.get(n, {})) is not None)
        below = [line(cells, edit) for n, cells, edit in kept if n > start]
        return [
            *(cells for n, cells in lines.items() if cells and n <= start),
            *(line([], one) for one in added),
            *below,
        ]


def _with_cells(values: Cells, edit: Cells) -> Cells:
    spelling = {column_name(name): name for name in values}
    return values | {spelling.get(name, name): cell for name, cell in edit.items()}


def labels_of(sheet: Path, root: Path) -> LabelFile:
    """Where the project in the folder `root` keeps the labels of a sample's or a judge's `sheet`, in any format."""
    path, root = sheet.absolute().with_suffix(""), root.resolve()
    path = path.parent.resolve() / path.name
    name = str(path.relative_to(root)) if path.is_relative_to(root) else f"{path.name}-{digest(str(path))[:8]}"
    return LabelFile(root / SHEETS, name)


class ColumnSheet(Sheet):
    """A sheet whose rows stay, with their labels in one `column`: a sample of traffic, or answers for a judge.

    Attributes:
        places: For each key, its place in `rows`.
        typed: What the cells say, whether or not it is kept.
    """

    def __init__(self, path: Path, labels: LabelFile, column: str, reading: Reading = AS_FOUND) -> None:
        super().__init__(path, reading)
        self.labels, self.column = labels, column
        self.places: dict[str, int] = {}
        self.typed: dict[str, Label] = {}
        lines: dict[str, int] = {}
        for place, row in enumerate(self.rows):
            cells = filled(row)
            if not (name := spelled(cells.get("id", "")).strip()):
                continue
            if name in lines:
                raise row_error(path, row.line, f"the id {name!r} is on line {lines[name]} too.")
            # Other ids than ours, such as 1, 2 and 3, come again in the next file of this name.
            shown = [cells.get(column) for column in ("input", *(one for some in ANSWER_COLUMNS for one in some))]
            key = name if _OWN_ID.fullmatch(name) else digest([name, *map(as_text, shown)])[:16]
            lines[name], self.places[key] = row.line, place
            if column in cells:
                over = str(cells.get(SHOWN_ENTRY, "")).strip()
                self.typed[key] = Label(id=name, key=key, expected=cells[column], over=over)

    def view(self) -> dict[str, Label]:
        """The label that counts for each row that has one, be it kept or only typed so far."""
        news = {label.key: label for label in self.labels.unread(list(self.typed.values()), self.path)}
        return {key: label for key, label in (self.labels.current() | news).items() if key in self.places}

    def keep(self, by: str = "") -> None:
        """Keeps what was typed, in the name of `by`."""
        self.labels.keep([replace(label, by=by) for label in self.typed.values()], self.path)

    def refresh(self) -> None:
        """Shows the kept labels in the file. A cell that is not kept yet stays as it is."""
        edits: dict[int, Cells | None] = {}
        view = self.view()
        for key, place in self.places.items():
            label, typed = view.get(key), self.typed.get(key)
            if label is None and typed:
                edits[place] = {self.column: None, SHOWN_ENTRY: None}
            elif label and label.entry and not (typed and typed.content == label.content):
                edits[place] = {self.column: label.expected, SHOWN_ENTRY: label.entry}
            elif label and label.entry and typed and typed.over != label.entry:
                edits[place] = {SHOWN_ENTRY: label.entry}
        if edits:
            self.rewrite(edits)


def labelled_rows(path: Path, root: Path, column: str, reading: Reading = AS_FOUND) -> list[SourceRow] | None:
    """Keeps what was typed in a sheet, and gives its rows with the labels that count. None if the file is no sheet.

    Args:
        path: The file, which is not changed.
        root: The project's folder.
        column: The column of the labels.
        reading: How to read a file that does not say it itself.
    """
    if not (path.is_file() and (first := next(read_rows(path, reading), None))):
        return None
    labels = labels_of(path, root)
    if not (labels.path.exists() or _OWN_ID.fullmatch(str(filled(first).get("id")))):
        return None
    sheet = ColumnSheet(path, labels, column, reading)
    sheet.keep()
    labels.warn_of_disputes()
    rows, view = list(sheet.rows), sheet.view()
    if blank := view.keys() - sheet.typed.keys():
        log.warning(
            "%s has the labels of %d blank rows of %s. To leave a row out, delete it.", labels.path, len(blank), path
        )
    for key, place in sheet.places.items():
        if key in view or key in sheet.typed:
            cell = view[key].expected if key in view else ""
            cell = cell if rows[place].typed else as_text(cell)
            rows[place] = replace(rows[place], values=_with_cells(rows[place].values, {column: cell}))
    return rows


def write_sheet(path: Path, rows: Sequence[Cells], root: Path, column: str) -> None:
    """Writes a new sheet of these `rows` to `path`. Its `column` shows the labels that the project at `root` has."""
    labels = labels_of(path, root)
    current = labels.current()
    shown = {one.key: {column: one.expected, SHOWN_ENTRY: one.entry} for one in current.values()}
    write_table(path, [row | shown.get(row["id"], {}) for row in rows])
    if known := sum(row["id"] in shown for row in rows):
        log.warning("%d rows show the labels in %s. For a blank sheet, give it another name.", known, labels.path)
