"""Rows: the verdict on each metric and slice of a pair."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.gating.corpus import Definition, Value
from slmgate.gating.pairs import Column, Pair
from slmgate.records import OVERALL, SCORE, Run
from slmgate.results.decision import Row, Verdict
from slmgate.stats.intervals import Z
from slmgate.stats.paired import DECIMALS, Indices, Method, design_effect, estimate, signs
from slmgate.stats.significance import Floats, mcnemar, sign_test

COLLAPSE_P = 0.01
SIGNIFICANT = 0.025  # One side of a 95% interval.


class RowResult(NamedTuple):
    """A row, with the extra values that the rules need.

    `drop`, `sign_p` and `p_drop` count missing scores in the candidate's favour. `worst` counts them against it.
    `units` counts the independent examples or clusters, and `effect` is the design effect of the clusters.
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
    units: int = 0

    @property
    def collapsed(self) -> bool:
        """Whether a row that is too small for a verdict has still shown a drop beyond its tolerance."""
        shown = self.sign_p < collapse_level(self.row.slice)
        return self.row.verdict == "underpowered" and shown and self.drop > self.row.max_drop

    @property
    def regressed(self) -> bool:
        """Whether a drop beyond the tolerance is shown."""
        return self.collapsed or self.row.verdict == "regressed"

    def rules_out(self, drop: float) -> bool:
        """Whether the interval excludes a larger drop. A plain bootstrap of a few equal scores proves nothing."""
        return self.worst >= -drop and not (self.row.verdict == "underpowered" and self.row.lo == self.row.hi)

    @property
    def fell(self) -> bool:
        """Whether there is a significant drop of any size."""
        return self.collapsed or self.row.verdict in ("regressed", "minor-regression")


def paired_row(baseline: Run, candidate: Run, metric: str, slice: str, policy: Policy) -> Row:
    """One row by itself, with no correction. A metric or slice that the runs lack gives a row of no examples."""
    pair = Pair(baseline, candidate, policy)
    known = metric in pair.columns and slice in pair.slices
    return row_result(pair, metric, slice).row if known else blank_row(pair, metric, slice, 0)


def row_results(pairs: Sequence[Pair]) -> list[RowResult]:
    """Every row of every pair, each tested by itself."""
    return [result for pair in pairs for result in _results_of(pair)]


def row_result(pair: Pair, metric: str, slice: str) -> RowResult:
    """One row of a pair, with no correction."""
    return _result(pair, metric, slice, _method(pair, metric))


def collapse_level(slice: str) -> float:
    """The p-value under which a sign test shows a drop in a row that is too small for a verdict."""
    return SIGNIFICANT if slice == OVERALL else COLLAPSE_P


def verdict(n: int, drop: float, lo: float, hi: float, max_drop: float, min_slice: int) -> Verdict:
    """The interval is for the gain: a loss is negative, also for a metric where lower is better."""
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


def _results_of(pair: Pair) -> Iterator[RowResult]:
    for metric, column in pair.columns.items():
        method = _method(pair, metric)
        for name, places in pair.slices.items():
            if _has_row(pair, metric, name) and column.applies[places].any():
                yield _result(pair, metric, name, method)
    for name in pair.slices if pair.corpus.definitions else ():
        values = _corpus_values(pair, name)
        yield from (_corpus_result(pair, name, value) for value in values if _has_row(pair, value.metric, name))


def _corpus_values(pair: Pair, slice: str) -> Iterator[Value]:
    """A row for each class in each slice would bury the rest, so a slice has those only where they can block."""
    if slice == OVERALL:
        yield from pair.corpus_values.values()
        return
    gated = [metric for metric in pair.corpus_values if pair.policy.gates(metric) and pair.policy.is_critical(slice)]

    def wanted(definition: Definition) -> bool:
        return not definition.by_class or any(map(definition.gives, gated))

    values = pair.corpus.values(pair.slices[slice], wanted)
    yield from (value for value in values if value.measured.of_class is None or value.metric in gated)


