"""Tests and bounds for a mean that stay valid however often one looks at them.

Each is a bet that the next value is above some `mean`. If the true mean is no higher, no bet is favourable, and by
Ville's inequality the wealth ever reaches `1 / alpha` with a chance of at most `alpha`.

The stakes are fixed, so the wealth can only grow when a value is raised. A value that is not known can therefore be
replaced by its worst case, at no cost in `alpha`.
"""

from math import ceil, log

import numpy as np
from numpy.typing import ArrayLike

from slmgate.stats.significance import Floats

PASS_ALPHA = 0.025

# The wealth is spread over several stakes. The best one is about the tolerance divided by the share of answers that
# differ, so most goes to a third: 2 points in 6%. Any spread is valid.
_STAKES = np.array([0.03, 0.1, 0.2, 0.36, 0.6, 0.93])
_SPREAD = np.array([1, 2, 4, 8, 3, 3]) / 21
_BISECTIONS = 15


def log_wealth(values: ArrayLike, mean: float, lowest: float = -1.0, counts: ArrayLike = 1) -> Floats:
    """The log of the wealth after each value.

    Args:
        values: Independent draws along the last axis. Other axes hold separate sequences.
        mean: The mean against which the bets are placed. It must be above `lowest`.
        lowest: A bound that no value can be under.
        counts: How many times in a row each value came.
    """
    growth = np.cumsum(np.asarray(counts) * _log_payoffs(values, mean, lowest), axis=-1)
    top = growth.max(axis=0)
    return np.asarray(top + np.log(np.tensordot(_SPREAD, np.exp(growth - top), 1)))


def _log_payoffs(values: ArrayLike, mean: float, lowest: float) -> Floats:
    return np.asarray(np.log1p(np.multiply.outer(_STAKES, (np.asarray(values) - mean) / (mean - lowest))))


class Bet:
    """What a sequence of draws, none of them under `lowest`, has shown of their mean at any point so far."""

    def __init__(self, values: ArrayLike, lowest: float = -1.0, weights: ArrayLike | None = None) -> None:
        """A value's weight, from 0 to 1, scales its stake. A cluster's is its size, over that of the largest."""
        # The wealth peaks at one end of a run of equal values, and most values are 0.
        values = np.asarray(values, float)
        weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
        starts = np.flatnonzero((np.diff(values, prepend=np.inf) != 0) | (np.diff(weights, prepend=0) != 0))
        self._values, self._counts = values[starts], np.diff(starts, append=len(values))
        self._lowest, self._weights = lowest, weights[starts]

    def p(self, mean: float) -> float:
        """The any-time p-value of the claim that the true mean is at most `mean`."""
        if mean <= self._lowest:
            return float(not np.any(self._values > mean))
        staked = mean + self._weights * (self._values - mean)
        return float(np.exp(-log_wealth(staked, mean, self._lowest, self._counts).max(initial=0)))

    def lower_bound(self, alpha: float) -> float:
        """The highest mean that has been ruled out. It is above the true mean with a chance of at most `alpha`."""
        low, high = self._lowest, float(self._values.max(initial=self._lowest))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.p(middle) <= alpha else (low, middle)
        return low


def draws_needed(
    values: ArrayLike, shares: ArrayLike, mean: float, alpha: float, lowest: float = -1.0, so_far: ArrayLike = ()
) -> int | None:
    """About how many more draws it takes to show a mean above `mean`, or None if they never would.

    Args:
        values: The values that further draws take.
        shares: How often each of them comes.
        mean: The mean to rule out.
        alpha: The test's error rate.
        lowest: A bound that no value can be under.
        so_far: The draws that have been made.
    """
    if mean <= lowest:
        return 1
    rates = _log_payoffs(values, mean, lowest) @ np.asarray(shares)
    if rates.max() <= 0:
        return None
    start = np.log(_SPREAD) + _log_payoffs(so_far, mean, lowest).sum(axis=-1)
    draws = np.geomspace(1, 1e9, 1000)
    enough = np.logaddexp.reduce(start[:, None] + np.outer(rates, draws), axis=0) >= -log(alpha)
    return ceil(draws[enough.argmax()]) if enough.any() else None


def draws_to_prove(max_drop: float, churn: float) -> int | None:
    """About how many inputs prove an equal model, if the share `churn` of them are wins or losses."""
    return draws_needed([-1, 0, 1], [churn / 2, 1 - churn, churn / 2], -max_drop, PASS_ALPHA)
