"""Rows: the verdict on each metric and slice of a comparison, on all tasks together, and between several models."""

from collections.abc import Hashable, Iterator, Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.data.variants import originals
from slmgate.gating.comparison import Column, Comparison
from slmgate.gating.corpus import Definition, Value
from slmgate.gating.sequential import Mask
from slmgate.records import OVERALL, SCORE, Run, digest
from slmgate.results.decision import Rank, Row, Verdict
from slmgate.stats.intervals import Z, wilson
from slmgate.stats.paired import DECIMALS, Indices, Method, design_effect, estimate, link, signs
from slmgate.stats.significance import Floats, mcnemar, sign_test

COLLAPSE_P = 0.01
FEWEST_TO_COLLAPSE, FEWEST_LOST = 5, 3
SIGNIFICANT = 0.025  # One side of a 95% interval.


class RowResult(NamedTuple):
    """A row, with the extra values that the rules need.

    `drop`, `sign_p` and `p_drop` count missing scores in the candidate's favour. `worst` counts them against it.
    `units` counts the independent examples or clusters, and `effect` is the design effect of the clusters.
    """

    comparison: Comparison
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

    @property
    def lost_half(self) -> bool:
        """Whether it lost half of its score or more, on too many examples to pass over."""
        row = self.row
        before = row.baseline or 0.0
        score = 1 - before if row.lower_is_better else before
        return row.n >= FEWEST_TO_COLLAPSE and row.worse - row.better >= FEWEST_LOST and 2 * self.drop >= score

    @property
    def lost_all(self) -> bool:
        """Whether it has several examples, and went from the best score to the worst."""
        return self.row.n > 1 and self.drop >= 1

    def rules_out(self, drop: float) -> bool:
        """Whether the interval excludes a larger drop. A plain bootstrap of a few equal scores proves nothing."""
        return self.worst >= -drop and not (self.row.verdict == "underpowered" and self.row.lo == self.row.hi)

    @property
    def fell(self) -> bool:
        """Whether there is a significant drop of any size."""
        return self.collapsed or self.row.verdict in ("regressed", "minor-regression")


def paired_row(baseline: Run, candidate: Run, metric: str, slice: str, policy: Policy) -> Row:
    """One row by itself, with no correction. A metric or slice that the runs lack gives a row of no examples."""
    comparison = Comparison(baseline, candidate, policy)
    known = metric in comparison.columns and slice in comparison.slices
    return row_result(comparison, metric, slice).row if known else blank_row(comparison, metric, slice, 0)


def row_results(comparisons: Sequence[Comparison]) -> list[RowResult]:
    """Every row of every comparison, each tested by itself."""
    return [result for comparison in comparisons for result in _results_of(comparison)]


def row_result(comparison: Comparison, metric: str, slice: str, among: Mask | None = None) -> RowResult:
    """One row of a `comparison`, with no correction. With `among`, only those of its examples count."""
    return _result(comparison, metric, slice, _method(comparison, metric), among)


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


def _results_of(comparison: Comparison) -> Iterator[RowResult]:
    for metric, column in comparison.columns.items():
        method = _method(comparison, metric)
        for name, places in comparison.slices.items():
            if _has_row(comparison, metric, name) and column.applies[places].any():
                yield _result(comparison, metric, name, method)
    for name in comparison.slices if comparison.corpus.definitions else ():
        values = _corpus_values(comparison, name)
        yield from (
            _corpus_result(comparison, name, value) for value in values if _has_row(comparison, value.metric, name)
        )


def _corpus_values(comparison: Comparison, slice: str) -> Iterator[Value]:
    """A row for each class in each slice would bury the rest, so a slice has those only where they can block."""
    if slice == OVERALL:
        yield from comparison.corpus_values.values()
        return
    gated = [
        metric
        for metric in comparison.corpus_values
        if comparison.policy.gates(metric) and comparison.policy.is_critical(slice)
    ]

    def wanted(definition: Definition) -> bool:
        return not definition.by_class or any(map(definition.gives, gated))

    values = comparison.corpus.values(comparison.slices[slice], wanted)
    yield from (value for value in values if value.measured.of_class is None or value.metric in gated)


def _corpus_result(comparison: Comparison, slice: str, value: Value) -> RowResult:
    measured, sign = value.measured, comparison.policy.sign(value.metric)
    blank = blank_row(comparison, value.metric, slice, measured.n + value.missing)
    delta = round(measured.candidate - measured.baseline, DECIMALS) + 0.0
    best, worst = measured.estimate(sign, value.leeway), measured.estimate(sign, -value.leeway)
    drop = round(-sign * delta - value.leeway, DECIMALS)
    sign_p = sign_test(
        worse := measured.worse if sign > 0 else measured.better, measured.changed - worse + value.missing
    )
    judged = verdict(blank.n, drop, worst.lo, best.hi, *comparison.policy.bounds(slice))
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
    return RowResult(comparison, row, drop, worst.lo, sign_p, p_drop, worst.p_gain, churn, units=measured.units)


def _has_row(comparison: Comparison, metric: str, slice: str) -> bool:
    return metric == SCORE and slice != OVERALL if comparison.role == "probe" else comparison.role != "incidents"


