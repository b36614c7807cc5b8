"""The mean of paired differences, with its interval and p-values."""

from collections.abc import Hashable, Sequence
from math import sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


RESAMPLES = 10_000
_BLOCK = 128
_POOL = 2_000


def resampled_sums(values: Floats, seed: int) -> Floats:
    """The sums of resamples of `values`. With one seed, arrays of one length are resampled at the same places.

    A long resample is assembled from blocks, each picked from a separate pool. Its draws are still independent
    and uniform, but resamples share blocks, which saves four fifths of the work.
    """
    rng = np.random.default_rng(seed)
    n = len(values)

    def draw(count: int, size: int) -> Floats:
        sums: Floats = values.take(rng.integers(n, size=(count, size), dtype=np.int32)).sum(axis=1)
        return sums

    sums = np.zeros(RESAMPLES)
    for start in range(0, n, _BLOCK):
        size = min(_BLOCK, n - start)
        sums += draw(RESAMPLES, size) if n <= 2 * _BLOCK else rng.choice(draw(_POOL, size), RESAMPLES)
    return sums


def link(*keys: Sequence[Hashable | None]) -> Indices | None:
    """A cluster number for each example, or None if every example stands alone.

    Args:
        keys: Each holds one key for each example, or None. Examples that share any key are in one cluster.
    """
    parents = list(range(len(keys[0])))

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    linked = False
    for column in keys:
        first: dict[Hashable, int] = {}
        for place, key in enumerate(column):
            if key is not None and (earlier := first.setdefault(key, place)) != place:
                parents[root(place)] = root(earlier)
                linked = True
    return np.array([root(place) for place in range(len(parents))], np.intp) if linked else None
