"""Exact tests, and corrections for multiple comparisons."""

from collections.abc import Sequence
from math import erfc, exp, lgamma, log, sqrt

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def normal_tail(z: float) -> float:
    return erfc(z / sqrt(2)) / 2


def sign_test(worse: int, better: int) -> float:
    """The exact chance of at least this many losses among the changes, if each were a coin toss."""
    if not worse:
        return 1.0
    if worse <= better:
        return 1 - sign_test(better + 1, worse - 1)
    n = worse + better
    further = np.arange(worse, n)
    return exp(_log_choose(n, worse) - n * log(2)) * (1 + float(np.cumprod((n - further) / (further + 1)).sum()))


def mcnemar(worse: int, better: int) -> float:
    """McNemar's exact two-sided p-value."""
    return min(1.0, 2 * sign_test(max(worse, better), min(worse, better)))


def log_enrichment_p(hits: int, size: int, marked: int, total: int) -> float:
    """The log of Fisher's one-sided p-value: `hits` or more of the `marked` in a group of `size` out of `total`.

    It is 0 for a group that holds no more than its share.
    """
    if hits * total <= size * marked:
        return 0.0
    first = _log_choose(marked, hits) + _log_choose(total - marked, size - hits) - _log_choose(total, size)
    k = np.arange(hits, min(size, marked), dtype=float)
    ratios = (marked - k) * (size - k) / ((k + 1) * (total - marked - size + k + 1))
    return first + log(1 + np.cumprod(ratios).sum())


def holm(p_values: Sequence[float] | Floats) -> Floats:
    """Adjusted p-values that control the family-wise error rate."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p)
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def benjamini_hochberg(p_values: Sequence[float]) -> Floats:
    """Adjusted p-values that control the false discovery rate."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(-p)
    adjusted = np.empty_like(p)
    adjusted[order] = np.minimum.accumulate(p[order] * len(p) / np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)
