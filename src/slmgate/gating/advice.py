"""How many more labels would settle a row."""

from math import ceil

from slmgate.gating.rows import RowResult
from slmgate.gating.wording import count, points
from slmgate.stats.power import examples_to_confirm, examples_to_rule_out


def labels_to_rule_out(n: int, max_drop: float, churn: float, effect: float, drop: float = 0.0) -> int | None:
    """How many more labels a slice needs to show that a model with this `drop` is within `max_drop`."""
    return _more(examples_to_rule_out(max_drop, churn, drop), n, effect)


def label_advice(result: RowResult, limit: float | None = None) -> str:
    """A sentence, or nothing, on what more labels would show if they changed at the rates seen so far.

    Args:
        result: The row.
        limit: The drop to rule out, if it is not the row's tolerance.
    """
    row, drop = result.row, max(result.drop, 0.0)
    limit = row.max_drop if limit is None else limit
    if drop < limit:
        more = labels_to_rule_out(row.n, limit, result.churn, result.effect, drop)
        outcome = f"rule out a drop of {points(limit)}"
    else:
        more = _more(examples_to_confirm(result.churn, drop), row.n, result.effect) if drop else None
        outcome = "confirm the drop"
    return f" At the rates seen so far, about {count(more, 'more label')} would {outcome}." if more else ""


def _more(needed: int | None, n: int, effect: float) -> int | None:
    return needed and max(ceil(needed * effect) - n, 0)
