"""The lowest value that a metric may have. Valid JSON has a floor even if nobody chose one."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from slmgate.checks.drop import proof_findings
from slmgate.config.policy import Policy
from slmgate.gating.budget import alpha
from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import DEFAULT_FLOOR, Column, Comparison
from slmgate.gating.findings import Finding, failed, met, unsettled, warning
from slmgate.gating.rows import blank_row, tested
from slmgate.gating.scope import Release
from slmgate.gating.sequential import Watch
from slmgate.records import OVERALL
from slmgate.results.checklist import Requirement
from slmgate.stats.intervals import wilson
from slmgate.stats.paired import DECIMALS
from slmgate.stats.significance import Floats
from slmgate.wording import movement, points


class Floors(Check):
    """A pattern in `floors`, such as `recall.*`, is one requirement. Each metric that misses it is another."""

    name = "floor"
    met_when = (
        "The candidate's overall value reaches each of the policy's `floors`. Without one for valid JSON, that has a "
        "floor of 0.99, which fails only on a shown shortfall that the baseline does not have. If both sides are "
        "below it, they are compared on that metric, and `promote` asks you to choose a floor."
    )
    rules = {
        "floor": Rule(
            "Fails: the candidate misses a floor. It is open if a drop to below the default floor may be chance.",
            "Read the outputs that fail this metric, then fix the model or its prompt.",
        ),
        "no-floor": Rule(
            "Warns: both sides are below the default floor.", "Choose a floor for this metric in `gate.floors`."
        ),
    }

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        for scope in release.tasks:
            named = {
                m: floor
                for m, floor in scope.floors.items()
                if m in scope.policy.floors or not scope.policy.sets_floor(m)
            }
            patterns = {p: floor for p, floor in scope.policy.floors.items() if "*" in p and scope.has_metric(p)}
            yield from (cls.requirement(scope.task, m, OVERALL, bound=floor) for m, floor in (named | patterns).items())

    @classmethod
    def reinstate(cls, policy: Policy, requirement: Requirement) -> Policy:
        metric, floor = requirement.metric or "", requirement.bound
        if floor in (None, DEFAULT_FLOOR) and metric.endswith("_valid"):
            return policy
        return (
            policy
            if floor is None or policy.sets_floor(metric)
            else replace(policy, floors=policy.floors | {metric: floor})
        )

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        for one in self.evidence.comparisons:
            if one.role == "task":
                yield from (self.requirement(one.task, m, OVERALL, bound=floor) for m, floor in one.floors.items())

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        comparison, metric = self.evidence.comparison(requirement.task), requirement.metric or ""
        if comparison is None or metric in comparison.uncalibrated:
            return
        if watch := comparison.watch:
            if not comparison.labelled:
                yield from _sequential(comparison, watch, metric)
        elif "*" in metric:
            yield met(0.0)
        elif (floor := comparison.floors.get(metric)) is None:
            if requirement.bound is not None:
                yield unsettled("missing-scores", f"no example has the metric {metric}, which has a floor.")
        elif value := comparison.corpus_values.get(metric):
            sign = comparison.policy.sign(metric)
            best = value.measured.candidate + sign * value.leeway
            yield _against(metric, floor, sign, best, value.measured.baseline, bool(value.missing))
        elif metric in comparison.columns:
            yield from _on_values(comparison, metric, floor, comparison.columns[metric].at(comparison.slices[OVERALL]))


def _on_values(comparison: Comparison, metric: str, floor: float, column: Column) -> Iterator[Finding]:
    old, new = (_best_mean(values, column.sign) for values in (column.baseline, column.candidate))
    n, is_chosen = len(column.candidate), comparison.policy.sets_floor(metric)
    proved = column.sign > 0 and wilson(new * n, n)[0] >= floor
    if is_chosen:
        baseline = None if np.isnan(column.baseline).all() else float(np.nanmean(column.baseline))
        yield _against(metric, floor, column.sign, new, baseline, bool(np.isnan(column.candidate).any()))._replace(
            proved=proved
        )
        return
    if wilson(new * n, n)[1] >= floor:
        yield met(0.0, proved=proved)
        return

    blank = blank_row(comparison, metric, OVERALL, n)
    clusters = comparison.clusters_at(comparison.slices[OVERALL]) if comparison.labelled else None
    result = tested(
        comparison,
        blank,
        column,
        clusters if clusters is not None and len(clusters) == n else None,
        "tango" if column.binary else "padded",
    )
    both_below = wilson(old * n, n)[1] < floor
    if result.fell and (result.drop > blank.max_drop or not both_below):
        message = f"{movement(result.row)}, to {new:.2%}, below its floor of {floor:.2%}."
        if result.p_drop <= alpha(comparison.policy, "floors"):
            yield failed("floor", message, floor - new)
        else:
            yield unsettled("floor", f"{message} That may be chance, and more examples would tell.", floor - new)
    elif result.drop > 0 and not result.rules_out(limit := comparison.policy.unproven_limit(OVERALL)):
        message = (
            f"{metric} is {new:.2%}, below its floor of {floor:.2%}, and cannot rule out a drop of {points(limit)}."
        )
        yield unsettled("unproven", message, floor - new)
    else:
        yield from _choose_a_floor(metric, old, new)


def _choose_a_floor(metric: str, old: float, new: float) -> Iterator[Finding]:
    yield met(0.0, final=False)
    yield warning(
        "no-floor",
        f"{metric} is {new:.1%} (the baseline has {old:.1%}), below the default floor of {DEFAULT_FLOOR:.0%}. "
        f"Before a promotion, choose its floor, as in `floors: {{{metric}: {np.floor(new * 20) / 20:g}}}`.",
    )


def _against(metric: str, floor: float, sign: int, candidate: float, baseline: float | None, hedged: bool) -> Finding:
    candidate = round(candidate, DECIMALS)
    if sign * (candidate - floor) >= 0:
        return met(0.0)
    bound = f"below its floor of {floor:.2%}" if sign > 0 else f"above its ceiling of {floor:.2%}"
    message = f"{metric} is {'at best ' if hedged else ''}{candidate:.2%}, {bound}."
    if baseline is not None:
        message += f" The baseline {'fails too, at' if sign * (baseline - floor) < 0 else 'has'} {baseline:.2%}."
    return failed("floor", message, abs(candidate - floor))


def _best_mean(values: Floats, sign: int) -> float:
    return round(float(np.nan_to_num(values, nan=float(sign > 0)).mean()), DECIMALS)


def _sequential(comparison: Comparison, watch: Watch, metric: str) -> Iterator[Finding]:
    """Once the traffic has run out, its floor is judged as a gate's is."""
    if (test := watch.find(watch.floors, metric, OVERALL)) is None:
        yield warning(
            "unchecked", f"a shadow cannot check the floor of {metric}. `slmgate gate` does, on labelled data."
        )
        return
    if not len(test.inputs):
        return
    floor, column = watch.watched.floors[metric], Column(*watch.values(metric), np.ones(len(test.inputs), bool), 1)
    old, new = (_best_mean(values, 1) for values in (column.baseline, column.candidate))
    if test.verdict == "pass":
        yield met(0.0, proved=True)
    elif test.complete or (test.verdict == "block" and watch.policy.sets_floor(metric)):
        yield from _on_values(comparison, metric, floor, column)
    elif compared := watch.find(watch.critical, metric, OVERALL):
        for finding in proof_findings(watch, compared, "floor", f"allowed below its floor of {floor:.0%}"):
            yield from _choose_a_floor(metric, old, new) if finding.level == "met" else [finding]
    elif not watch.blocked:
        yield unsettled("unproven", f"{metric} is {new:.1%} so far, which does not settle its floor of {floor:.1%}.")
