"""Which rows and examples a short report shows, and the axis that intervals are drawn on."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Change, Decision, Explanation, Level, Reason, Row

_LEVELS = get_args(Level)
_DROPS = ("regressed", "small-slice-drop", "minor-regression", "possible-regression")
_ONE_SIDED_LEVEL = 0.025

RowKey = tuple[str | None, str | None, str | None]


def key(item: Row | Reason) -> RowKey:
    return item.task, item.metric, item.slice


def row_levels(decision: Decision) -> dict[RowKey, Level]:
    """The most serious reason for each row."""
    return {key(reason): reason.level for reason in reversed(decision.reasons)}


def leads(row: Row) -> bool:
    return (row.metric, row.slice) == (SCORE, OVERALL)


def loss(row: Row) -> float:
    return (row.delta or 0.0) * (1 if row.lower_is_better else -1)


def standing(row: Row) -> str:
    """The verdict, or one of two more specific cases.

    A wide interval around no drop is thin evidence, and a small slice whose drop is significant is no noise.
    """
    if row.verdict == "underpowered" and loss(row) > row.max_drop and row.p is not None and row.p < _ONE_SIDED_LEVEL:
        return "small-slice-drop"
    return "thin-evidence" if row.verdict == "possible-regression" and loss(row) <= 0 else row.verdict


def has_regressed(row: Row) -> bool:
    return standing(row) in ("regressed", "small-slice-drop")


def has_fallen(row: Row) -> bool:
    """Whether there is a significant drop of any size."""
    return has_regressed(row) or row.verdict == "minor-regression"


def is_as_grave(reason: Reason, other: Reason) -> bool:
    return _LEVELS.index(reason.level) <= _LEVELS.index(other.level)


def tolerance(row: Row) -> float:
    """The change beyond which a row has regressed."""
    return row.max_drop if row.lower_is_better else -row.max_drop


def by_task(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Each task's rows: `score` before the other metrics, and within a metric `overall` before the slices."""
    tasks = defaultdict(list)
    for row in rows:
        tasks[row.task].append(row)
    for members in tasks.values():
        members.sort(key=lambda row: (row.metric != SCORE, row.metric, row.slice != OVERALL))
    return dict(tasks)


def with_pooled(rows: Iterable[Row], decision: Decision) -> dict[str, list[Row]]:
    """`by_task`, after the row over all tasks if there is one."""
    return by_task([decision.pooled, *rows] if decision.pooled else rows)


def main_rows(decision: Decision) -> list[Row]:
    """All rows except per-slice rows of detail metrics that the gate does not use."""
    named = row_levels(decision)
    return [r for r in decision.rows if r.metric == SCORE or r.slice == OVERALL or r.critical or key(r) in named]


def says_nothing(row: Row) -> bool:
    """The decision does not rest on the row, and no example moved. Of the many classes' rows, only drops are news."""
    moved = has_fallen(row) if row.of_class else row.worse or row.better or row.delta or row.missing
    return not (moved or row.critical or leads(row))


def by_concern(rows: Iterable[Row], decision: Decision) -> list[Row]:
    """What blocks, then each task's overall score, what warns, what is critical, and what moved most."""
    levels = row_levels(decision)

    def concern(row: Row) -> tuple[object, ...]:
        level = levels.get(key(row), "note")
        fell, still = standing(row) in _DROPS, says_nothing(row) or not (row.worse or row.better or row.delta)
        return level != "block", not leads(row), _LEVELS.index(level), still, not row.critical, not fell, -loss(row)

    return sorted(rows, key=concern)


def notable_rows(decision: Decision, limit: int) -> list[Row]:
    """The `limit` most serious main rows, in the decision's order."""
    rows = main_rows(decision)
    kept = set(by_concern(rows, decision)[:limit])
    return [row for row in rows if row in kept]


def telling_rows(decision: Decision, limit: int) -> list[Row]:
    """The notable rows for a short report, without those that say nothing."""
    named = row_levels(decision)
    return [row for row in notable_rows(decision, limit) if key(row) in named or not says_nothing(row)]


def leading_rows(decision: Decision, limit: int) -> list[Row]:
    """The overall scores of the `limit` tasks with the most serious reasons."""
    worst_level = {reason.task: _LEVELS.index(reason.level) for reason in reversed(decision.reasons)}
    rows = filter(leads, decision.rows)
    return sorted(rows, key=lambda row: worst_level.get(row.task, len(_LEVELS)))[:limit]


def inverted_metrics(decision: Decision) -> set[tuple[str, str]]:
    """Each task and metric of which less is better."""
    return {(row.task, row.metric) for row in decision.rows if row.lower_is_better}


def losses(change: Change, inverted: set[tuple[str, str]]) -> dict[str, bool]:
    """Whether each metric that moved got worse."""
    score = {SCORE: change.worse} if change.baseline.score != change.candidate.score else {}
    return score | {name: (delta > 0) == ((change.task, name) in inverted) for name, delta in change.metrics.items()}


def direction(change: Change, inverted: set[tuple[str, str]]) -> Literal["worse", "better", "mixed"]:
    """The score decides. Where it stayed, the other metrics do if they agree."""
    if change.baseline.score == change.candidate.score and len(set(losses(change, inverted).values())) > 1:
        return "mixed"
    return "worse" if change.worse else "better"


def notable_explanations(decision: Decision) -> list[Explanation]:
    """Those about a single field come last, because the field's row already shows the same."""
    return sorted(decision.explanations, key=lambda explanation: explanation.kind == "field")


def notable_changes(decision: Decision) -> list[Change]:
    """Losses first, and of those the ones in a slice that blocks."""
    blocked = {(reason.task, reason.slice) for reason in decision.reasons if reason.level == "block"}

    def concern(change: Change) -> tuple[bool, ...]:
        blocks = any((change.task, name) in blocked for name in change.slices)
        return not change.worse, change.baseline.score == change.candidate.score, not blocks

    return sorted(decision.changed, key=concern)


class Axis(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, rows: Iterable[Row]) -> "Axis":
        """The axis covers zero, each tolerance and each interval. A tiny slice's wide interval is clipped."""
        rows = list(rows)
        powered = [row for row in rows if standing(row) != "underpowered"] or rows
        ends = [end for row in powered for end in (row.lo, row.hi, row.max_drop, -row.max_drop) if end is not None]
        ends += [row.delta for row in rows if row.delta is not None]
        return cls(min([-0.01, *ends]), max([0.01, *ends]))

    @classmethod
    def up_to(cls, most: float) -> "Axis":
        return cls(0, 1.05 * most or 1)

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))

    def ticks(self) -> list[float]:
        """Up to six round values on the axis."""
        span = self.high - self.low
        steps = (factor * 10.0 ** math.floor(math.log10(span)) for factor in (0.2, 0.5, 1, 2))
        step = next(step for step in steps if span / step <= 5.5)
        return [at * step for at in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]

    def padded(self, share: float) -> "Axis":
        margin = (self.high - self.low) * share
        return Axis(self.low - margin, self.high + margin)
