"""Reads people's verdicts on answers, and any of a judge's that are recorded beside them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from slmgate.data.chat import read_messages
from slmgate.data.examples import spelled
from slmgate.data.sheets import ANSWER_COLUMNS
from slmgate.errors import DataError
from slmgate.files.rows import SourceRow, column_name, row_error
from slmgate.records import Example, as_text
from slmgate.scorers.judge.agreement import UNREADABLE, Judged
from slmgate.scorers.judge.scorer import FAIL, FIRST, PASS, SECOND, TIE, VERDICTS, Mode
from slmgate.scorers.text import normalized, shown

MAX_CATEGORIES = 20

_SPELLINGS: dict[Mode, dict[str, str]] = {
    "rubric": {
        **dict.fromkeys(("pass", "passed", "1", "true", "yes", "y", "correct", "good", "wahr", "ja"), PASS),
        **dict.fromkeys(("fail", "failed", "0", "false", "no", "n", "incorrect", "bad", "falsch", "nein"), FAIL),
    },
    "pairwise": {
        **dict.fromkeys(("a", "1", "first", "left"), FIRST),
        **dict.fromkeys(("b", "2", "second", "right"), SECOND),
        **dict.fromkeys(("tie", "equal", "same", "draw"), TIE),
    },
}
_PREFIX = re.compile(r"^(?:output|answer|response|model)[ _]?\(?([ab12])\)?$")


class _VerdictRow(NamedTuple):
    line: int
    values: dict[str, Any]
    answers: tuple[str, ...]

    def verdict(self, column: str) -> str:
        value = self.values.get(column)
        text = "" if value is None else normalized(spelled(value))
        return _PREFIX.sub(r"\1", re.sub(r"^(\d+)[.,]0+$", r"\1", text))


class Verdicts:
    """Those `rows` of the file at `path` that have a `human` label. `unlabelled` counts the rest."""

    def __init__(self, path: Path, rows: Iterable[SourceRow]) -> None:
        self.path = path
        every = list(map(_row, rows))
        self.rows = [row for row in every if row.verdict("human")]
        self.unlabelled = len(every) - len(self.rows)
        if not self.rows:
            raise DataError(f"{path}: no row has a person's label in a column `human`.")
        lines: dict[str, int] = {}
        for row in self.rows:
            name = spelled(row.values.get("id", "")).strip()
            if name not in ("", "null") and lines.setdefault(name, row.line) != row.line:
                raise row_error(path, row.line, f"the id {name!r} is on line {lines[name]} too; it would count twice.")

    @property
    def paired(self) -> bool:
        return len(self.rows[0].answers) == 2

    def recorded(self) -> tuple[list[Judged], Mode | None]:
        """The labels with the file's own verdicts.

        Labels that fit neither mode, such as grades, are compared as they are.
        """
        columns = ["human", "judge"]
        if any(row.verdict("judge_swapped") for row in self.rows):
            columns.append("judge_swapped")
        humans, verdicts = ({row.verdict(column) for row in self.rows} - {""} for column in columns[:2])
        if not verdicts:
            raise DataError(f"{self.path}: no row has a verdict in a column `judge`. Name a judge with --judge.")
        mode = self._mode(humans, verdicts, twice=len(columns) == 3)
        items = []
        for row in self.rows:
            labels = [row.verdict(column) for column in columns]
            human, verdict, *swapped = [(_SPELLINGS[mode].get(x) if mode else x) or UNREADABLE for x in labels]
            items.append(Judged(human, verdict, next(iter(swapped), None), tuple(map(len, row.answers))))
        return items, mode

    def to_judge(self, mode: Mode, keys: Sequence[str] = ()) -> list[tuple[Example, tuple[str, ...], str]]:
        """Each row's example, answers and label. A row that repeats another's question and answers is left out.

        `keys` are the further columns that the rubric uses.
        """
        found = {}
        for row in self.rows:
            human = _SPELLINGS[mode].get(row.verdict("human"))
            if human is None:
                cause = f"the label {shown(row.values['human'])} is none of {', '.join(VERDICTS[mode])}."
                raise row_error(self.path, row.line, cause)
            needed = ("output_a", "output_b") if mode == "pairwise" else ("output",)
            if len(row.answers) != len(needed) or not row.values.get("input"):
                cause = f"a {mode} judge needs the columns input, {', '.join(needed)} and human."
                raise row_error(self.path, row.line, cause)
            if lacking := [key for key in keys if column_name(key) not in row.values]:
                raise row_error(self.path, row.line, f"the rubric uses `{lacking[0]}`, and the row has no such column.")
            example = replace(self._example(row), extra={key: row.values[column_name(key)] for key in keys})
            found[as_text([example.input, example.extra]), row.answers, human] = (example, row.answers, human)
        return list(found.values())

    def _example(self, row: _VerdictRow) -> Example:
        asked = row.values["input"]
        try:
            asked = read_messages(asked) if isinstance(asked, list) else as_text(asked)
        except ValueError as error:
            raise row_error(self.path, row.line, str(error)) from None
        return Example(spelled(row.values.get("id", row.line)), asked, row.values.get("expected"))

    def _mode(self, humans: set[str], verdicts: set[str], *, twice: bool) -> Mode | None:
        modes: tuple[Mode, ...] = ("pairwise",) if twice or self.paired else ("rubric", "pairwise")
        for mode in modes:
            spellings = _SPELLINGS[mode].keys()
            if humans <= spellings and verdicts & spellings and not any(map(str.isdigit, verdicts - spellings)):
                return mode
        if humans.isdisjoint(verdicts) and len(humans | verdicts) > 2:
            both = f"`human` has {shown(sorted(humans))} and `judge` has {shown(sorted(verdicts))}"
            raise DataError(f"{self.path}: {both}. Use the same labels in both columns.")
        if len(humans | verdicts) > MAX_CATEGORIES:
            raise DataError(f"{self.path}: kappa needs a few categories, and there are {len(humans | verdicts)}.")
        return None


def _row(row: SourceRow) -> _VerdictRow:
    values = {column_name(key): value for key, value in row.values.items()}
    columns = next((names for names in ANSWER_COLUMNS if all(values.get(n) is not None for n in names)), ())
    return _VerdictRow(row.line, values, tuple(as_text(values[name]) for name in columns))
