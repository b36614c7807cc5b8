"""Code shared by the readers of other tools' results."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slmgate.data.examples import slice_names
from slmgate.errors import DataError
from slmgate.files.rows import lookup, row_error
from slmgate.gating.wording import count, some
from slmgate.records import Outcome, Run
from slmgate.results.decision import Reason

NO_SCORE = "its row has no score"
UNNAMED_TASK = "results"

_LARGEST = 1e300
_WORDS = {"true": 1.0, "yes": 1.0, "pass": 1.0, "false": 0.0, "no": 0.0, "fail": 0.0}
_BLANKS = ("", "na", "n/a", "null", "none")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")


class Keys(Struct, frozen=True, kw_only=True):
    """The keys under which another tool's file stores ids, scores and slices. `a.b` is a nested key."""

    id: str | None = None
    score: str | None = None
    slices: tuple[str, ...] = ()
    cluster: str | None = None
    metrics: tuple[str, ...] = ()


class Log(Struct, frozen=True):
    """The runs in a file, with their metrics under the file's own names, and the reader's notes."""

    runs: list[Run]
    reasons: list[Reason] = []
    lower_is_better: list[str] = []


class LogBuilder:
    """Collects one task's outcomes. An exact repeat counts once; any other repeated id is an error."""

    def __init__(self, path: Path, keys: Keys) -> None:
        self._path, self._keys = path, keys
        self._outcomes: dict[str, Outcome] = {}
        self._repeated: list[str] = []

    def __contains__(self, id: str) -> bool:
        return id in self._outcomes

    def add(self, outcome: Outcome, line: int, *, any_gold: bool = False) -> None:
        """`any_gold` accepts a repeat with another gold, where the gold is only there to be shown."""
        first = self._outcomes.setdefault(outcome.example.id, outcome)
        if first is outcome:
            return
        if any_gold:
            outcome = replace(outcome, example=replace(outcome.example, expected=first.example.expected))
        if first != outcome:
            raise row_error(self._path, line, f"the id {outcome.example.id!r} is repeated with different content.")
        self._repeated.append(outcome.example.id)

    def finish(self, task: str, model: str | None = None) -> Log:
        path, outcomes = self._path, list(self._outcomes.values())
        if not outcomes:
            raise DataError(f"{path} holds no results.")
        for key in self._keys.slices:
            prefix = f"{_slice_prefix(key)}:"
            if not any(name.startswith(prefix) for outcome in outcomes for name in outcome.example.slices):
                raise DataError(f"{path}: no row has the slice key {key!r}.")
        run = Run(id=str(path.resolve()), model=model or str(path), task=task, outcomes=outcomes)
        message = f"{path} has {count(len(self._repeated), 'exact repeat')}, counted once: {some(self._repeated)}."
        note = Reason(level="note", rule="repeated-id", message=message, examples=tuple(self._repeated))
        return Log([run], [note] if self._repeated else [])


def keyed_slices(values: dict[str, Any], keys: Keys) -> Iterator[str]:
    for key in keys.slices:
        yield from slice_names(None, {_slice_prefix(key): lookup(values, key)})


def keyed_cluster(values: dict[str, Any], keys: Keys) -> dict[str, Any]:
    return {keys.cluster: lookup(values, keys.cluster)} if keys.cluster else {}


def _slice_prefix(key: str) -> str:
    return key.rpartition(".")[2]


def as_score(value: Any, name: str) -> float | None:
    """A number, or None for a score that is absent or not finite."""
    if isinstance(value, str):
        value = _number(value.strip().lower(), name)
    elif isinstance(value, dict | list):
        raise ValueError(f"the {name} must be a number. --score-key names a nested one, as in `{name}.value`.")
    return float(value) if value is not None and abs(value) < _LARGEST else None


def _number(text: str, name: str) -> float | None:
    if text in _BLANKS or text in _WORDS:
        return _WORDS.get(text)
    digits = text.removesuffix("%").strip()
    try:
        number = float(digits.replace(",", ".") if _DECIMAL_COMMA.fullmatch(digits) else digits)
    except ValueError:
        raise ValueError(f"the {name} {text[:40]!r} is not a number.") from None
    return number / 100 if text.endswith("%") else number
