"""The one list of rules. A rule is a function with one of these decorators, in any module of this package."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slmgate.gating.pairs import Pair, Role
from slmgate.gating.rows import RowResult
from slmgate.records import OVERALL
from slmgate.results.decision import Level, Reason, Row, Side


class Case(NamedTuple):
    """All that a rule can look at. A rule is given no pair that a sequential test has already judged."""

    baseline: Side
    candidate: Side
    pairs: list[Pair]
    results: list[RowResult]
    pooled: RowResult | None = None


Rule = Callable[[Case], Iterable[Reason]]
PairRule = Callable[[Pair], Iterable[Reason]]
RowRule = Callable[[RowResult], Iterable[Reason]]

RULES: list[Rule] = []


def rule(check: Rule) -> Rule:
    """Registers a rule that looks at the whole case."""
    RULES.append(check)
    return check


def pair_rule(*roles: Role) -> Callable[[PairRule], Rule]:
    """Registers a rule that looks at each pair with one of these roles."""

    def register(check: PairRule) -> Rule:
        return rule(lambda case: (found for pair in case.pairs if pair.role in roles for found in check(pair)))

    return register


def row_rule(*roles: Role) -> Callable[[RowRule], Rule]:
    """Registers a rule that looks at each measured row of the pairs with one of these roles."""

    def register(check: RowRule) -> Rule:
        def each_row(case: Case) -> Iterator[Reason]:
            for result in case.results:
                if result.pair.role in roles and result.row.delta is not None:
                    yield from check(result)

        return rule(each_row)

    return register


def task_reason(pair: Pair, level: Level, rule: str, message: str, metric: str | None = None) -> Reason:
    """A finding about a task or, with `metric`, about its `overall` row."""
    slice = OVERALL if metric else None
    return Reason(level=level, rule=rule, task=pair.task, metric=metric, slice=slice, message=f"{pair.task}: {message}")


def row_reason(row: Row, level: Level, rule: str, message: str, amount: float | None = None) -> Reason:
    """A finding about one row."""
    return Reason(
        level=level, rule=rule, task=row.task, metric=row.metric, slice=row.slice, message=message, amount=amount
    )
