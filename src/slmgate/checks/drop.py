"""The critical rows: each task's overall score, its gated and safety metrics, and its critical slices."""

from collections.abc import Iterator

from slmgate.config.policy import Policy, matches
from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import Comparison
from slmgate.gating.findings import Finding, failed, met, note, unsettled, warning
from slmgate.gating.planning import label_advice
from slmgate.gating.rows import RowResult
from slmgate.gating.scope import Release, Scope
from slmgate.gating.sequential import RowTest, Watch
from slmgate.records import OVERALL, SCORE
from slmgate.results.checklist import Requirement
from slmgate.stats.sequential import PASS_ALPHA
from slmgate.wording import count, movement, points, subject

FEW_CLUSTERS = 20
PLAIN_DROP = 0.25
READ_THE_LOSSES = "Read the examples that got worse. Correct any label that is wrong, or else fix the model."
MORE_EXAMPLES = "Add labelled examples. If you have a log of real inputs, a shadow needs far fewer labels."
PLAN = "plan {task}"


class Drop(Check):
    """A pattern in `metrics`, such as `recall.*`, is one requirement. Each row that it fails on is another."""

    name = "drop"
    met_when = (
        "There is one requirement for `score`, each of the policy's `metrics` and each safety metric, overall and in "
        "each critical slice. It is met if no drop beyond `max_drop` is shown, and a large one is ruled out: one of "
        "`max_unproven_drop` overall, and one of `block_any_slice` in a slice or class. A slice or class under "
        "`min_slice` examples must only not collapse. A shadow, an early pass and `strict` must rule out `max_drop`."
    )
    rules = {
        "critical-regression": Rule("Fails: a critical row is `regressed`.", READ_THE_LOSSES),
        "collapse": Rule(
            "Fails: a critical row is too small for a verdict, but a sign test shows a drop beyond `max_drop` "
            "(p < 0.025 overall, and p < 0.01 in a slice).",
            READ_THE_LOSSES,
        ),
        "marginal-drop": Rule(
            "Open: a drop is shown, but does not survive the correction for many rows.", MORE_EXAMPLES, PLAN
        ),
        "unproven": Rule("Open: a row cannot rule out the drop that it must.", MORE_EXAMPLES, PLAN),
        "failed-before": Rule(
            "Open, in any check: these weights once failed it on examples that are gone, and `max_drop` is not "
            "ruled out.",
            "Put those examples back, or add others.",
        ),
        "few-clusters": Rule("Open: a row fell by 25 points or more, but has under 20 clusters.", MORE_EXAMPLES),
        "needs-labels": Rule("Open: a shadow waits for labels.", None, "view"),
        "needs-traffic": Rule("Open: a shadow's log is too short."),
        "underpowered": Rule(
            "Warns: a critical row is small, or the examples that were run leave it empty. In a shadow, an empty "
            "one is open.",
            MORE_EXAMPLES,
        ),
        "regression": Rule(
            "Warns: a row fell or may have fallen, but within its tolerance, or it is not critical.",
            "Read the examples that got worse before you ship.",
        ),
        "unchecked": Rule("Warns: a shadow cannot test a gated metric.", "Gate the model on labelled data too."),
        "thin-evidence": Rule("A note: a critical row shows no drop, but cannot rule one out."),
        "early-pass": Rule("A note: a sequential test ended the task before its last example."),
    }

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        for scope in release.tasks:
            for metric in _gated(scope):
                for slice in scope.critical_slices:
                    yield cls.requirement(scope.task, metric, slice, bound=scope.policy.bounds(slice)[0])

    @classmethod
    def reinstate(cls, policy: Policy, requirement: Requirement) -> Policy:
        metric, slice = requirement.metric or SCORE, requirement.slice or OVERALL
        return policy.adding(
            metrics=[] if policy.gates(metric) else [metric], critical=[] if policy.is_critical(slice) else [slice]
        )

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        rows = [(r.row.task, r.row.metric, r.row.slice) for r in self.evidence.results if r.row.critical]
        rows += [(one.task, t.metric, t.slice) for one in self.evidence.main if one.watch for t in one.watch.critical]
        for task, metric, slice in dict.fromkeys(rows):
            comparison = self.evidence.comparison(task)
            if comparison and slice in comparison.slices and comparison.policy.gates(metric):
                yield self.requirement(task, metric, slice, bound=comparison.policy.bounds(slice)[0])

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        comparison = self.evidence.comparison(requirement.task)
        metric, slice = requirement.metric or SCORE, requirement.slice or OVERALL
        if comparison is None or metric in comparison.uncalibrated:
            return
        if comparison.watch:
            yield from _sequential(comparison.watch, metric, slice)
        elif result := self.evidence.result(comparison.task, metric, slice):
            yield from row_findings(result)
        else:
            yield from _without_a_row(comparison, metric, slice)

    def remarks(self) -> Iterator[Finding]:
        for result in self.evidence.results:
            row, comparison = result.row, result.comparison
            # Among many classes some always fall. The check for a collapse looks at them together.
            if comparison.role != "task" or comparison.watch or row.delta is None or row.of_class:
                continue
            if row.critical and row.metric not in comparison.uncalibrated:
                continue
            if is_worrying(result) if row.metric == SCORE else row.slice == OVERALL and row.verdict == "regressed":
                yield _regression(result).on(row)


