"""The rules that look at one row."""

from collections.abc import Iterator

from slmgate.gating.advice import label_advice
from slmgate.gating.rows import RowResult
from slmgate.gating.rules.registry import row_reason, row_rule
from slmgate.gating.wording import count, movement, points, subject
from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Reason

SMOKE_DROP = 0.25
SMOKE_P = 0.05
FEW_CLUSTERS = 20
PLAIN_DROP = 0.25


def blocks(result: RowResult) -> bool:
    """Whether this is a critical row with a drop beyond its tolerance that survives the correction."""
    row = result.row
    return result.regressed and row.critical and not row.marginal and row.metric not in result.pair.uncalibrated


def is_broken(result: RowResult) -> bool:
    """Whether a smoke task's row shows that the model is broken at a basic level."""
    row = result.row
    fell = (row.metric, row.slice) == (SCORE, OVERALL) and result.drop >= SMOKE_DROP and result.sign_p < SMOKE_P
    return fell and SCORE not in result.pair.uncalibrated


@row_rule("smoke")
def _smoke(result: RowResult) -> Iterator[Reason]:
    if is_broken(result):
        advice = "The model is broken at a basic level: check its chat template, tokenizer and build."
        yield row_reason(result.row, "block", "smoke", f"{movement(result.row)}. {advice}", result.drop)


@row_rule("canary")
def _canary(result: RowResult) -> Iterator[Reason]:
    row = result.row
    if result.pair.blocking and (row.metric, row.slice) == (SCORE, OVERALL) and result.regressed and not row.marginal:
        message = f"{movement(row)}, beyond the {points(row.max_drop)} that this canary allows."
        yield row_reason(row, "block", "canary", message, result.drop)
    elif row.metric == SCORE and _is_worrying(result):
        yield row_reason(row, "warn", "canary", f"{movement(row)}.")


@row_rule("task", "probe")
def _critical_regression(result: RowResult) -> Iterator[Reason]:
    if blocks(result):
        row, rule = result.row, "collapse" if result.collapsed else "critical-regression"
        yield row_reason(
            row, "block", rule, f"{movement(row)}, beyond the {points(row.max_drop)} allowed.", result.drop
        )


@row_rule("task", "probe")
def _regression(result: RowResult) -> Iterator[Reason]:
    row = result.row
    watched = row.metric == SCORE or row.critical
    if row.of_class and not row.critical:
        return  # Among many classes some always fall. The rule for a collapsed class looks at them together.
    if blocks(result) or not (_is_worrying(result) if watched else row.slice == OVERALL and row.verdict == "regressed"):
        return
    if row.marginal:
        ending = ", which may be chance among so many rows."
    elif row.verdict == "minor-regression":
        ending = f", within the {points(row.max_drop)} allowed."
    elif row.verdict == "possible-regression":
        ending = f", which may be chance or more than the {points(row.max_drop)} allowed.{label_advice(result)}"
    else:
        ending = "." if row.critical else ", but this row is not critical."
    yield row_reason(row, "warn", "regression", movement(row) + ending)


@row_rule("task")
def _thin_evidence(result: RowResult) -> Iterator[Reason]:
    row, policy = result.row, result.pair.policy
    if not row.critical or blocks(result):
        return
    what = subject(row.task, row.metric, row.slice)
    small = row.verdict == "underpowered"
    if small:
        least = policy.bounds(row.slice)[1]
        lack = f"has {count(row.n, 'example')}, and needs {count(least - row.n, 'more label')} for a verdict"
        yield row_reason(row, "warn", "underpowered", f"{what} {lack}.{label_advice(result)}")
    if not result.rules_out(row.max_drop):
        doubt = f"{what} cannot rule out a drop of more than {points(row.max_drop)}.{label_advice(result)}"
        if policy.strict:
            yield row_reason(row, "inconclusive", "unproven", doubt)
        elif not (small or row.missing or _is_worrying(result)):
            yield row_reason(row, "note", "thin-evidence", doubt)


@row_rule("task")
def _unproven_drop(result: RowResult) -> Iterator[Reason]:
    row, limit = result.row, result.pair.policy.max_unproven_drop
    if limit is None or not row.critical or row.slice != OVERALL or blocks(result) or result.rules_out(limit):
        return
    message = (
        f"{subject(row.task, row.metric, row.slice)} cannot rule out a drop of more than {points(limit)}, "
        f"which `max_unproven_drop` asks for.{label_advice(result, limit)}"
    )
    yield row_reason(row, "inconclusive", "unproven", message)


@row_rule("task")
def _few_clusters(result: RowResult) -> Iterator[Reason]:
    row = result.row
    too_few = result.units < min(FEW_CLUSTERS, row.n)
    if row.critical and too_few and result.drop >= max(PLAIN_DROP, row.max_drop) and not blocks(result):
        message = (
            f"{movement(row)}, but its examples form only {count(result.units, 'cluster')}, too few for a test. "
            "Add examples from other clusters."
        )
        yield row_reason(row, "inconclusive", "few-clusters", message)


def _is_worrying(result: RowResult) -> bool:
    row = result.row
    down = (row.delta or 0) * (-1 if row.lower_is_better else 1) < 0
    return result.fell or (row.verdict == "possible-regression" and down)
