"""The statistics of a shadow: the order of the visit, and what the gains along it prove."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from slmgate.stats.paired import Indices
from slmgate.stats.sequential import PASS_ALPHA, Bet, draws_needed
from slmgate.stats.significance import Floats

Mask = NDArray[np.bool_]

OVERALL_SHARE = 0.4  # of `max_false_block`; the other critical rows share the rest

_PLAUSIBLE = (-1.28, -0.52, 0.0, 0.52, 1.28)  # equally likely errors of an estimate, in standard errors


def block_alpha(max_false_block: float, others: int | None = None) -> float:
    """The chance of a false block for the overall score, or for one critical row when there are `others` of them."""
    share = OVERALL_SHARE if others is None else (1 - OVERALL_SHARE) / others
    return min(max_false_block * share, 2 * PASS_ALPHA)


def thinned(units: Indices, draws: Floats, rounding: Floats) -> Mask:
    """Which rows to keep so that the typical input counts once, and every input keeps its share of the traffic.

    A log in which most inputs come ten times, as from retries, holds no more evidence than a tenth of it.

    Args:
        units: For each row, the number of its input or cluster.
        draws: For each row, a uniform random number.
        rounding: For each unit, a uniform random number.
    """
    sizes = np.bincount(units)
    kept = np.floor(sizes / np.quantile(sizes[sizes > 0], 0.5, method="lower") + rounding[: len(sizes)])
    by_unit = np.lexsort((draws, units))
    rank = np.empty(len(units), np.intp)
    rank[by_unit] = np.arange(len(units)) - (np.cumsum(sizes) - sizes)[units[by_unit]]
    return np.asarray(rank < kept[units])


def judge_weights(inputs: Indices, audited: Mask, audit: float) -> Floats:
    """For each row, the weight `w` in its estimate `predicted + w * (true - predicted)`, which has no bias.

    Each row is audited by itself, with the chance `audit`. Once an input has been audited, its later rows use the
    person's label alone. So one wrong verdict of the judge is never taken for many independent ones.
    """
    places = np.arange(len(inputs))
    first_audit = np.full(inputs.max(initial=0) + 1, len(inputs))
    np.minimum.at(first_audit, inputs[audited], places[audited])
    return np.where(places > first_audit[inputs], 1.0, audited / audit)


def span_of(audit: float | None) -> float:
    """No estimate of a gain is further from 0 than this."""
    return 1.0 if audit is None else 2 / audit - 1


@dataclass(frozen=True)
class Proof:
    """One metric in one slice. Each visited row's gain is known to lie between `worst` and `best`.

    `open` marks the rows that a label would settle. The pass is tested on the worst case and the block on the best,
    so a label that is missing, skipped or late can only delay the verdict.
    """

    worst: Floats
    best: Floats
    open: Mask
    max_drop: float
    alpha: float
    span: float = 1.0

    @cached_property
    def settled(self) -> int:
        """The number of rows before the first that waits for a label. They are a random sample."""
        return int(self.open.argmax()) if self.open.any() else len(self.open)

    @cached_property
    def delta(self) -> float | None:
        """The mean gain in the settled rows, with an unknown one at its worst."""
        return float(np.clip(self.worst[: self.settled].mean(), -1, 1)) if self.settled else None

    @cached_property
    def _gain(self) -> Bet:
        return Bet(self.worst, -self.span)

    @cached_property
    def _loss(self) -> Bet:
        return Bet(-self.best, -self.span)

    @property
    def p_drop(self) -> float:
        """The p-value of a drop of any size."""
        return self._loss.p(0.0)

    def fell(self, drop: float, alpha: float) -> bool:
        """Whether a drop of more than `drop` is shown."""
        return self._loss.p(drop) <= alpha

    def verdict(self, complete: bool) -> Literal["pass", "block"] | None:
        """Once the traffic is `complete`, a drop that is shown blocks if its estimate is too large, as in a gate."""
        if self.fell(self.max_drop, self.alpha):
            return "block"
        # Later labels that contradict an early pass withdraw it.
        too_low = self.settled > 0 and self.best[: self.settled].mean() < -self.max_drop
        if not too_low and self._gain.p(-self.max_drop) <= PASS_ALPHA:
            return "pass"
        return (
            "block"
            if complete and too_low and not self.open.any() and self.fell(0.0, min(self.alpha, PASS_ALPHA))
            else None
        )

    def interval(self) -> tuple[float, float]:
        """A 95% interval for the mean gain, which holds at every look at once."""
        lo, hi = sorted([self._gain.lower_bound(PASS_ALPHA), -self._loss.lower_bound(PASS_ALPHA)])
        if self.delta is not None and not self.open.any():
            lo, hi = min(lo, self.delta), max(hi, self.delta)
        return max(lo, -1.0), min(hi, 1.0)

    def rows_needed(self) -> int | None:
        """About how many rows beyond the settled ones a verdict takes: the median over the gains that are plausible."""
        differ = (self.worst != 0) | (self.best != 0)
        rate = (differ.sum() + 0.5) / (len(differ) + 1)
        worst, best = self.worst[: self.settled], self.best[: self.settled]
        # A few imagined wins and losses keep the first labels from swinging the estimate.
        seen = np.concatenate([worst[differ[: self.settled]], [-1.0, 1.0] * 8])
        values, counts = np.unique(seen.round(2), return_counts=True)
        needs = []
        for z in _PLAUSIBLE:
            tilted = counts * np.exp(z * values / (seen.std() * np.sqrt(len(seen))))
            draws, shares = np.append(values, 0.0), np.append(rate * tilted / tilted.sum(), 1 - rate)
            to_pass = draws_needed(draws, shares, -self.max_drop, PASS_ALPHA, -self.span, worst)
            to_block = draws_needed(-draws, shares, self.max_drop, self.alpha, -self.span, -best)
            needs.append(min(to_pass or np.inf, to_block or np.inf))
        return int(middle) if np.isfinite(middle := np.median(needs)) else None
