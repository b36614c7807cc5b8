"""A decision as the flat numbers that experiment trackers take."""

import re
from collections.abc import Iterable

from slmgate.records import OVERALL, SCORE, digest
from slmgate.results.decision import Decision, Row

_LONGEST_PART = 60


def figures(decision: Decision, parts: Iterable[str] = ("candidate", "delta")) -> dict[str, float]:
    """`passed`, `score`, and `TASK/SLICE/METRIC/PART` for each row of `score`, and each critical or overall row.

    Args:
        decision: The decision.
        parts: The fields of a row to give.
    """
    found = {"passed": float(decision.passed)}
    if (score := overall_score(decision)) is not None:
        found[SCORE] = score
    for row in decision.rows:
        if row.metric == SCORE or row.critical or row.slice == OVERALL:
            values = {part: getattr(row, part) for part in parts}
            found |= {f"{_row_key(row)}/{part}": float(value) for part, value in values.items() if value is not None}
    return found


def overall_score(decision: Decision) -> float | None:
    """The candidate's mean score over all examples. A task on which lower is better counts as 1 minus its score."""
    scores = [
        (row.n, 1 - row.candidate if row.lower_is_better else row.candidate)
        for row in decision.rows
        if (row.slice, row.metric) == (OVERALL, SCORE) and row.critical and not row.canary and row.candidate is not None
    ]
    return sum(n * score for n, score in scores) / sum(n for n, _ in scores) if scores else None


def _row_key(row: Row) -> str:
    return "/".join(map(key_part, (row.task, row.slice, row.metric)))


def key_part(name: str) -> str:
    """MLflow takes few characters, and uses names as paths. A hash keeps two names apart that lost some."""
    if len(name) <= _LONGEST_PART and re.fullmatch(r"\w[\w-]*(:[\w-]+)?", name):
        return name.replace(":", ".")
    return re.sub(r"[^\w-]+", "_", name)[:_LONGEST_PART] + "-" + digest(name)[:6]
