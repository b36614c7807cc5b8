"""Labels a sheet from `judge sheet` or `data sample`. Each label is kept first, and then shown in the sheet."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from slmgate.config.loading import load_config
from slmgate.data.chat import is_turns
from slmgate.data.examples import SHOWN_ENTRY, spelled
from slmgate.data.images import IMAGE_KEYS, listed_images, with_image_parts
from slmgate.data.labels import Label
from slmgate.data.sheets import Cells, ColumnSheet, Sheet, filled, labels_of
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import column_name, from_json, row_error
from slmgate.progress import log
from slmgate.records import as_text
from slmgate.report.html import page_values
from slmgate.viewer.queues import SKIP, Button, QueueItem, QueueProgress
from slmgate.viewer.visit import Page

# Labelling is blind, so columns that tell of a model or its score are not shown either.
_NOT_GIVEN = re.compile(
    rf"id|slices|source|human|judge(_swapped)?|(logged_)?output(_.)?|.*(model|score).*|{SHOWN_ENTRY}"
)


class SheetQueue(ABC):
    """The file is read again for each step, so two tabs or an editor beside them see each other's labels."""

    column: str

    def __init__(self, path: Path, config: Path | None, by: str) -> None:
        self.path, self.config, self.title, self._by = path, config, path.name, by
        self._labels = labels_of(path, load_config(config).root)

    def state(self, item: str = "") -> tuple[QueueItem | None, QueueProgress]:
        sheet = self._sheet()
        view, kept = sheet.view(), self._labels.read()
        # What was skipped comes round again at the end.
        skips = {key: labels[-1].time for key, labels in kept.items() if labels}
        waiting = sorted((key for key in sheet.places if key not in view), key=lambda key: skips.get(key, ""))
        progress = self._progress(len(view), len(waiting))
        if not (item or waiting):
            return None, progress
        key, cells = self._find(sheet, item) if item else (waiting[0], filled(sheet.rows[sheet.places[waiting[0]]]))
        label = view.get(key)
        return self._item(cells)._replace(
            seal=key, label=label, said=as_text(label.expected) if label else ""
        ), progress

    def give(self, item: str, seal: str, pressed: str, typed: str, seen: str) -> Label:
        with self.changing() as sheet:
            key, cells = self._find(sheet, item)
            if seal not in ("", key):
                raise UsageError(f"This row of {self.path.name} has changed since this page showed it. Reload it.")
            shown = self._item(cells)
            if pressed not in (SKIP, *(button.value for button in shown.buttons)) and (pressed or not shown.typed):
                raise UsageError(f"{pressed!r} is not a valid label for this sheet.")
            expected = {SKIP: None, "logged": cells.get("logged_output"), "": typed}.get(pressed, pressed)
            return self._labels.give(Label(id=item, key=key, expected=expected, by=self._by), seen)

    def undo(self, entry: str) -> None:
        with self.changing():
            self._labels.undo(entry, self._by)

    def proceed(self, action: str, value: str) -> Page | None:
        return None

    def close(self) -> None:  # noqa: B027 (a sheet holds nothing open)
        pass

    @contextmanager
    def changing(self) -> Iterator[ColumnSheet]:
        """Keeps what was typed in the file before a change, and shows all labels in it afterwards."""
        with self._labels.locked():
            (sheet := self._sheet()).keep(self._by)
            yield sheet
            try:
                sheet.refresh()
            except (DataError, OSError) as error:
                log.warning(
                    "The labels are kept in %s, and the sheet does not show them yet: %s", self._labels.path, error
                )

    def _sheet(self) -> ColumnSheet:
        return ColumnSheet(self.path, self._labels, self.column)

    def _find(self, sheet: ColumnSheet, item: str) -> tuple[str, Cells]:
        for key, place in sheet.places.items():
            if _id(cells := filled(sheet.rows[place])) == item:
                return key, cells
        raise DataError(f"{self.path} no longer has the row {item!r}.")

    def _given(self, cells: Cells) -> dict[str, Any]:
        images = {key: found for key in IMAGE_KEYS if (found := listed_images(cells.get(key)))}
        given = {name: cell for name, cell in cells.items() if name not in (self.column, *images)}
        asked = from_json(cells.get("input", ""))
        if images or is_turns(asked):
            try:
                written = asked if is_turns(asked) else as_text(cells.get("input", ""))
                asked = with_image_parts(written, [*chain(*images.values())], self.path.parent)
            except ValueError as error:
                raise DataError(f"{self.path}, row {_id(cells)!r}: {error}") from None
        given["input"] = asked
        names = sorted(given, key=lambda name: (name == "expected", name == "input", name))
        return {name.replace("_", " ").capitalize(): given[name] for name in names if not _NOT_GIVEN.fullmatch(name)}

    @abstractmethod
    def _item(self, cells: Cells) -> QueueItem: ...

    @abstractmethod
    def _progress(self, labelled: int, left: int) -> QueueProgress: ...


