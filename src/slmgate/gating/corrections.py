"""Corrects rows for their number, so that an equal model is blocked at most `max_false_block` of the time.

Rows that can block fall into families with fixed shares of that bound. Declaring critical slices therefore never
weakens an `overall` row, and declaring metrics never weakens the score's.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec.structs import replace

from slmgate.gating.rows import RowResult
from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Row
from slmgate.stats.significance import benjamini_hochberg, holm

Family = Literal["tasks", "pooled", "metrics", "slices", "probe", "canary"]

FALSE_DISCOVERY_RATE = 0.05
POOLED = "all tasks"


def family_of(metric: str, slice: str) -> Family:
    """The family of one of a task's critical rows."""
    return "slices" if slice != OVERALL else "tasks" if metric == SCORE else "metrics"


def share_of(family: Family, present: Collection[Family]) -> float:
    """A family's share of `max_false_block`. The device lane's probe and a blocking canary have bounds of their own."""
    return {
        "tasks": 0.2 if "pooled" in present else 0.4,
        "pooled": 0.2,
        "metrics": 0.2,
        "slices": 0.4 if "metrics" in present else 0.6,
        "probe": 0.5,
        "canary": 1.0,
    }[family]


def corrected(results: Sequence[RowResult], spent: float = 0.0) -> list[RowResult]:
    """The same rows, with those marked `marginal` whose change does not survive the correction.

    Args:
        results: Every row of the decision.
        spent: The share of `max_false_block` that stopping early has used up.
    """
    blocking: dict[Family, list[int]] = defaultdict(list)
    others: dict[str, list[int]] = defaultdict(list)
    for place, result in enumerate(results):
        family = _family(result)
        (blocking[family] if family else others[_kind(result.row)]).append(place)
    marginal: set[int] = set()
    for family, places in blocking.items():
        survivors = survive_holm([results[place] for place in places], share_of(family, blocking) * (1 - spent))
        marginal.update(p for p, survives in zip(places, survivors, strict=True) if results[p].fell and not survives)
    for places in others.values():
        adjusted = benjamini_hochberg([2 * min(results[place].p_drop, results[place].p_gain) for place in places])
        moved = (results[place].fell or results[place].row.verdict == "improved" for place in places)
        marginal.update(p for p, q, m in zip(places, adjusted, moved, strict=True) if m and q > FALSE_DISCOVERY_RATE)
    return [
        r._replace(row=replace(r.row, marginal=True)) if place in marginal else r for place, r in enumerate(results)
    ]


def survive_holm(family: Sequence[RowResult], share: float) -> list[bool]:
    """Whether each row's drop is significant after Holm's correction, at this share of its `max_false_block`."""
    bounds = [result.pair.policy.max_false_block for result in family]
    adjusted = holm([result.p_drop for result in family])
    return [bound == 1 or p <= bound * share for p, bound in zip(adjusted, bounds, strict=True)]


def _kind(row: Row) -> str:
    """A row's metric, but one name for that metric in all classes."""
    return row.metric.removesuffix(row.of_class or "")


def _family(result: RowResult) -> Family | None:
    pair, row = result.pair, result.row
    if pair.role == "canary":
        return "canary" if pair.blocking and (row.metric, row.slice) == (SCORE, OVERALL) else None
    if not row.critical:
        return None
    return "pooled" if row.task == POOLED else "probe" if pair.role == "probe" else family_of(row.metric, row.slice)
