"""How many examples it takes to show a drop, or to rule one out.

`churn` is the share of examples that change, either way, between two equally good models. A drop comes on top of it.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from math import sqrt
from statistics import NormalDist

from slmgate.stats.intervals import Z, tango

POWER = 0.8
MOST_EXAMPLES = 10**8


def rates(churn: float, drop: float) -> tuple[float, float]:
    """The shares of examples lost and gained."""
    gain = min(churn, 1 - drop) / 2
    return gain + drop, gain


@lru_cache(maxsize=4096)
def examples_to_rule_out(max_drop: float, churn: float, drop: float = 0.0) -> int | None:
    """The size at which a slice gets an interval clear of `-max_drop`. None if no size does.

    Here `churn` is the share of examples that change in all, with those of the `drop`.
    """
    return _first(lambda n: _lower_bound(n, churn, drop) >= -max_drop, MOST_EXAMPLES)


def examples_to_confirm(churn: float, drop: float) -> int | None:
    """The size at which a slice with these rates gets an interval below zero."""
    # Tango's interval excludes zero exactly when McNemar's score test does. One example allows for rounding.
    return _first(lambda n: n * drop - 1 > Z * sqrt(n * max(churn, drop)), MOST_EXAMPLES)


def _lower_bound(n: int, churn: float, drop: float) -> float:
    """Real counts are whole numbers, so half a gain is counted as a loss when there is a drop."""
    gain, rounding = max(churn - drop, 0) / 2, 0.5 if drop else 0
    return tango(min(n * (gain + drop) + rounding, n), max(n * gain - rounding, 0), n)[0]


def examples_to_detect(drop: float, max_drop: float, churn: float, alpha: float) -> int | None:
    """The sample size at which a true `drop` is significant and beyond `max_drop` with 80% power."""
    return _first(lambda n: _detects(n, drop, max_drop, churn, alpha), MOST_EXAMPLES)


def smallest_detectable_drop(chance_found: Callable[[float], float]) -> float | None:
    """The smallest detectable drop, to a tenth of a point. None if even losing every example would not be detected."""
    thousandths = _first(lambda drop: chance_found(drop / 1000) >= POWER, 1000)
    return thousandths and thousandths / 1000


def _detects(n: int, drop: float, max_drop: float, churn: float, alpha: float) -> bool:
    changing = sum(rates(churn, drop))
    needed = max(-NormalDist().inv_cdf(alpha) * sqrt(changing / n), max_drop)
    return drop - NormalDist().inv_cdf(POWER) * sqrt(max(changing - drop**2, 0) / n) > needed


def _first(holds: Callable[[int], bool], most: int) -> int | None:
    """The smallest number from 1 to `most` for which `holds` is true. It must be true for all larger ones."""
    found = bisect_left(range(1, most + 1), True, key=holds) + 1
    return found if found <= most else None