def _method(comparison: Comparison, metric: str) -> Method:
    if comparison.policy.method == "bootstrap":
        return "bootstrap"
    return "tango" if comparison.columns[metric].binary else "padded"


def blank_row(comparison: Comparison, metric: str, slice: str, n: int) -> Row:
    policy = comparison.policy
    return Row(
        task=comparison.task,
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
        critical=comparison.role in ("task", "probe") and policy.gates(metric) and policy.is_critical(slice),
        marginal=False,
        max_drop=policy.bounds(slice)[0],
        missing=n,
        lower_is_better=policy.sign(metric) < 0,
        canary=comparison.role == "canary",
    )


def _result(comparison: Comparison, metric: str, slice: str, method: Method, among: Mask | None = None) -> RowResult:
    whole, places = comparison.columns[metric], comparison.slices[slice]
    places = places if among is None else places[among[places]]
    column = whole.at(places)
    row = blank_row(comparison, metric, slice, len(column.applies))
    return tested(comparison, row, column, comparison.clusters_at(places[whole.applies[places]]), method)


def tested(comparison: Comparison, blank: Row, column: Column, clusters: Indices | None, method: Method) -> RowResult:
    """Fills in a row from the scores of its examples."""
    row = _with_means(blank, column)
    if row.delta is None:
        return RowResult(comparison, row)
    best_case = column.gains(missing=1)
    best = estimate(best_case, method, comparison.policy.seed, clusters)
    worst = estimate(column.gains(missing=0), method, comparison.policy.seed, clusters) if row.missing else best
    drop = round(-float(best_case.mean()), DECIMALS)
    sign_p = sign_test(*signs(best_case, clusters))
    judged = verdict(row.n, drop, worst.lo, best.hi, row.max_drop, comparison.policy.bounds(row.slice)[1])
    p_drop = sign_p if judged == "underpowered" else best.p_drop
    lo, hi = (worst.lo, best.hi) if column.sign > 0 else (-best.hi, -worst.lo)
    known = np.nan_to_num(column.gains())
    row = replace(row, lo=lo, hi=hi, p=p_drop, mcnemar_p=mcnemar(*signs(known, clusters)), verdict=judged)
    units = row.n if clusters is None else len(np.unique(clusters))
    effect = design_effect(known, clusters)
    return RowResult(comparison, row, drop, worst.lo, sign_p, p_drop, worst.p_gain, churn_of(known), effect, units)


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


POOLED = "all tasks"


def pooled_comparisons(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The comparisons that are pooled. There are none unless there are at least two."""
    tasks = [p for p in comparisons if p.role == "task" and p.outcomes and SCORE not in p.uncalibrated and not p.watch]
    return tasks if len(tasks) > 1 else []


def pooled_result(comparisons: Sequence[Comparison]) -> RowResult:
    """One row for all examples of these pairs. A score of which less is better is turned round."""
    columns = [comparison.columns[SCORE].at(comparison.slices[OVERALL]) for comparison in comparisons]
    baseline = np.concatenate([c.baseline if c.sign > 0 else 1 - c.baseline for c in columns])
    candidate = np.concatenate([c.candidate if c.sign > 0 else 1 - c.candidate for c in columns])
    column = Column(baseline, candidate, np.ones(len(baseline), bool), 1)
    max_drop = np.average(
        [comparison.policy.bounds(OVERALL)[0] for comparison in comparisons], weights=[len(c.applies) for c in columns]
    )
    blank = blank_row(comparisons[0], SCORE, OVERALL, len(baseline))
    blank = replace(blank, task=POOLED, max_drop=round(float(max_drop), 6), lower_is_better=False)
    method: Method = "tango" if column.binary else "padded"
    within, across = zip(*(keys for comparison in comparisons for keys in _cluster_keys(comparison)), strict=True)
    return tested(comparisons[0], blank, column, link(within, across), method)


def _cluster_keys(comparison: Comparison) -> list[tuple[Hashable | None, str | None]]:
    """For each example, its cluster in its own task, and its question, which other tasks may ask too."""
    places = comparison.slices[OVERALL]
    clusters = comparison.clusters_at(places)
    inputs = (comparison.outcomes[place][1].example.input for place in places.tolist())
    return [
        (None if clusters is None else (comparison.task, int(clusters[index])), digest(asked) if asked else None)
        for index, asked in enumerate(inputs)
    ]


def rank(runs: list[Run], policy: Policy) -> Iterator[Rank]:
    """One task's runs from best to worst. Equal scores share a rank, and a run with no score comes last."""
    scores = [np.array([o.scores[SCORE] for o in originals(run.outcomes) if SCORE in o.scores]) for run in runs]
    merits = [policy.sign(SCORE) * float(own.mean()) if len(own) else -np.inf for own in scores]
    best, *rest = sorted(range(len(runs)), key=lambda place: -merits[place])
    for place in (best, *rest):
        run, own, scored = runs[place], scores[place], isfinite(merits[place])
        lo, hi = wilson(float(own.sum()), len(own)) if scored else (None, None)
        yield Rank(
            task=run.task,
            rank=1 + sum(merit > merits[place] for merit in merits),
            model=run.model,
            run=run.id,
            score=float(own.mean()) if scored else None,
            lo=lo,
            hi=hi,
            against_best=None if place == best else paired_row(runs[best], run, SCORE, OVERALL, policy),
        )