def _gated(scope: Scope) -> list[str]:
    patterns = [name for name in scope.policy.metrics if "*" in name and scope.has_metric(name)]
    single = (m for m in scope.metrics if m in scope.policy.metrics or not any(matches(m, name) for name in patterns))
    return [SCORE, *sorted(set(filter(scope.policy.gates, single)) - {SCORE}), *patterns]


def blocks(result: RowResult) -> bool:
    """Whether this `result` is a critical row with a drop beyond its tolerance that survives the correction."""
    row = result.row
    return result.regressed and row.critical and not row.marginal and row.metric not in result.comparison.uncalibrated


def row_findings(result: RowResult) -> Iterator[Finding]:
    """What the `result` of a critical row says, after a test for a fixed size."""
    row, policy, drop = result.row, result.comparison.policy, max(result.drop, 0.0)
    what, allowed = subject(row.metric, row.slice), points(row.max_drop)
    if result.regressed and not row.marginal:
        rule = "collapse" if result.collapsed else "critical-regression"
        yield failed(rule, f"{movement(row)}, beyond the {allowed} allowed.", drop)
        return
    if result.regressed:
        message = f"{movement(row)}, beyond the {allowed} allowed. Among so many rows that may be chance."
        yield unsettled("marginal-drop", f"{message} More examples would tell.", drop)
        return

    is_small, is_part = row.verdict == "underpowered", row.slice != OVERALL or row.of_class is not None
    limit = max(policy.block_any_slice or 1.0, row.max_drop) if is_part else policy.unproven_limit(OVERALL)
    if result.units < min(FEW_CLUSTERS, row.n) and drop >= max(PLAIN_DROP, row.max_drop):
        message = f"{movement(row)}, but its examples form only {count(result.units, 'cluster')}, too few for a test."
        yield unsettled("few-clusters", f"{message} Add examples from other clusters.", drop)
    elif policy.strict and not result.rules_out(row.max_drop):
        yield unsettled(
            "unproven", f"{what} cannot rule out a drop of more than {allowed}.{label_advice(result)}", drop
        )
    elif (
        limit < 1
        and not result.rules_out(limit)
        and (result.lost_half or result.lost_all or not (is_small and is_part))
    ):
        asking = "`block_any_slice`" if is_part else "`max_unproven_drop`"
        message = f"{what} cannot rule out a drop of more than {points(limit)}, which {asking} asks for."
        yield unsettled("unproven", message + label_advice(result, limit), drop)
    else:
        yield met(drop, proved=result.rules_out(row.max_drop))

    if is_worrying(result):
        yield _regression(result)
    if is_small:
        lacking = count(policy.bounds(row.slice)[1] - row.n, "more label")
        message = f"{what} has {count(row.n, 'example')}, and needs {lacking} for a verdict."
        yield warning("underpowered", message + label_advice(result))
    elif not (policy.strict or row.missing or is_worrying(result) or result.rules_out(row.max_drop)):
        yield note("thin-evidence", f"{what} cannot rule out a drop of more than {allowed}.{label_advice(result)}")


