"""95% intervals that have a closed form, or nearly."""

from math import sqrt
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)
_HALVINGS = 45


def wilson(successes: float, n: float) -> tuple[float, float]:
    """Wilson's score interval for a rate. With no examples it is [0, 1]."""
    if not n:
        return 0.0, 1.0
    centre = (successes + Z**2 / 2) / (n + Z**2)
    half = Z * sqrt(max(successes * (n - successes), 0) / n + Z**2 / 4) / (n + Z**2)
    return (centre - half if successes > 0 else 0.0), (centre + half if successes < n else 1.0)


def tango(worse: float, better: float, n: float) -> tuple[float, float]:
    """Tango's score interval for the difference of two paired rates. The counts may be fractions."""
    return -_tango_upper(better, worse, n), _tango_upper(worse, better, n)


def _tango_upper(worse: float, better: float, n: float) -> float:
    inside, outside = (better - worse) / n, 1.0
    for _ in range(_HALVINGS):
        delta = (inside + outside) / 2
        if n * delta - (better - worse) > Z * sqrt(n * _variance_given(delta, worse, better, n)):
            outside = delta
        else:
            inside = delta
    return outside


def _variance_given(delta: float, worse: float, better: float, n: float) -> float:
    """The variance of one pair's difference, at the maximum-likelihood loss rate for a true difference of `delta`."""
    linear = (2 * n - better + worse) * delta - worse - better
    loss_rate = (sqrt(max(linear**2 + 8 * n * worse * delta * (1 - delta), 0)) - linear) / (4 * n)
    return max(2 * loss_rate + delta * (1 - delta), 0)
