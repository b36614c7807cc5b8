"""The mean of paired differences, with its interval and p-values."""

from math import sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.stats.bootstrap import RESAMPLES, resampled_sums
from slmgate.stats.intervals import Z, tango
from slmgate.stats.significance import Floats, normal_tail

Method = Literal["tango", "padded", "bootstrap"]
Indices = NDArray[np.intp]

NORMAL_FROM = 2_000
DECIMALS = 12  # Differences beyond this many decimals are rounding errors.


class Estimate(NamedTuple):
    """A 95% interval, and the one-sided p-values that agree with it: `hi < 0` implies `p_drop < 0.025`."""

    lo: float
    hi: float
    p_drop: float
    p_gain: float


def estimate(differences: Floats, method: Method, seed: int = 0, clusters: Indices | None = None) -> Estimate:
    """`differences` lie in [-1, 1]; their order does not matter. `clusters` numbers each one's cluster.

    `padded` adds one difference of -1 and one of +1, so that a sample with no large change still allows for one.
    """
    n = len(differences)
    if method == "bootstrap":
        sums, sizes = _by_cluster(differences, clusters)
        order = np.lexsort((sizes, sums))
        counts = n if clusters is None else resampled_sums(sizes[order], seed)
        return percentiles(resampled_sums(sums[order], seed) / counts)
    effect = design_effect(differences, clusters)
    if method == "tango":
        return _score_estimate(np.sum(differences < 0) / effect, np.sum(differences > 0) / effect, n / effect)
    if effect > 1 or n >= NORMAL_FROM:
        return _padded_normal(differences, effect)
    return percentiles(resampled_sums(np.sort(np.append(differences, [-1, 1])), seed) / (n + 2))


def signs(differences: Floats, clusters: Indices | None = None) -> tuple[int, int]:
    """How many independent units (examples, or clusters of them) fell and rose."""
    sums = _by_cluster(differences, clusters)[0].round(DECIMALS)
    return int(np.sum(sums < 0)), int(np.sum(sums > 0))


def design_effect(differences: Floats, clusters: Indices | None) -> float:
    """The design effect: how many examples are worth one independent example, from 1 to a typical cluster's size.

    A prior of one change that affects a whole cluster keeps it high while few changes have been seen.
    """
    if clusters is None:
        return 1.0
    residuals = differences - differences.mean()
    sums, sizes = _by_cluster(residuals, clusters)
    typical_size = float(sizes @ sizes) / len(differences)
    freedom = len(sizes) - 1
    if not freedom:
        return typical_size
    measured = float(sums @ sums + typical_size) / float(residuals @ residuals + 1)
    return min(max(measured * (1 + 1 / freedom) * student_over_normal(freedom) ** 2, 1.0), typical_size)


def student_over_normal(freedom: int) -> float:
    """How much wider Student's 95% interval is than the normal one."""
    return 1 + (Z**2 + 1) / (4 * freedom) + (5 * Z**4 + 16 * Z**2 + 3) / (96 * freedom**2)


def _by_cluster(values: Floats, clusters: Indices | None) -> tuple[Floats, Floats]:
    if clusters is None:
        return values, np.ones(len(values))
    members = np.unique(clusters, return_inverse=True)[1]
    return np.bincount(members, values).astype(float), np.bincount(members).astype(float)


def _score_estimate(worse: float, better: float, n: float) -> Estimate:
    z = (worse - better) / sqrt(worse + better) if worse + better else 0.0
    return Estimate(*tango(float(worse), float(better), n), normal_tail(z), normal_tail(-z))


def _padded_normal(differences: Floats, effect: float) -> Estimate:
    n = len(differences) / effect + 2
    mean = float(differences.sum()) / effect / n
    error = sqrt(((float(differences @ differences) / effect + 2) / n - mean**2) / n)
    lo, hi = max(mean - Z * error, -1.0), min(mean + Z * error, 1.0)
    return Estimate(lo, hi, normal_tail(-mean / error), normal_tail(mean / error))


def percentiles(means: Floats) -> Estimate:
    means = np.sort(means.round(DECIMALS))
    tail = RESAMPLES // 40
    spread = float(means.std())

    def p_value(signed: Floats) -> float:
        if beyond := int(np.sum(signed >= 0)):
            return beyond / RESAMPLES
        # A p-value with a floor of 1 in 10,000 could never stay significant after correcting for a thousand rows.
        return min(1 / RESAMPLES, normal_tail(-float(signed.mean()) / spread)) if spread else 0.0

    return Estimate(float(means[tail - 1]), float(means[-tail]), p_value(means), p_value(-means))
