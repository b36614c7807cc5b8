"""The rules that look at one row."""

from collections.abc import Iterator

from slmgate.gating.rows import Finding
from slmgate.gating.wording import count, movement, points, subject
from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Level, Reason, Row
from slmgate.stats.power import examples_to_rule_out

SMOKE_DROP = 0.25
SMOKE_P = 0.05


def row_reasons(finding: Finding) -> Iterator[Reason]:
    row, pair = finding.row, finding.pair
    if row.delta is None:
        return
    if pair.role == "smoke":
        yield from _smoke(finding)
    elif pair.role == "canary":
        if row.metric == SCORE and _worrying(finding):
            yield _reason("warn", "canary", row, f"{movement(row)}.")
    elif _blocks(finding):
        rule = "collapse" if finding.collapsed else "critical-regression"
        yield _reason("block", rule, row, f"{movement(row)}, beyond the {points(row.max_drop)} allowed.")
    else:
        yield from _regression(finding)
        yield from _thin_evidence(finding)


def labels_to_rule_out(n: int, max_drop: float, churn: float, effect: float) -> int | None:
    """How many more labels a slice needs to show that an equal model is within `max_drop`."""
    needed = examples_to_rule_out(max_drop, churn)
    return needed and max(round(needed * effect) - n, 0)


def _smoke(finding: Finding) -> Iterator[Reason]:
    row = finding.row
    broken = (row.metric, row.slice) == (SCORE, OVERALL) and finding.drop >= SMOKE_DROP and finding.sign_p < SMOKE_P
    if broken and SCORE not in finding.pair.uncalibrated:
        advice = "The model is broken at a basic level: check its chat template, tokenizer and build."
        yield _reason("block", "smoke", row, f"{movement(row)}. {advice}")


def _blocks(finding: Finding) -> bool:
    row = finding.row
    shown = (row.verdict == "regressed" or finding.collapsed) and not row.marginal
    return shown and row.critical and row.metric not in finding.pair.uncalibrated


def _worrying(finding: Finding) -> bool:
    row = finding.row
    down = (row.delta or 0) * (-1 if row.lower_is_better else 1) < 0
    return finding.fell or (row.verdict == "possible-regression" and down)


def _regression(finding: Finding) -> Iterator[Reason]:
    row = finding.row
    watched = row.metric == SCORE or row.critical
    if not (_worrying(finding) if watched else row.slice == OVERALL and row.verdict == "regressed"):
        return
    if row.marginal:
        ending = ", which may be chance among so many rows."
    elif row.verdict == "minor-regression":
        ending = f", within the {points(row.max_drop)} allowed."
    elif row.verdict == "possible-regression":
        ending = f", which may be chance or more than the {points(row.max_drop)} allowed.{_more_labels(finding)}"
    else:
        ending = "." if row.critical else ", but this row is not critical."
    yield _reason("warn", "regression", row, movement(row) + ending)


def _thin_evidence(finding: Finding) -> Iterator[Reason]:
    row, policy = finding.row, finding.pair.policy
    if not row.critical:
        return
    what = subject(row.task, row.metric, row.slice)
    small = row.verdict == "underpowered"
    if small:
        least = policy.bounds(row.slice)[1]
        lack = f"has {count(row.n, 'example')}, and needs {count(least - row.n, 'more label')} for a verdict"
        yield _reason("warn", "underpowered", row, f"{what} {lack}.{_more_labels(finding)}")
    # A plain bootstrap of a few equal scores has no width, which proves nothing.
    if finding.worst < -row.max_drop or (small and row.lo == row.hi):
        doubt = f"{what} cannot rule out a drop of more than {points(row.max_drop)}.{_more_labels(finding)}"
        if policy.strict:
            yield _reason("inconclusive", "unproven", row, doubt)
        elif not (small or row.missing or _worrying(finding)):
            yield _reason("note", "thin-evidence", row, doubt)


def _more_labels(finding: Finding) -> str:
    row = finding.row
    more = labels_to_rule_out(row.n, row.max_drop, finding.churn, finding.effect)
    return f" Ruling out {points(row.max_drop)} takes about {count(more, 'more label')}." if more else ""


def _reason(level: Level, rule: str, row: Row, message: str) -> Reason:
    return Reason(level=level, rule=rule, task=row.task, metric=row.metric, slice=row.slice, message=message)
