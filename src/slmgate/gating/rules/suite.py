"""The rules that look at all rows, or at both sides as a whole."""

from collections.abc import Iterator
from statistics import fmean

from slmgate.gating.corrections import corrected, survive_holm
from slmgate.gating.pooling import pooled_pairs, pooled_result
from slmgate.gating.rules.registry import Case, row_reason, rule
from slmgate.gating.rules.rows import blocks
from slmgate.gating.wording import movement, points
from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Reason

ANY_SLICE_SHARE = 0.25


@rule
def _pooled_regression(case: Case) -> Iterator[Reason]:
    if (pooled := case.pooled) is None or not pooled.fell or pooled.row.marginal:
        return
    tasks = {pair.task for pair in pooled_pairs(case.pairs)}
    rows = [r for r in case.results if r.row.task in tasks and (r.row.metric, r.row.slice) == (SCORE, OVERALL)]
    # A task that blocks is a finding of its own, which a waiver may accept. The others are judged without it.
    if blocked := {result.row.task for result in rows if blocks(result)}:
        rest = [pair for pair in pooled_pairs(case.pairs) if pair.task not in blocked]
        again = corrected([pooled_result(rest)])[0] if len(rest) > 1 else None
        yield from _pooled_regression(case._replace(pairs=rest, pooled=again))
        return
    # One large task that did not change must not hide a drop in all the others.
    drop = max(pooled.drop, fmean(result.drop for result in rows))
    if drop > pooled.row.max_drop:
        message = (
            f"{movement(pooled.row)}. Over {len(rows)} tasks that is beyond the {points(pooled.row.max_drop)} allowed."
        )
        yield Reason(level="block", rule="pooled-regression", metric=SCORE, slice=OVERALL, message=message, amount=drop)


@rule
def _any_slice(case: Case) -> Iterator[Reason]:
    guarded = [
        result
        for result in case.results
        if result.pair.role == "task"
        and result.pair.policy.block_any_slice is not None
        and result.pair.policy.gates(result.row.metric)
        and result.row.metric not in result.pair.uncalibrated
        and result.row.slice != OVERALL
    ]
    for result, survives in zip(guarded, survive_holm(guarded, ANY_SLICE_SHARE), strict=True):
        limit = result.pair.policy.block_any_slice or 0
        if survives and result.regressed and result.drop >= limit and not blocks(result):
            message = f"{movement(result.row)}. `block_any_slice` blocks a drop of {points(limit)} in any slice."
            yield row_reason(result.row, "block", "slice-regression", message, result.drop)


@rule
def _same_run(case: Case) -> Iterator[Reason]:
    compared = [pair for pair in case.pairs if pair.role != "probe"]
    if compared and all(pair.baseline.id == pair.candidate.id for pair in compared):
        message = "The baseline and the candidate are the same run, so nothing was compared."
        yield Reason(level="warn", rule="same-run", message=message)


@rule
def _unverified(case: Case) -> Iterator[Reason]:
    for name, side in (("baseline", case.baseline), ("candidate", case.candidate)):
        if side.pinned in ("declared", "unpinned"):
            message = f"The {name}'s weights are {side.pinned}: nothing shows which model gave these answers."
            yield Reason(level="note", rule="unverified", message=message)
