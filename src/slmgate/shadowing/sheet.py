"""Blind items for a person to label, and the files in which the labels come back."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slmgate.data.chat import gold_of
from slmgate.data.columns import EXPECTED_KEYS, from_json
from slmgate.data.examples import label as as_name
from slmgate.data.options import gold_letters, lettered_options, options_of
from slmgate.data.passages import passage_of
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import column_name, read_rows, row_error
from slmgate.files.tables import write_table
from slmgate.judges.scorer import judged_text
from slmgate.records import Message, digest
from slmgate.runs.running import now
from slmgate.scorers.base import Answer
from slmgate.shadowing.labels import Label
from slmgate.shadowing.visit import Visit

MARKS = {"a": (True, False), "b": (False, True), "both": (True, True), "neither": (False, False), "skip": None}
_SEAL = "pair"
_SUFFIXES = (".csv", ".jsonl", ".parquet")
_NO_ANSWER = "(no answer)"


class Item(Struct, frozen=True, kw_only=True):
    """One disagreement. Nothing in it reveals which model gave which answer. Its label counts for `repeats` rows."""

    id: str
    input: str | list[Message]
    a: str
    b: str
    repeats: int
    slices: tuple[str, ...]


def _shuffled(visit: Visit, number: int) -> list[Answer | None]:
    """The two answers, in an order that follows from their text alone."""
    key = visit.work.traffic.keys[number]
    return sorted((reply.answer for reply in visit.replies[number]), key=lambda answer: digest([key, answer]))


def _seal(visit: Visit, number: int) -> str:
    """Ties a sheet's row to its two answers. It starts with a letter, so that no spreadsheet takes it for a number."""
    return "p" + digest([visit.work.traffic.keys[number], _shuffled(visit, number)])[:11]


def item_of(visit: Visit, number: int) -> Item:
    example = visit.work.task.examples[number]
    a, b = (judged_text(answer) if answer else _NO_ANSWER for answer in _shuffled(visit, number))
    shown = example.input
    if isinstance(shown, str):
        given = [f"{name}: {value}" for name, value in example.extra.items() if name in visit.work.traffic.used]
        shown = "\n\n".join(filter(None, [passage_of(example), shown, lettered_options(example), *given]))
    repeats = int(visit.work.traffic.repeats[number])
    return Item(id=example.id, input=shown, a=a, b=b, repeats=repeats, slices=example.slices)


def make_label(visit: Visit, number: int, right: str | None, expected: Any, by: str) -> Label:
    """A label from a mark or a gold. It raises ValueError, saying why, for one that cannot be used."""
    work, example = visit.work, visit.work.task.examples[number]
    label = Label(id=example.id, key=work.traffic.keys[number], by=by, time=now())
    if expected is not None:
        label = replace(label, expected=_gold(visit, number, expected))
    if right is None:
        return label
    if (mark := right.strip().lower()) not in MARKS:
        raise ValueError(f"`right` is {right!r}. It must be A, B, both, neither or skip")
    answers, marks = _shuffled(visit, number), MARKS[mark]
    if marks is None:
        return label if expected is not None else replace(label, skipped=list(filter(None, answers)))
    if any(is_right and answer is None for answer, is_right in zip(answers, marks, strict=True)):
        raise ValueError(f"{_NO_ANSWER} cannot be right")
    marked = [(answer, is_right) for answer, is_right in zip(answers, marks, strict=True) if answer]
    for answer, is_right in marked if expected is not None else ():
        score = work.grader.score(replace(example, expected=label.expected), answer)
        if score and score.value == float(not is_right):
            raise ValueError(f"`right` is {right!r}, but `expected` says otherwise. Clear one of them")
    return replace(label, right=[a for a, is_right in marked if is_right], wrong=[a for a, ok in marked if not ok])


