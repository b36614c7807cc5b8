"""A shadow's sheet: the next disagreements go out in it, and their labels come back."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from slmgate.checks.shadow.disagreement import MARKS, NO_ANSWER, Disagreement
from slmgate.checks.shadow.session import Session
from slmgate.checks.shadow.tally import BATCH
from slmgate.data.columns import EXPECTED_KEYS
from slmgate.data.examples import spelled
from slmgate.data.labels import Label
from slmgate.data.options import options_of
from slmgate.data.sheets import Cells, SavedMeanwhileError, Sheet, filled
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import column_name, read_rows, row_error
from slmgate.files.tables import write_table
from slmgate.files.writing import replacing
from slmgate.records import Answer, digest

_PAIR = "pair"
_TYPED = {"right", "expected"}
_COLUMNS = {"id", "input", "context", "a", "b", *_TYPED, "by", "repeats", _PAIR}
_SUFFIXES = (".csv", ".jsonl", ".parquet")


def check_sheet(path: Path) -> None:
    """Refuses a `path` to which no sheet may be written."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--sheet: the name {path} must end in {', '.join(_SUFFIXES)}.")
    if _has_content(path) and any(_PAIR not in map(column_name, row.values) for row in read_rows(path)):
        raise UsageError(f"{path} exists and is not a shadow's sheet. Name another file for --sheet.")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


