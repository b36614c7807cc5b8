"""Seeded resampling."""

import numpy as np

from slmgate.stats.significance import Floats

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
