"""Reads a file of scores that anything wrote: rows of `{id, score, slices}`, or an export."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slmgate.data.examples import label as label
from slmgate.data.examples import slice_names as slice_names
from slmgate.files.rows import SourceRow, row_error
from slmgate.interop.logs import Keys, Log, LogBuilder, as_score, keyed_slices, lookup
from slmgate.records import SCORE, Example, Generation, Outcome
from slmgate.settings import suggest

_ID_KEYS = ("id", "example_id", "sample_id", "question_id", "item_id")
_SCORE_KEYS = (SCORE, "is_correct", "correct")
_FLAT_SCORE = re.compile(r"scores[._](.+)")
_FINISHES = ("length", "context_overflow")


def read_score_rows(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    log = LogBuilder(path, keys)
    for row in rows:
        try:
            log.add(_outcome(row, keys), row.line)
        except ValueError as error:
            raise row_error(path, row.line, str(error)) from None
    return log.finish()


def _outcome(row: SourceRow, keys: Keys) -> Outcome:
    values = row.values
    example = Example(
        _id(values, keys),
        asked if isinstance(asked := values.get("input"), str | list) and _is_input(asked) else "",
        values.get("expected") if row.typed else None,
        (*slice_names(values.get("slices"), {"category": values.get("category")}), *keyed_slices(values, keys)),
        split="heldout" if values.get("split") == "heldout" or values.get("heldout") is True else "dev",
        extra={keys.cluster: lookup(values, keys.cluster)} if keys.cluster else {},
    )
    finish, output = values.get("finish_reason"), values.get("output")
    generations = [Generation(str(output), finish if finish in _FINISHES else "stop")] if output is not None else []
    # Some tools score a failed request as 0, but it is no wrong answer.
    if finish == "error":
        return Outcome(example, error=str(values.get("error") or "its request failed"))
    scores = _scores(values, keys)
    error = None if scores else str(values.get("error") or "its row has no score")
    return Outcome(example, generations, scores, error=error)


def _is_input(asked: str | list[Any]) -> bool:
    return isinstance(asked, str) or all(isinstance(turn, dict) for turn in asked)


def _id(values: dict[str, Any], keys: Keys) -> str:
    for key in (keys.id,) if keys.id else _ID_KEYS:
        if found := label(lookup(values, key), "id"):
            return found
    wanted = keys.id or "id"
    raise ValueError(f"the row has no {wanted!r}. --id-key names another key. {suggest(wanted, values)}")


def _scores(values: dict[str, Any], keys: Keys) -> dict[str, float]:
    named = values.get("scores")
    if not isinstance(named, dict):
        named = {found[1]: value for key, value in values.items() if (found := _FLAT_SCORE.fullmatch(key))}
    for key in (keys.score,) if keys.score else () if SCORE in named else _SCORE_KEYS:
        if (value := lookup(values, key)) is not None:
            named = {**named, keys.score or SCORE: value}
            break
    return {name: score for name, value in named.items() if (score := as_score(value, name)) is not None}