class VerdictQueue(SheetQueue):
    """People's verdicts on answers, against which a judge is calibrated."""

    column = "human"

    def proceed(self, action: str, value: str) -> Page:
        from slmgate.api.judges import judge_calibrate

        calibration = judge_calibrate(self.path, value.strip(), config=self.config)
        return Page("report.html", page_values(calibration) | {"place": "queues"})

    def _item(self, cells: Cells) -> QueueItem:
        if cells.keys() & {"output_a", "output_b"}:
            question, columns = "Which answer is better?", {"A": "output_a", "B": "output_b"}
            buttons = [Button("a", "A", "A is better"), Button("b", "B", "B is better"), Button("t", "tie", "Tie")]
        else:
            question, columns = "Is this answer good enough?", {"Answer": "output"}
            buttons = [Button("p", "pass", "Pass"), Button("f", "fail", "Fail")]
        answers = {title: as_text(cells.get(column, "")) for title, column in columns.items()}
        return QueueItem(_id(cells), question, self._given(cells), answers, buttons)

    def _progress(self, labelled: int, left: int) -> QueueProgress:
        message = "Label every row, then calibrate the judge." if left else "Every row has a label."
        action, tone = "Calibrate the judge" if labelled else "", "note" if left else "pass"
        return QueueProgress(labelled, left, message, tone, action=action, asks="The judge's name, task or model")


class SampleQueue(SheetQueue):
    """The right answers to a sample of traffic, which become a dataset."""

    column = "expected"

    def _item(self, cells: Cells) -> QueueItem:
        answers = {"What production answered": as_text(cells["logged_output"])} if "logged_output" in cells else {}
        buttons = [Button("a", "logged", "That answer is right")] if answers else []
        return QueueItem(_id(cells), "What is the right answer?", self._given(cells), answers, buttons, typed=True)

    def _progress(self, labelled: int, left: int) -> QueueProgress:
        command = f"`slmgate data add {shlex.quote(str(self.path))} --name NAME`"
        start = "Label every row, then publish" if left else "Every row has a label. Publish"
        return QueueProgress(labelled, left, f"{start} the sheet with {command}.", "note" if left else "pass")


def open_sheet(path: Path, config: Path | None, by: str = "") -> SheetQueue:
    """The queue of the sheet at `path`, whose columns show its kind, for the person `by` and this `config`."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{path}: the viewer writes labels into .csv and .jsonl files only.")
    if not (rows := Sheet(path).rows):
        raise DataError(f"{path} has no rows to label.")
    for row in rows:
        if "id" not in filled(row) or "input" not in map(column_name, row.values):
            makers = "`slmgate judge sheet` and `slmgate data sample` write such sheets"
            raise row_error(path, row.line, f"a row to label needs an `id` and an `input`. {makers}.")
    columns = {column_name(column) for row in rows for column in row.values}
    if "pair" in columns and "right" in columns:
        raise UsageError(f"{path} is a shadow's sheet. `slmgate view` offers that shadow without --label.")
    if "human" in columns and not ("output" in columns or {"output_a", "output_b"} <= columns):
        raise DataError(f"{path}: a judge's sheet needs the column `output`, or `output_a` and `output_b`.")
    queue = VerdictQueue(path, config, by) if "human" in columns else SampleQueue(path, config, by)
    queue.state()
    return queue


def _id(cells: Cells) -> str:
    return spelled(cells["id"]).strip()
