"""Phrases that the rules' messages share."""

from collections.abc import Sequence

from slmgate.records import OVERALL
from slmgate.results.decision import Row

_NAMED = 10


def points(fraction: float) -> str:
    return f"{abs(fraction) * 100:.1f} points"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def subject(metric: str, slice: str) -> str:
    return f"{metric} overall" if slice == OVERALL else f"{metric} on {slice}"


def movement(row: Row) -> str:
    """Such as "t: score on lang:de fell 4.4 points (95% interval -9.0 to -0.9; 8 worse, 1 better of 160)"."""
    assert row.delta is not None and row.lo is not None and row.hi is not None
    return (
        f"{row.task}: {subject(row.metric, row.slice)} {'rose' if row.delta > 0 else 'fell'} {points(row.delta)} "
        f"(95% interval {row.lo * 100:+.1f} to {row.hi * 100:+.1f}; "
        f"{row.worse:,} worse, {row.better:,} better of {row.n:,})"
    )
