"""All that a command has gathered for one decision."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from msgspec.structs import replace

from slmgate.gating.budget import Guard, guard_of, survivors
from slmgate.gating.comparison import Comparison, Role
from slmgate.gating.rows import POOLED, RowResult, pooled_comparisons, pooled_result, row_results
from slmgate.records import OVERALL, SCORE
from slmgate.stats.significance import benjamini_hochberg

T = TypeVar("T")
FALSE_DISCOVERY_RATE = 0.05


@dataclass(frozen=True)
class Evidence:
    """Two of these add up with `+`.

    Attributes:
        comparisons: The two sides' outcomes on each task.
        facts: What else was learnt, each as a type of its own, such as `Resources`. A `Reason` among them is shown as
            it is, and an inconclusive one leaves the comparison's fairness open.
        stopped: Why not all of the work was run.
    """

    comparisons: list[Comparison] = field(default_factory=list)
    facts: list[object] = field(default_factory=list)
    stopped: Literal["smoke", "early"] | None = None

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.comparisons + other.comparisons, self.facts + other.facts, self.stopped or other.stopped)

    @property
    def main(self) -> list[Comparison]:
        """One comparison for each task, without those that only add examples to it."""
        return [one for one in self.comparisons if one.role not in ("probe", "incidents")]

    def comparison(self, task: str | None, *roles: Role) -> Comparison | None:
        """The comparison of a `task` that has one of these `roles`, by default `task`."""
        return next((one for one in self.comparisons if one.task == task and one.role in (roles or ("task",))), None)

    def found(self, kind: type[T]) -> list[T]:
        """The facts of one `kind`."""
        return [fact for fact in self.facts if isinstance(fact, kind)]

    def one(self, kind: type[T]) -> T | None:
        """The first fact of one `kind`."""
        return next(iter(self.found(kind)), None)

    @cached_property
    def results(self) -> list[RowResult]:
        """Every row that was tested at a fixed size, corrected for their number."""
        return corrected(row_results([one for one in self.comparisons if one.labelled]))

    @cached_property
    def pooled(self) -> RowResult | None:
        """The score over all tasks together, if there are several."""
        pool = pooled_comparisons(self.comparisons)
        return corrected([pooled_result(pool)])[0] if pool else None

    def result(self, task: str | None, metric: str | None, slice: str | None) -> RowResult | None:
        """The row of this `task`, `metric` and `slice`, if it was measured."""
        return self._by_row.get((task, metric, slice))

    @cached_property
    def _by_row(self) -> dict[tuple[str | None, ...], RowResult]:
        return {(r.row.task, r.row.metric, r.row.slice): r for r in self.results if r.row.delta is not None}


def corrected(results: list[RowResult]) -> list[RowResult]:
    """The `results`, with those marked `marginal` whose change does not survive the correction for many rows."""
    guarded: dict[Guard, list[int]] = defaultdict(list)
    others: dict[str, list[int]] = defaultdict(list)
    for place, result in enumerate(results):
        if guard := _guard(result):
            guarded[guard].append(place)
        else:
            others[result.row.metric.removesuffix(result.row.of_class or "")].append(place)

    marginal: set[int] = set()
    for guard, places in guarded.items():
        survive = survivors(guard, [(results[place].comparison.policy, results[place].p_drop) for place in places])
        marginal.update(p for p, survives in zip(places, survive, strict=True) if results[p].fell and not survives)
    for places in others.values():
        adjusted = benjamini_hochberg([2 * min(results[place].p_drop, results[place].p_gain) for place in places])
        moved = (results[place].fell or results[place].row.verdict == "improved" for place in places)
        marginal.update(p for p, q, m in zip(places, adjusted, moved, strict=True) if m and q > FALSE_DISCOVERY_RATE)
    return [
        r._replace(row=replace(r.row, marginal=True)) if place in marginal else r for place, r in enumerate(results)
    ]


def _guard(result: RowResult) -> Guard | None:
    role, row = result.comparison.role, result.row
    if role == "canary":
        return "canary" if (row.metric, row.slice) == (SCORE, OVERALL) else None
    if not row.critical:
        return None
    if row.task == POOLED:
        return "pooled"
    return "context" if role == "probe" else guard_of(row.metric, row.slice)
