"""Reads a generic file of scores: rows of `{id, score, slices}`, or an export."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from slmgate.data.examples import label, slice_names, spelled
from slmgate.files.exports import restored
from slmgate.files.rows import SourceRow, lookup, row_error
from slmgate.interop.logs import (
    NO_SCORE,
    UNNAMED_TASK,
    Keys,
    Log,
    LogBuilder,
    as_score,
    keyed_cluster,
    keyed_slices,
)
from slmgate.records import SCORE, Example, Generation, Outcome
from slmgate.settings import suggest

_ID_KEYS = ("id", "example_id", "sample_id", "question_id", "item_id")
_SCORE_KEYS = (SCORE, "is_correct", "correct")
_BARE_KEYS = {"id", SCORE, "slices"}
_USUAL = Keys()
_FINISHES = ("length", "context_overflow")


def read_score_rows(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    """A `task` that all rows share names the task."""
    log = LogBuilder(path, keys)
    tasks = set()
    usual = keys == _USUAL
    for row in map(restored, rows):
        try:
            outcome = _bare(row.values) if usual and row.values.keys() == _BARE_KEYS else _outcome(row.values, keys)
            log.add(outcome, row.line, any_gold="expected" not in row.values)
        except ValueError as error:
            raise row_error(path, row.line, str(error)) from None
        tasks.add(str(row.values.get("task") or UNNAMED_TASK))
    return log.finish(tasks.pop() if len(tasks) == 1 else UNNAMED_TASK)


def _bare(values: dict[str, Any]) -> Outcome:
    """A fast path for the most common kind of row. It takes half the time."""
    example, score = Example(_id(values, _USUAL), slices=_slices(values, _USUAL)), as_score(values[SCORE], SCORE)
    return Outcome(example, error=NO_SCORE) if score is None else Outcome(example, scores={SCORE: score})


def _outcome(values: dict[str, Any], keys: Keys) -> Outcome:
    example = Example(
        _id(values, keys),
        asked if isinstance(asked := values.get("input"), str | list) and _is_input(asked) else "",
        values.get("expected", values.get("gold")),
        _slices(values, keys),
        split="heldout" if values.get("split") == "heldout" or values.get("heldout") is True else "dev",
        extra=keyed_cluster(values, keys),
    )
    finish, output, error = values.get("finish_reason"), values.get("output"), values.get("error")
    # Some tools score a failed request as 0, but a failed request is not a wrong answer.
    if finish == "error" or (error and isinstance(error, str) and "error" not in (keys.score, *keys.metrics)):
        return Outcome(example, error=str(error or "its request failed"))
    generations = [] if output is None else [Generation(spelled(output), finish if finish in _FINISHES else "stop")]
    scores = _scores(values, keys)
    return Outcome(example, generations, scores, error=None if scores else NO_SCORE)


def _slices(values: dict[str, Any], keys: Keys) -> tuple[str, ...]:
    listed = values.get("slices")
    if "category" in values or type(listed) is not list or not all(type(name) is str for name in listed):
        own = slice_names(listed, {"category": values.get("category")})
    else:
        own = _listed_slices(*listed)
    return (*own, *keyed_slices(values, keys)) if keys.slices else own


@lru_cache(maxsize=4096)
def _listed_slices(*names: str) -> tuple[str, ...]:
    return slice_names(list(names), {})


def _is_input(asked: str | list[Any]) -> bool:
    return isinstance(asked, str) or all(isinstance(turn, dict) for turn in asked)


def _id(values: dict[str, Any], keys: Keys) -> str:
    for key in (keys.id,) if keys.id else _ID_KEYS:
        if found := label(lookup(values, key), "id"):
            return found
    wanted = keys.id or "id"
    if wanted in values:
        raise ValueError(f"the row's {wanted!r} is empty.")
    raise ValueError(f"the row has no {wanted!r}. --id-key names another key. {suggest(wanted, values)}")


def _scores(values: dict[str, Any], keys: Keys) -> dict[str, float]:
    named = values.get("scores")
    if not isinstance(named, dict):
        named = {
            key[len("scores.") :]: value for key, value in values.items() if key.startswith(("scores.", "scores_"))
        }
    for key in (keys.score,) if keys.score else () if SCORE in named else _SCORE_KEYS:
        if (value := lookup(values, key)) is not None:
            named[keys.score or SCORE] = value
            break
    for key in keys.metrics:
        named.setdefault(key, lookup(values, key))
    return {name: score for name, value in named.items() if (score := as_score(value, name)) is not None}