def _gold(visit: Visit, number: int, typed: Any) -> Any:
    grader, example = visit.work.grader, visit.work.task.examples[number]
    gold = gold_of(typed, bool(example.extra.get("tools")))
    structured = from_json(gold)
    gold = structured if grader.accepts(replace(example, expected=structured)) else gold
    if options_of(example) and not grader.accepts(replace(example, expected=gold)):
        gold = gold_letters([replace(example, expected=gold)], "the label").get(example.id, gold)
    if fault := grader.fault(replace(example, expected=gold)):
        raise ValueError(f"the {grader.scorer.settings.type} scorer cannot grade with this `expected`: {fault}")
    return gold


def write_sheet(path: Path, visit: Visit, numbers: Sequence[int]) -> None:
    def row(number: int) -> dict[str, Any]:
        item = item_of(visit, number)
        blanks = dict.fromkeys(["right", "expected", "by"])
        shown = {"id": item.id, "input": item.input, "A": item.a, "B": item.b}
        return shown | blanks | {"repeats": item.repeats, _SEAL: _seal(visit, number)}

    write_table(path, map(row, numbers))


def check_sheet(path: Path) -> bool:
    """Whether there is a sheet at this path already. It refuses a path to which none may be written."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--sheet: the name {path} must end in {', '.join(_SUFFIXES)}.")
    if not path.exists() or not path.stat().st_size:
        return False
    if any(_SEAL not in row.values for row in read_rows(path)):
        raise UsageError(f"{path} exists and is not a shadow's sheet. Name another file for --sheet.")
    return True


def read_labels(path: Path, visit: Visit, by: str) -> list[Label]:
    """The labels in a filled sheet, or in rows of `{id, expected}`. One bad row refuses the whole file."""
    rows = list(_filled_rows(path, visit))
    visit.ask(number for _, number, values in rows if values.get(_SEAL))
    labels: dict[int, tuple[int, Label]] = {}
    for line, number, values in rows:
        try:
            label = _label(visit, number, values, by)
        except (ValueError, DataError) as error:
            raise row_error(path, line, f"{str(error).rstrip('.')}.") from None
        first_line, first = labels.setdefault(number, (line, label))
        if first.content != label.content:
            raise row_error(path, line, f"the input {first.id!r} has another label on line {first_line}. Keep one.")
    return [label for _, label in labels.values()]


def _filled_rows(path: Path, visit: Visit) -> Iterator[tuple[int, int, dict[str, Any]]]:
    by_id, columns = visit.work.traffic.by_id, set[str]()
    for row in read_rows(path):
        columns.update(map(column_name, row.values))
        values = {column_name(key): value for key, value in row.values.items() if not _is_blank(value)}
        values["expected"] = next((values[key] for key in EXPECTED_KEYS if key in values), None)
        if values["expected"] is None and "right" not in values:
            continue
        try:
            name = as_name(values.get("id"), "id")
        except ValueError as error:
            raise row_error(path, row.line, str(error)) from None
        # A sheet guards an id that looks like a formula with an apostrophe.
        if (number := by_id.get(name, by_id.get(name.removeprefix("'")))) is None:
            cause = f"the traffic has no id {name!r}" if name else "the row has a label, but no `id`"
            raise row_error(path, row.line, f"{cause}.")
        yield row.line, number, values
    if columns and columns.isdisjoint([*EXPECTED_KEYS, "right"]):
        raise DataError(f"{path} has no column `expected` or `right`. Its columns are: {', '.join(sorted(columns))}.")


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _label(visit: Visit, number: int, values: dict[str, Any], by: str) -> Label:
    right = None if "right" not in values else str(values["right"])
    if values.get("model"):
        raise ValueError("this label is a model's. Only a calibrated judge may label, with --judge")
    if _SEAL in values and values[_SEAL] != _seal(visit, number):
        raise ValueError(
            "this sheet was made for other answers than these two models gave. Name the models that it was made "
            "for (a server that is not verified needs --resume). Their labels then serve other models too"
        )
    if right is not None and _SEAL not in values:
        if right.strip().lower() != "skip":
            raise ValueError(f"`right` needs the sheet's column `{_SEAL}`, which says what A and B were")
        visit.ask([number])
    return make_label(visit, number, right, values["expected"], str(values.get("by") or by))
