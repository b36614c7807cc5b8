"""Rows: the verdict on each metric and slice of a pair, corrected for their number."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.gating.pairs import Column, Pair
from slmgate.records import Run
from slmgate.results.decision import Row, Verdict
from slmgate.stats.paired import DECIMALS, Method, design_effect, estimate, signs
from slmgate.stats.significance import Floats, benjamini_hochberg, holm, mcnemar, sign_test

COLLAPSE_P = 0.01
FALSE_DISCOVERY_RATE = 0.05


class Finding(NamedTuple):
    """A row, with what the rules need beyond it.

    `drop`, `sign_p` and `p_drop` take every missing score in the candidate's favour; `worst` takes it against.
    """

    pair: Pair
    row: Row
    drop: float = 0.0
    worst: float = -1.0
    sign_p: float = 1.0
    p_drop: float = 1.0
    p_gain: float = 1.0
    churn: float = 0.0
    effect: float = 1.0

    @property
    def collapsed(self) -> bool:
        return self.row.verdict == "underpowered" and self.sign_p < COLLAPSE_P and self.drop > self.row.max_drop

    @property
    def fell(self) -> bool:
        """Whether a drop is shown, whatever its size."""
        return self.collapsed or self.row.verdict in ("regressed", "minor-regression")


def paired_row(baseline: Run, candidate: Run, metric: str, slice: str, policy: Policy) -> Row:
    """One row by itself, with no correction. A metric or slice that the runs lack gives a row of no examples."""
    pair = Pair(baseline, candidate, policy)
    known = metric in pair.columns and slice in pair.slices
    return _finding(pair, metric, slice, _method(pair, metric)).row if known else _blank_row(pair, metric, slice, 0)


def findings(pairs: Sequence[Pair], final_share: float = 1.0) -> list[Finding]:
    """Every row of every pair. `final_share` is the part of `max_false_block` that stopping early has not spent."""
    found = [finding for pair in pairs for finding in _findings_of(pair)]
    families = defaultdict(list)
    for place, finding in enumerate(found):
        families[None if finding.row.critical else finding.row.metric].append(place)
    for metric, places in families.items():
        family = [found[place] for place in places]
        survivors = _survive_discovery(family) if metric else _survive_holm(family, final_share)
        for place, finding, survives in zip(places, family, survivors, strict=True):
            if not survives and (finding.fell or (metric and finding.row.verdict == "improved")):
                found[place] = finding._replace(row=replace(finding.row, marginal=True))
    return found


def verdict(n: int, drop: float, lo: float, hi: float, max_drop: float, min_slice: int) -> Verdict:
    """The interval is that of the gain: a loss is negative, also for a metric of which less is better."""
    if n < min_slice:
        return "underpowered"
    if lo > 0:
        return "improved"
    if hi < 0:
        return "regressed" if drop > max_drop else "minor-regression"
    return "possible-regression" if lo < -max_drop else "no-significant-change"


def churn_of(gains: Floats) -> float:
    """The share of examples that change. Graded scores count as flips of 0/1 scores with the same spread."""
    return float(gains @ gains) / len(gains)


def _survive_holm(family: list[Finding], share: float) -> list[bool]:
    bounds = [finding.pair.policy.max_false_block for finding in family]
    adjusted = holm([finding.p_drop for finding in family])
    return [bound == 1 or p <= bound * share for p, bound in zip(adjusted, bounds, strict=True)]


def _survive_discovery(family: list[Finding]) -> list[bool]:
    adjusted = benjamini_hochberg([2 * min(finding.p_drop, finding.p_gain) for finding in family])
    return [p <= FALSE_DISCOVERY_RATE for p in adjusted]


def _findings_of(pair: Pair) -> Iterator[Finding]:
    for metric, column in pair.columns.items():
        method = _method(pair, metric)
        for name, places in pair.slices.items():
            if column.applies[places].any():
                yield _finding(pair, metric, name, method)


def _method(pair: Pair, metric: str) -> Method:
    if pair.policy.method == "bootstrap":
        return "bootstrap"
    return "tango" if pair.columns[metric].binary else "padded"


def _blank_row(pair: Pair, metric: str, slice: str, n: int) -> Row:
    policy = pair.policy
    return Row(
        task=pair.task,
        metric=metric,
        slice=slice,
        n=n,
        baseline=None,
        candidate=None,
        delta=None,
        lo=None,
        hi=None,
        p=None,
        worse=0,
        better=0,
        verdict="underpowered",
        critical=pair.role == "task" and policy.gates(metric) and policy.is_critical(slice),
        marginal=False,
        max_drop=policy.bounds(slice)[0],
        missing=n,
        lower_is_better=policy.sign(metric) < 0,
        canary=pair.role == "canary",
    )


def _finding(pair: Pair, metric: str, slice: str, method: Method) -> Finding:
    whole, places = pair.columns[metric], pair.slices[slice]
    column = whole.at(places)
    row = _with_means(_blank_row(pair, metric, slice, len(column.applies)), column)
    if row.delta is None:
        return Finding(pair, row)
    clusters = pair.clusters_at(places[whole.applies[places]])
    best_case = column.gains(missing=1)
    best = estimate(best_case, method, pair.policy.seed, clusters)
    worst = estimate(column.gains(missing=0), method, pair.policy.seed, clusters) if row.missing else best
    drop = round(-float(best_case.mean()), DECIMALS)
    sign_p = sign_test(*signs(best_case, clusters))
    judged = verdict(row.n, drop, worst.lo, best.hi, *pair.policy.bounds(slice))
    p_drop = sign_p if judged == "underpowered" else best.p_drop
    lo, hi = (worst.lo, best.hi) if column.sign > 0 else (-best.hi, -worst.lo)
    known = np.nan_to_num(column.gains())
    row = replace(row, lo=lo, hi=hi, p=p_drop, mcnemar_p=mcnemar(*signs(known, clusters)), verdict=judged)
    return Finding(
        pair, row, drop, worst.lo, sign_p, p_drop, worst.p_gain, churn_of(known), design_effect(known, clusters)
    )


def _with_means(row: Row, column: Column) -> Row:
    gains = column.gains()
    paired = ~np.isnan(gains)
    if not paired.any():
        return row
    return replace(
        row,
        baseline=float(column.baseline[paired].mean()),
        candidate=float(column.candidate[paired].mean()),
        delta=round(column.sign * float(gains[paired].mean()), DECIMALS) + 0.0,  # Adding zero turns -0.0 into 0.0.
        worse=int(np.sum(gains < 0)),
        better=int(np.sum(gains > 0)),
        missing=int(np.sum(~paired)),
    )
