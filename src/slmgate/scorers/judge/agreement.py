"""Measures a judge's verdicts against people's labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from slmgate.results.judging import Accord, Calibration, Rate
from slmgate.scorers.judge.scorer import FAIL, FIRST, PASS, SECOND, TIE, JudgeSettings, Mode
from slmgate.stats.intervals import wilson

UNREADABLE = "(unreadable)"

_DRAWS = 4000
_PRIOR_LABELS = 2.0


class Judged(NamedTuple):
    """A label with its verdicts. `swapped` is mapped back to the first order. `lengths` are the answers' lengths."""

    human: str
    verdict: str
    swapped: str | None = None
    lengths: tuple[int, ...] = ()


def measure(items: Sequence[Judged], mode: Mode | None) -> Calibration:
    """An unreadable verdict counts against the judge."""
    twice = [(item.human, item.verdict, item.swapped) for item in items if item.swapped is not None]
    consistent = _rate(given == swapped != UNREADABLE for _, given, swapped in twice)
    picks = (
        verdict == shown_first
        for _, given, swapped in twice
        for verdict, shown_first in ((given, FIRST), (swapped, SECOND))
        if verdict in (FIRST, SECOND)
    )
    return Calibration(
        **asdict(accord((item.human, item.verdict) for item in items)),
        mode=mode,
        order_consistency=consistent.rate if consistent else None,
        consistent=consistent,
        swapped=accord((human, swapped) for human, _, swapped in twice) if twice else None,
        combined=accord((human, _combined(*verdicts)) for human, *verdicts in twice) if twice else None,
        position_bias=_rate(picks),
        length_bias=_rate(_rubric_errors(items) if mode == "rubric" else _pairwise_errors(items)),
        unreadable=sum(UNREADABLE in (item.verdict, item.swapped) for item in items),
    )


def accord(pairs: Iterable[tuple[str, str]]) -> Accord:
    counts = Counter(pairs)
    labels = sorted({label for pair in counts for label in pair}, key=lambda label: (label == UNREADABLE, label))
    table = np.array([[counts[human, verdict] for verdict in labels] for human in labels], dtype=float)
    n, right = counts.total(), int(table.trace())
    lo, hi = wilson(right, n)
    kappa = kappa_lo = kappa_hi = None
    if len(labels) > 1:
        kappa = round(float(_kappa(table / n)), 12) + 0.0
        kappa_lo, kappa_hi = _interval(_kappa(_posterior(table)), kappa)
    return Accord(
        n=n,
        right=right,
        agreement=right / n,
        agreement_lo=lo,
        agreement_hi=hi,
        kappa=kappa,
        kappa_lo=kappa_lo,
        kappa_hi=kappa_hi,
        confusion={h: {v: counts[h, v] for v in labels} for h, row in zip(labels, table, strict=True) if row.any()},
    )


def refusal(calibration: Calibration, settings: JudgeSettings) -> str | None:
    """Why the judge may not gate, based on the verdicts as a gate would use them."""
    used = calibration.combined or calibration
    if used.n < settings.min_labels:
        return f"its calibration has {used.n} labels, and `min_labels` is {settings.min_labels}"
    if used.kappa is None or len(used.confusion) < 2:
        return "people gave every example of its calibration the same label, which cannot test a judge"
    if used.kappa < settings.min_kappa:
        why = f"its kappa against people's labels is {used.kappa:.2f}, and `min_kappa` is {settings.min_kappa:g}"
        if (steady := calibration.consistent) and steady.rate < 0.9:
            why += f"; swapping the answers changed its verdict on {steady.n - steady.count} of {steady.n}"
        return why
    return None


def corrected_pass_rate(
    passes: float, n: int, confusion: dict[str, dict[str, int]]
) -> tuple[float, float, float] | tuple[None, None, None]:
    """The Rogan-Gladen estimate, with an interval that includes the uncertainty of the calibration."""
    good, bad = ([confusion.get(human, {}).get(verdict, 0) for verdict in (PASS, FAIL)] for human in (PASS, FAIL))
    if not sum(good) or not sum(bad) or good[0] / sum(good) <= bad[0] / sum(bad):
        return None, None, None
    random = np.random.default_rng(0)
    # The first value of each is the measured rate; the rest are random draws around it.
    raw, hits, false_passes = (
        np.append(yes / (yes + no), random.beta(yes + 0.5, no + 0.5, _DRAWS))
        for yes, no in ((passes, n - passes), good, bad)
    )
    rates = np.clip((raw - false_passes) / np.maximum(hits - false_passes, 1e-9), 0, 1)
    return float(rates[0]), *_interval(rates[1:], float(rates[0]))


def _combined(given: str, swapped: str) -> str:
    return UNREADABLE if UNREADABLE in (given, swapped) else given if given == swapped else TIE


def _kappa(shares: NDArray[np.float64]) -> NDArray[np.float64]:
    observed = np.trace(shares, axis1=-2, axis2=-1)
    chance = (shares.sum(axis=-1) * shares.sum(axis=-2)).sum(axis=-1)
    return np.asarray((observed - chance) / (1 - chance))


def _posterior(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """A Bayesian bootstrap. Its small prior keeps perfect agreement from claiming the interval [1, 1]."""
    weights = table.ravel() + _PRIOR_LABELS / table.size
    return np.random.default_rng(0).dirichlet(weights, _DRAWS).reshape(-1, *table.shape)


def _interval(draws: NDArray[np.float64], estimate: float) -> tuple[float, float]:
    lo, hi = np.quantile(draws, [0.025, 0.975])
    return min(float(lo), estimate), max(float(hi), estimate)


def _rate(events: Iterable[bool]) -> Rate | None:
    counts = Counter(events)
    if not (n := counts.total()):
        return None
    lo, hi = wilson(counts[True], n)
    return Rate(count=counts[True], n=n, rate=counts[True] / n, lo=lo, hi=hi)


def _pairwise_errors(items: Sequence[Judged]) -> Iterator[bool]:
    """For each wrong pick, whether it was the longer answer."""
    for item in items:
        if len(set(item.lengths)) == 2:
            longer = FIRST if item.lengths[0] > item.lengths[1] else SECOND
            yield from (pick == longer for pick in {item.verdict, item.swapped} & {FIRST, SECOND} - {item.human})


def _rubric_errors(items: Sequence[Judged]) -> Iterator[bool]:
    """For each error, whether it passed a long answer or failed a short one, among those of the same label."""
    for human, wrong in ((FAIL, PASS), (PASS, FAIL)):
        alike = [item for item in items if item.human == human and item.lengths]
        median = np.median([item.lengths[0] for item in alike]) if alike else 0
        for item in alike:
            if item.verdict == wrong and item.lengths[0] != median:
                yield bool(item.lengths[0] > median) == (wrong == PASS)