class Exchange:
    """Moves labels from files into a `session`, and its disagreements into a sheet. `by` names a label's author."""

    def __init__(self, session: Session, by: str = "") -> None:
        self._session, self._work, self._by = session, session.work, by
        self._task = digest(self._work.task.name)[:4]
        # What went out is remembered, since a server may word its answers differently when it is asked again.
        self._asked = session.project.store.folder / "shadows" / "asked"
        self._read: dict[Path, Sheet] = {}

    def keep(self, path: Path) -> bool:
        """Keeps the labels of a sheet or of `{id, expected}` rows at `path`, and says whether any was new.

        One bad row refuses the whole file.
        """
        sheet = self._read[path] = Sheet(path)
        columns = {column_name(name) for row in sheet.rows for name in row.values}
        is_sheet = _PAIR in columns
        has_others = any(filled(row).keys() - _COLUMNS for row in sheet.rows)
        if columns and (
            columns.isdisjoint([*EXPECTED_KEYS, "right"]) or (is_sheet and has_others and _TYPED - columns)
        ):
            lacking = "` or `".join(sorted(_TYPED - columns))
            raise DataError(f"{path} has no column `{lacking}`. Its columns are: {', '.join(sorted(columns))}.")
        labels: dict[str, tuple[int, Label]] = {}
        for row in sheet.rows:
            try:
                label = self._label(filled(row))
            except (ValueError, DataError) as error:
                raise row_error(path, row.line, f"{str(error).rstrip('.')}.") from None
            if label:
                line, first = labels.setdefault(label.key, (row.line, label))
                # A sheet may hold one input twice, with other answers, if a row with a note has stayed in it.
                if first.contradicts(label):
                    raise row_error(
                        path, row.line, f"the input {first.id!r} has another label on line {line}. Keep one."
                    )
                if first.content != label.content:
                    labels[label.key + label.content] = row.line, label
        return bool(self._session.labels.keep([label for _, label in labels.values()], path, is_sheet=is_sheet))

    def keep_sheet(self, path: Path) -> bool:
        """As `keep`, for a sheet at `path` that need not exist yet, or may not have changed."""
        if path in self._read and not self._read[path].has_changed():
            return False
        self._read.pop(path, None)
        check_sheet(path)
        return _has_content(path) and self.keep(path)

    def refill(self, path: Path, ask: int | None = None) -> bool:
        """Writes the next `ask` disagreements to the sheet at `path`, and says whether there are any.

        Labels that were saved in it while the models ran are kept first.
        """
        session = self._session
        while True:
            if self.keep_sheet(path):
                session.advance(ask or BATCH)
            elif not (waiting := session.tally.waiting[:ask] if ask else session.tally.next):
                return False
            else:
                with suppress(SavedMeanwhileError):
                    self._write(path, waiting)
                    return True

    def _write(self, path: Path, numbers: Sequence[int]) -> None:
        """A row stays if it has a cell that was not kept, such as a note."""
        rows = [self._row(number) for number in numbers]
        if (sheet := self._read.get(path)) is None:
            write_table(path, rows)
            return
        cells = list(map(filled, sheet.rows))
        staying = {place: one.get(_PAIR) for place, one in enumerate(cells) if one.keys() - _COLUMNS}
        added = [row for row in rows if row[_PAIR] not in staying.values()]
        sheet.rewrite({place: None for place in range(len(cells)) if place not in staying}, added)

    def _row(self, number: int) -> Cells:
        one = Disagreement.at(self._session.visit, number)
        asked, context = one.shown(self._work)
        pair = one.seal + self._task
        with replacing(self._asked / f"{digest(pair)[:16]}.json") as draft:
            draft.write_bytes(msgspec.json.encode(one))
        shown: Cells = {"id": one.id, "input": asked}
        if context:
            shown["context"] = "\n\n".join(f"{title}:\n{spelled(value)}" for title, value in context.items())
        blanks = dict.fromkeys(["right", "expected", "by"])
        return shown | one.texts | blanks | {"repeats": int(self._work.traffic.repeats[number]), _PAIR: pair}

    def _label(self, cells: Cells) -> Label | None:
        gold = next((cells[key] for key in EXPECTED_KEYS if key in cells), None)
        right = str(cells["right"]) if "right" in cells else None
        if gold is None and right is None:
            return None
        if cells.get("model") and _PAIR not in cells:
            raise ValueError("this label is a model's. Only a calibrated judge may label, with --judge")
        if _PAIR in cells:
            one = self._sealed(cells)
            if right is None and _is_misplaced_mark(gold, one):
                fix = "Move it there or, if it is the gold, fill in `right` as well"
                raise ValueError(f"`expected` is {gold!r}, which looks like a mark for the column `right`. {fix}")
        elif right is None:
            one = Disagreement.between(self._work, self._number(cells), ())
        elif right.strip().lower() == "skip":
            one = self._as_answered_now(self._number(cells))
        else:
            raise ValueError(f"`right` needs the sheet's column `{_PAIR}`, which says what A and B were")
        return one.label(self._work.grader, right, gold, str(cells.get("by", self._by)).strip())

    def _sealed(self, cells: Cells) -> Disagreement:
        """The input and the answers that the person saw in this row."""
        pair = str(cells[_PAIR]).strip()
        for one in self._possible(pair, cells):
            if pair in (one.seal + self._task, one.seal):  # An earlier release's sheet does not name its task.
                return one
        raise ValueError(
            "this sheet was made for another task, or for other answers than these two models gave. Name the task and "
            "the models that it was made for (a server that is not verified needs --resume)"
        )

    def _possible(self, pair: str, cells: Cells) -> Iterator[Disagreement]:
        with suppress(OSError, msgspec.DecodeError):
            yield msgspec.json.decode((self._asked / f"{digest(pair)[:16]}.json").read_bytes(), type=Disagreement)
        number, texts = self._number(cells), [str(cells.get(name, "")) for name in "ab"]
        yield Disagreement.between(self._work, number, [None if one == NO_ANSWER else Answer(one) for one in texts])
        yield self._as_answered_now(number)

    def _as_answered_now(self, number: int) -> Disagreement:
        self._session.visit.ask([number])
        return Disagreement.at(self._session.visit, number)

    def _number(self, cells: Cells) -> int:
        """A spreadsheet rounds a long id, so a sheet's row is also found by its input."""
        name = spelled(cells.get("id", "")).strip()
        number = self._work.traffic.by_id.get(name)
        if number is None and _PAIR in cells:
            number = self._by_input.get(spelled(cells.get("input", "")))
        if number is None:
            raise ValueError(f"the traffic has no id {name!r}" if name else "the row has a label, but no `id`")
        return number

    @cached_property
    def _by_input(self) -> dict[str, int]:
        return {spelled(example.input): number for number, example in enumerate(self._work.task.examples)}


def _is_misplaced_mark(gold: object, one: Disagreement) -> bool:
    """A letter is a gold where the input has options, or a model has answered with such a letter or word."""
    answers = (text.strip(" .()\n").lower() for text in one.texts.values())
    could_be_gold = options_of(one.example) or any(text in MARKS or text in set("cde") for text in answers)
    return str(gold).strip().lower() in MARKS and not could_be_gold
