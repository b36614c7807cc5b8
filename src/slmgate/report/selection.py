"""Which rows and examples matter most, and the axis that intervals are drawn on."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Change, Decision, Level, Reason, Row

LEVELS = get_args(Level)
_DROPS = ("regressed", "small-slice-drop", "minor-regression", "possible-regression")
_ONE_SIDED_LEVEL = 0.025

RowKey = tuple[str | None, str | None, str | None]


def key(item: Row | Reason) -> RowKey:
    return item.task, item.metric, item.slice


def leads(row: Row) -> bool:
    return (row.metric, row.slice) == (SCORE, OVERALL)


def loss(row: Row) -> float:
    return (row.delta or 0.0) * (1 if row.lower_is_better else -1)


def shown_verdict(row: Row) -> str:
    """The verdict, or a more specific case.

    A wide interval around no drop is thin evidence, and a small slice whose drop is significant is no noise.
    """
    if row.delta is None:
        return "unknown"
    if row.verdict == "underpowered" and loss(row) > row.max_drop and row.p is not None and row.p < _ONE_SIDED_LEVEL:
        # A class's p-value counts its changed examples, which need not move a metric such as its precision far.
        is_unclear = row.of_class and not row.critical and (row.lo or 0) < 0 < (row.hi or 0)
        return row.verdict if is_unclear else "small-slice-drop"
    return "thin-evidence" if row.verdict == "possible-regression" and loss(row) <= 0 else row.verdict


def has_regressed(row: Row) -> bool:
    return shown_verdict(row) in ("regressed", "small-slice-drop")


def has_fallen(row: Row) -> bool:
    """Whether there is a significant drop of any size."""
    return has_regressed(row) or row.verdict == "minor-regression"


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


def row_levels(reasons: Sequence[Reason]) -> dict[RowKey, Level]:
    """The level of the most serious of the `reasons` for each row."""
    return {key(reason): reason.level for reason in reversed(reasons)}


def is_main(row: Row) -> bool:
    """All rows are, except per-slice rows of detail metrics that the gate does not use."""
    return row.metric == SCORE or row.slice == OVERALL or row.critical


def by_concern(rows: Iterable[Row], reasons: Sequence[Reason]) -> list[Row]:
    """What blocks, then each task's overall score, what warns, what is critical, and what moved most."""
    levels = row_levels(reasons)

    def concern(row: Row) -> tuple[object, ...]:
        level = levels.get(key(row), "note")
        fell, still = shown_verdict(row) in _DROPS, says_nothing(row) or not (row.worse or row.better or row.delta)
        moved = still, not has_fallen(row), not row.critical, not fell, -loss(row)
        return level != "block", not leads(row), LEVELS.index(level), *moved

    return sorted(rows, key=concern)


def says_nothing(row: Row) -> bool:
    """The decision does not rest on the row, and no example moved. Of the many classes' rows, only drops are news."""
    moved = has_fallen(row) if row.of_class else row.worse or row.better or row.delta or row.missing
    return not (moved or row.critical or leads(row))


def inverted_metrics(decision: Decision) -> frozenset[tuple[str, str]]:
    """Each task and metric of which less is better."""
    return frozenset((row.task, row.metric) for row in decision.rows if row.lower_is_better)


def losses(change: Change, inverted: Collection[tuple[str, str]]) -> dict[str, bool]:
    """Whether each metric that moved got worse."""
    score = {SCORE: change.worse} if change.baseline.score != change.candidate.score else {}
    return score | {name: (delta > 0) == ((change.task, name) in inverted) for name, delta in change.metrics.items()}


def direction(change: Change, inverted: Collection[tuple[str, str]]) -> Literal["worse", "better", "mixed"]:
    """The score decides. Where it stayed, the other metrics do if they agree."""
    if change.baseline.score == change.candidate.score and len(set(losses(change, inverted).values())) > 1:
        return "mixed"
    return "worse" if change.worse else "better"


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
        powered = [row for row in rows if shown_verdict(row) != "underpowered"] or rows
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