def _corpus_result(pair: Pair, slice: str, value: Value) -> RowResult:
    measured, sign = value.measured, pair.policy.sign(value.metric)
    blank = blank_row(pair, value.metric, slice, measured.n + value.missing)
    delta = round(measured.candidate - measured.baseline, DECIMALS) + 0.0
    best, worst = measured.estimate(sign, value.leeway), measured.estimate(sign, -value.leeway)
    drop = round(-sign * delta - value.leeway, DECIMALS)
    sign_p = sign_test(
        worse := measured.worse if sign > 0 else measured.better, measured.changed - worse + value.missing
    )
    judged = verdict(blank.n, drop, worst.lo, best.hi, *pair.policy.bounds(slice))
    p_drop = sign_p if judged == "underpowered" else best.p_drop
    lo, hi = (worst.lo, best.hi) if sign > 0 else (-best.hi, -worst.lo)
    row = replace(
        blank,
        baseline=measured.baseline,
        candidate=measured.candidate,
        delta=delta,
        lo=max(lo, min(delta, -1.0)),
        hi=min(hi, max(delta, 1.0)),
        p=p_drop,
        worse=worse,
        better=measured.changed - worse,
        verdict=judged,
        missing=value.missing,
        of_class=measured.of_class,
    )
    # The flips of a 0/1 score that would give this width, from which the labels still needed are estimated.
    churn = min((measured.margin / Z) ** 2 * measured.n, 1.0)
    return RowResult(pair, row, drop, worst.lo, sign_p, p_drop, worst.p_gain, churn, units=measured.units)


def _has_row(pair: Pair, metric: str, slice: str) -> bool:
    return metric == SCORE and slice != OVERALL if pair.role == "probe" else pair.role != "incidents"


def _method(pair: Pair, metric: str) -> Method:
    if pair.policy.method == "bootstrap":
        return "bootstrap"
    return "tango" if pair.columns[metric].binary else "padded"


def blank_row(pair: Pair, metric: str, slice: str, n: int) -> Row:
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
        critical=pair.role in ("task", "probe") and policy.gates(metric) and policy.is_critical(slice),
        marginal=False,
        max_drop=policy.bounds(slice)[0],
        missing=n,
        lower_is_better=policy.sign(metric) < 0,
        canary=pair.role == "canary",
    )


def _result(pair: Pair, metric: str, slice: str, method: Method) -> RowResult:
    whole, places = pair.columns[metric], pair.slices[slice]
    column = whole.at(places)
    row = blank_row(pair, metric, slice, len(column.applies))
    return tested(pair, row, column, pair.clusters_at(places[whole.applies[places]]), method)


def tested(pair: Pair, blank: Row, column: Column, clusters: Indices | None, method: Method) -> RowResult:
    """Fills in a row from the scores of its examples."""
    row = _with_means(blank, column)
    if row.delta is None:
        return RowResult(pair, row)
    best_case = column.gains(missing=1)
    best = estimate(best_case, method, pair.policy.seed, clusters)
    worst = estimate(column.gains(missing=0), method, pair.policy.seed, clusters) if row.missing else best
    drop = round(-float(best_case.mean()), DECIMALS)
    sign_p = sign_test(*signs(best_case, clusters))
    judged = verdict(row.n, drop, worst.lo, best.hi, row.max_drop, pair.policy.bounds(row.slice)[1])
    p_drop = sign_p if judged == "underpowered" else best.p_drop
    lo, hi = (worst.lo, best.hi) if column.sign > 0 else (-best.hi, -worst.lo)
    known = np.nan_to_num(column.gains())
    row = replace(row, lo=lo, hi=hi, p=p_drop, mcnemar_p=mcnemar(*signs(known, clusters)), verdict=judged)
    units = row.n if clusters is None else len(np.unique(clusters))
    effect = design_effect(known, clusters)
    return RowResult(pair, row, drop, worst.lo, sign_p, p_drop, worst.p_gain, churn_of(known), effect, units)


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
