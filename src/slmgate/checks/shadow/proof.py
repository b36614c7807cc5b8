"""The statistics that only a shadow needs: thinning a log of repeats, and correcting a judge by its audits."""

import numpy as np

from slmgate.gating.sequential import Mask
from slmgate.stats.paired import Indices
from slmgate.stats.significance import Floats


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