def is_worrying(result: RowResult) -> bool:
    """Whether the `result` fell, or went down and may have fallen beyond its tolerance."""
    row = result.row
    went_down = (row.delta or 0) * (-1 if row.lower_is_better else 1) < 0
    return result.fell or (row.verdict == "possible-regression" and went_down)


def _regression(result: RowResult) -> Finding:
    row = result.row
    if row.marginal:
        ending = ", which may be chance among so many rows."
    elif row.verdict == "minor-regression":
        ending = f", within the {points(row.max_drop)} allowed."
    elif row.verdict == "possible-regression":
        ending = f", which may be chance or more than the {points(row.max_drop)} allowed.{label_advice(result)}"
    else:
        ending = "." if row.critical else ", but this row is not critical."
    return warning("regression", movement(row) + ending)


def _without_a_row(comparison: Comparison, metric: str, slice: str) -> Iterator[Finding]:
    has_metric = any(matches(name, metric) for name in (*comparison.columns, *comparison.corpus_values))
    if slice not in comparison.slices:
        message = f"the critical slice {slice} has no example among those that were run."
        if metric == SCORE:
            yield warning("underpowered", message)
        if metric == SCORE and comparison.policy.strict:
            yield unsettled("unproven", message)
    elif metric == SCORE:
        return  # No example has a score on both sides, which the check of fairness says.
    elif has_metric:
        yield met(0.0)  # Each row of a pattern answers for itself, and a metric may apply to no example of a slice.
    elif slice == OVERALL:
        yield unsettled("missing-scores", f"no example has the gated metric {metric} on both sides.")


def _sequential(watch: Watch, metric: str, slice: str) -> Iterator[Finding]:
    if test := watch.find(watch.critical, metric, slice):
        yield from proof_findings(watch, test, "critical-regression", "allowed")
    elif watch.blocked:
        return
    elif slice not in watch.watched.slices:
        message = f"the traffic has no row in the critical slice {slice}, so nothing is proved for it."
        patterns = [pattern for pattern in watch.policy.critical if matches(slice, pattern)]
        if any(matches(name, pattern) for name in watch.watched.slices for pattern in patterns):
            yield warning("underpowered", message)
        else:
            yield unsettled("underpowered", f"{message} Name its column with --slice, or take it out of `critical`.")
    elif any(matches(known, metric) for known in watch.watched.metrics):
        yield met(0.0, proved=True)
    elif slice == OVERALL:
        yield warning("unchecked", f"a shadow cannot check {metric}. `slmgate gate` does, on labelled data.")


def proof_findings(watch: Watch, test: RowTest, rule: str, allowed: str) -> Iterator[Finding]:
    """What a sequential `test` of a `watch` says. A failure has this `rule`, and ends with the word `allowed`."""
    proof, drop = test.proof, max(test.drop, 0.0)
    if test.verdict is None:
        if not watch.blocked and (shortfall := watch.shortfall(test)):
            yield shortfall._replace(amount=drop)
        return
    if test.verdict == "pass":
        yield met(drop, proved=test.purpose == "critical")
    if test.verdict == "block" or (test.purpose == "critical" and proof.fell(0.0, PASS_ALPHA)):
        lo, hi = proof.interval()
        moved = (
            f"{subject(test.metric, test.slice)} is worse, as a sequential test showed after {len(test.inputs):,} of "
            f"{count(len(test.order), 'row')} (95% interval {100 * lo:+.1f} to {100 * hi:+.1f} points)"
        )
        if test.verdict == "block":
            yield failed(rule, f"{moved}, beyond the {points(proof.max_drop)} {allowed}.", drop)
        else:
            yield warning("regression", f"{moved}, within the {points(proof.max_drop)} {allowed}.")
