"""Labels a sheet from `judge sheet` or `data sample`. Each label is written into the sheet itself."""

import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from filelock import FileLock

from slmgate.errors import DataError, UsageError
from slmgate.files.cache import cache_folder
from slmgate.files.rows import read_rows
from slmgate.files.tables import unguarded, write_table
from slmgate.records import as_text, digest
from slmgate.viewer.queues import Choice, Item, Status
from slmgate.viewer.visit import Page

Values = dict[str, Any]


class Sheet(ABC):
    """The file is read again for each step, so two tabs or an editor beside them see each other's labels."""

    column: str

    def __init__(self, path: Path, config: Path | None) -> None:
        self.path, self.config, self.title = path, config, path.name
        self._skipped: dict[str, None] = {}

    def state(self) -> tuple[Item | None, Status]:
        rows = _rows(self.path)
        unlabelled = {name: row for name, row in rows.items() if not self._label_in(row)}
        # What was skipped comes round again at the end.
        order = [*(n for n in unlabelled if n not in self._skipped), *(n for n in self._skipped if n in unlabelled)]
        item = self._item(order[0], rows[order[0]]) if order else None
        return item, self._status(len(rows) - len(order), len(order))

    def label(self, item: str, choice: str, typed: str) -> None:
        if choice == "skip":
            self._skipped.pop(item, None)
            self._skipped[item] = None
        else:
            self._write(item, choice, typed)

    def undo(self, item: str) -> None:
        if item in self._skipped and not self._label_in(_rows(self.path).get(item, {})):
            del self._skipped[item]
        else:
            self._skipped.pop(item, None)
            self._write(item, None, "")

    def proceed(self, value: str) -> Page | None:
        return None

    def close(self) -> None:
        self._skipped.clear()

    def _write(self, item: str, choice: str | None, typed: str) -> None:
        with FileLock(cache_folder() / f"sheet-{digest(str(self.path.resolve()))[:16]}.lock"):
            rows = _rows(self.path)
            if item not in rows:
                raise DataError(f"{self.path} no longer has the row {item!r}.")
            label = None if choice is None else self._label(rows[item], choice, typed)
            if label is not None and self._label_in(rows[item]) not in ("", as_text(label)):
                raise UsageError("This item was labelled differently in another tab. That label is kept.")
            rows[item][self.column] = label
            write_table(self.path.resolve(), rows.values())

    def _label_in(self, row: Values) -> str:
        return "" if row.get(self.column) is None else as_text(row[self.column]).strip()

    @abstractmethod
    def _item(self, name: str, row: Values) -> Item: ...

    @abstractmethod
    def _label(self, row: Values, choice: str, typed: str) -> Any: ...

    @abstractmethod
    def _status(self, labelled: int, left: int) -> Status: ...


class JudgeSheet(Sheet):
    """People's verdicts on answers, against which a judge is calibrated."""

    column = "human"

    def proceed(self, value: str) -> Page:
        from slmgate.judges.calibrate import judge_calibrate

        calibration = judge_calibrate(self.path, value.strip(), config=self.config)
        return Page("calibration.html", {"decision": {"calibrations": [calibration]}})

    def _item(self, name: str, row: Values) -> Item:
        if "output" in row:
            question, answers = "Is this answer good enough?", {"Answer": row["output"]}
            choices = [Choice("p", "pass", "Pass"), Choice("f", "fail", "Fail")]
        else:
            question, answers = "Which answer is better?", {"A": row.get("output_a"), "B": row.get("output_b")}
            choices = [Choice("a", "A", "A is better"), Choice("b", "B", "B is better"), Choice("t", "tie", "Tie")]
        texts = {title: as_text(answer) for title, answer in answers.items()}
        return Item(name, question, row["input"], texts, choices, as_text(row.get("expected") or ""))

    def _label(self, row: Values, choice: str, typed: str) -> str:
        if choice not in [one.value for one in self._item("", row).choices]:
            raise UsageError(f"{choice!r} is not a valid label for this sheet.")
        return choice

    def _status(self, labelled: int, left: int) -> Status:
        message = "Label every row, then calibrate the judge." if left else "Every row has a label."
        action = "Calibrate the judge" * bool(labelled)
        return Status(labelled, left, message, not left, action=action, asks="The judge's name, task or model")


class TrafficSheet(Sheet):
    """The right answers to a sample of traffic, which become a dataset."""

    column = "expected"

    def _item(self, name: str, row: Values) -> Item:
        logged = row.get("logged_output") not in (None, "")
        answers = {"What production answered": as_text(row["logged_output"])} if logged else {}
        choices = [Choice("a", "logged", "That answer is right")] * logged
        return Item(name, "What is the right answer?", row["input"], answers, choices, typed=True)

    def _label(self, row: Values, choice: str, typed: str) -> Any:
        label = row.get("logged_output") if choice == "logged" else typed.strip()
        if label in (None, ""):
            raise UsageError("Type the right answer, or skip this item.")
        return label

    def _status(self, labelled: int, left: int) -> Status:
        command = f"`slmgate data add {shlex.quote(str(self.path))} --name NAME`"
        start = "Label every row, then publish" if left else "Every row has a label. Publish"
        return Status(labelled, left, f"{start} the sheet with {command}.", not left)


def open_sheet(path: Path, config: Path | None) -> Sheet:
    """The columns show which kind of sheet it is."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{path}: the viewer writes labels into .csv and .jsonl files only.")
    columns = {column for row in _rows(path).values() for column in row}
    if "human" not in columns:
        return TrafficSheet(path, config)
    if not ("output" in columns or {"output_a", "output_b"} <= columns):
        raise DataError(f"{path}: a judge's sheet needs the column `output`, or `output_a` and `output_b`.")
    return JudgeSheet(path, config)


def _rows(path: Path) -> dict[str, Values]:
    rows: dict[str, Values] = {}
    for row in read_rows(path):
        if row.values.get("id") in (None, "") or "input" not in row.values:
            makers = "`slmgate judge sheet` and `slmgate data sample` write such sheets"
            raise DataError(f"{path}, line {row.line}: a row to label needs an `id` and an `input`. {makers}.")
        values = row.values if row.typed else {column: unguarded(cell) for column, cell in row.values.items()}
        if rows.setdefault(str(values["id"]), values) is not values:
            raise DataError(f"{path}, line {row.line}: the id {row.values['id']!r} is on an earlier line too.")
    if not rows:
        raise DataError(f"{path} has no rows to label.")
    return rows
