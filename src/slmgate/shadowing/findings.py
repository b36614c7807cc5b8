"""Puts into words what a shadow has shown, and what it has not."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slmgate.config.policy import matches
from slmgate.gating.wording import count, points, subject
from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Level, Reason, Row
from slmgate.shadowing.proof import block_alpha
from slmgate.shadowing.standing import Standing, Test
from slmgate.stats.sequential import PASS_ALPHA

_DOMINANT_SHARE = 0.25
_TOO_MANY_ALIKE = 20  # This many identical inputs or labels are not a coincidence.


def findings(standing: Standing, others: list[Test]) -> list[Reason]:
    """`others` are the tests of the slices that are not critical."""
    checks = (_verdicts, _undecided, _floors, _unanswered, _cut_off, _idle_labels, _unchecked, _odd_traffic)
    return [*(reason for check in checks for reason in check(standing)), *_other_slices(standing, others)]


def _reason(standing: Standing, level: Level, rule: str, message: str, **where: Any) -> Reason:
    return Reason(level=level, rule=rule, task=standing.work.task.name, message=message, **where)


def _about(standing: Standing, test: Test, level: Level, rule: str, message: str) -> Reason:
    what = subject(standing.work.task.name, test.metric, test.slice)
    amount = -(test.proof.delta or 0) if level == "block" else None
    return _reason(standing, level, rule, f"{what} {message}", metric=test.metric, slice=test.slice, amount=amount)


def _moved(row: Row) -> str:
    interval = f"95% interval {100 * (row.lo or 0):+.1f} to {100 * (row.hi or 0):+.1f} points"
    return f"is worse on the traffic ({interval}, {row.worse:,} worse and {row.better:,} better)"


def _verdicts(standing: Standing) -> Iterator[Reason]:
    for test in standing.tests:
        allowed = points(test.proof.max_drop)
        if test.verdict == "block":
            message = f"{_moved(standing.row(test))}, beyond the {allowed} allowed."
            yield _about(standing, test, "block", "critical-regression", message)
        elif test.verdict == "pass" and test.proof.fell(0.0, PASS_ALPHA):
            message = f"{_moved(standing.row(test))}, within the {allowed} allowed."
            yield _about(standing, test, "warn", "regression", message)


def _undecided(standing: Standing) -> Iterator[Reason]:
    for test, labels, rows in standing.needs() if standing.state != "block" else ():
        doubt = f"cannot rule out a drop of more than {points(test.proof.max_drop)} yet."
        unknown = int(np.sum((test.proof.worst < test.proof.best) & ~test.proof.open))
        worst = f" {count(unknown, 'skipped or failed row')} counted as losses." * bool(unknown)
        more = f"about {count(rows, 'more row')} of traffic" if rows else "more traffic"
        if test.proof.open.any():
            need = f" It needs about {count(labels, 'more label')}" if labels else " It needs more labels"
            need += f", and probably {more}." if rows else "."
            yield _about(standing, test, "inconclusive", "needs-labels", doubt + need + worst)
        elif test.complete:
            inputs = len(np.unique(test.inputs))
            need = f" With {count(inputs, 'distinct input')}, the log has too few. It takes {more}."
            yield _about(standing, test, "inconclusive", "needs-traffic", doubt + need + worst)
        else:
            message = f"{doubt} The models have not answered enough of the traffic.{worst}"
            yield _about(standing, test, "inconclusive", "unproven", message)
    policy, slices = standing.work.policy, standing.work.traffic.slices
    for pattern in policy.critical:
        if not any(matches(name, pattern) for name in slices):
            message = (
                f"The traffic has no row in the critical slice {pattern}, so nothing is proved for it. Name its column "
                "with --slice, or take it out of this task's `critical`."
            )
            yield _reason(standing, "inconclusive", "underpowered", message, slice=pattern)


def _floors(standing: Standing) -> Iterator[Reason]:
    for rates, ruled in standing.floors:
        message = (
            f"{standing.work.task.name}: {rates.metric} is {rates.candidate:.1%} in {count(rates.n, 'row')} "
            f"(the baseline: {rates.baseline:.1%})"
        )
        where = {"metric": rates.metric, "slice": OVERALL}
        if ruled == "block":
            yield _reason(
                standing,
                "block",
                "floor",
                f"{message}, under its floor of {rates.floor:.1%}.",
                amount=rates.floor - rates.candidate,
                **where,
            )
        elif ruled is None and not standing.undecided:
            message += f", which does not settle its floor of {rates.floor:.1%}."
            yield _reason(standing, "inconclusive", "unproven", message, **where)


def _unanswered(standing: Standing) -> Iterator[Reason]:
    """Two models that both give no answer agree, which proves nothing."""
    for test in (test for test in standing.tests if test.metric == SCORE and len(test.inputs)):
        numbers = np.unique(test.inputs).tolist()
        for side, name in enumerate(("baseline", "candidate")):
            replies = [standing.visit.replies[number][side] for number in numbers]
            failed = [reply.generation.error for reply in replies if reply.generation.failed]
            if failed and test.slice == OVERALL:
                level: Level = "inconclusive" if 2 * len(failed) > len(replies) else "note"
                message = (
                    f"The {name} has no output for {len(failed):,} of {count(len(replies), 'input')}: {failed[0]}."
                )
                yield _reason(standing, level, "missing-scores", f"{message} They count against the candidate.")
            blank = sum(reply.form in (None, "") and not reply.generation.failed for reply in replies)
            if 2 * blank > len(replies) and (name == "candidate" or standing.state == "pass"):
                message = (
                    f"was not evaluated: the scorer finds no answer in {blank:,} of the {name}'s "
                    f"{count(len(replies), 'output')}. Check the prompt, the scorer and the token and context limits."
                )
                yield _about(standing, test, "inconclusive", "not-evaluated", message)
                if test.slice == OVERALL:
                    return


def _cut_off(standing: Standing) -> Iterator[Reason]:
    """Answers that were cut may agree only because their ends are missing."""
    visit = standing.visit
    same = [both for number, both in visit.replies.items() if not visit.differs[number]]
    if cut := sum(all(reply.generation.finish_reason == "length" for reply in both) for both in same):
        message = f"The token limit cut both outputs in {cut:,} of the {count(len(same), 'input')} on which they agree."
        level: Level = "warn" if cut > standing.tests[0].proof.max_drop * len(visit.replies) else "note"
        yield _reason(standing, level, "token-limit", f"{message} Raise max_tokens if their ends could differ.")


def _idle_labels(standing: Standing) -> Iterator[Reason]:
    """Labels in another spelling than the answers would turn every loss into a tie."""
    visit = standing.visit
    labelled = [(number, gain) for number, gain in visit.gains.items() if gain.labelled]
    if len(labelled) >= _TOO_MANY_ALIKE and all(
        gain.scores == (0, 0) and gain.expected is not None for _, gain in labelled
    ):
        number, gain = labelled[0]
        message = (
            f"None of the {len(labelled):,} labels matches either model's answer. The first is {gain.expected!r}, for "
            f"{standing.work.task.examples[number].id!r}. Write them as the scorer reads them, or mark `neither`."
        )
        yield _reason(standing, "inconclusive", "not-evaluated", message)


def _unchecked(standing: Standing) -> Iterator[Reason]:
    work = standing.work
    floors = [f"the floor of {p}" for p in work.policy.floors if not any(matches(m, p) for m in work.grader.gold_free)]
    metrics = [f"the metric {p}" for p in work.policy.metrics if not any(matches(m, p) for m in work.grader.metrics)]
    if floors or metrics:
        message = f"A shadow cannot check {' or '.join(floors + metrics)}. `slmgate gate` does, on labelled data."
        yield _reason(standing, "warn", "unchecked", message)


def _odd_traffic(standing: Standing) -> Iterator[Reason]:
    traffic, replies = standing.work.traffic, standing.visit.replies.values()
    if len(traffic.order) < traffic.size:
        message = (
            f"Most inputs or clusters in the log repeat, so its {count(traffic.size, 'row')} count as "
            f"{len(traffic.order):,} independent ones. Each input keeps its share of the traffic."
        )
        yield _reason(standing, "note", "copies", message)
    top = int(traffic.repeats.argmax())
    if traffic.size >= _TOO_MANY_ALIKE and (share := traffic.repeats[top] / traffic.size) >= _DOMINANT_SHARE:
        message = (
            f"The input {traffic.examples[top].id!r} is {share:.0%} of the traffic, and has that weight in the "
            "verdict. If it is a health check or a test, take it out of the log."
        )
        yield _reason(standing, "note", "copies", message)
    if len(replies) >= _TOO_MANY_ALIKE and len({reply.form for both in replies for reply in both}) == 1:
        message = "Both models give the same answer to every input. Check that the prompt shows the input."
        yield _reason(standing, "warn", "constant-answer", message)


def _other_slices(standing: Standing, others: list[Test]) -> Iterator[Reason]:
    policy = standing.work.policy
    alpha = block_alpha(policy.max_false_block, max(len(others), 1))
    for test in others:
        if policy.block_any_slice is not None and test.proof.fell(policy.block_any_slice, alpha):
            message = (
                f"{_moved(standing.row(test))}, beyond the {points(policy.block_any_slice)} that any slice may fall."
            )
            yield _about(standing, test, "block", "slice-regression", message)
        elif test.proof.fell(test.proof.max_drop, alpha):
            yield _about(standing, test, "warn", "regression", f"{_moved(standing.row(test))}, but it is not critical.")
