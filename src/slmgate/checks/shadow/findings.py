"""What only a shadow can find wrong with its comparison. The checks find the rest."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from slmgate.checks.shadow.tally import Tally
from slmgate.ledger.fingerprints import LOGGED
from slmgate.records import OVERALL, SCORE, as_text
from slmgate.results.decision import Level, Reason
from slmgate.wording import count, points, subject

_DOMINANT_SHARE = 0.25
_NEARLY_ALL = 0.9
_A_FEW, _A_FEW_OF_MANY = 3, 0.05
_TOO_MANY_ALIKE = 20  # This many identical inputs or labels are not a coincidence.


def findings(tally: Tally) -> list[Reason]:
    """The reasons that a shadow's `tally` adds to those of the checks."""
    looks = (_unanswered, _idle_labels, _misread_log, _odd_traffic, _other_slices)
    return [reason for look in looks for reason in look(tally)]


def _reason(tally: Tally, level: Level, rule: str, message: str, **where: Any) -> Reason:
    return Reason(level=level, rule=rule, task=tally.work.task.name, message=message, **where)


def _unanswered(tally: Tally) -> Iterator[Reason]:
    """Two models that both give no answer agree, which proves nothing."""
    for test in (test for test in tally.critical if test.metric == SCORE and len(test.inputs)):
        numbers = np.unique(test.inputs).tolist()
        for side, name in enumerate(("baseline", "candidate")):
            replies = [tally.visit.replies[number][side] for number in numbers]
            failed = [reply.generation.error for reply in replies if reply.generation.failed]
            if failed and test.slice == OVERALL:
                level: Level = "inconclusive" if 2 * len(failed) > len(replies) else "note"
                message = (
                    f"the {name} has no output for {len(failed):,} of {count(len(replies), 'input')}: {failed[0]}."
                )
                yield _reason(tally, level, "missing-scores", f"{message} They count against the candidate.")
            blank = sum(reply.form in (None, "") and not reply.generation.failed for reply in replies)
            if 2 * blank > len(replies) and (name == "candidate" or tally.state == "pass"):
                message = (
                    f"{subject(SCORE, test.slice)} was not evaluated: the scorer finds no answer in {blank:,} of "
                    f"the {name}'s "
                    f"{count(len(replies), 'output')}. Check the prompt, the scorer and the token and context limits."
                )
                yield _reason(tally, "inconclusive", "not-evaluated", message, metric=SCORE, slice=test.slice)
                if test.slice == OVERALL:
                    return


def _idle_labels(tally: Tally) -> Iterator[Reason]:
    """Labels in another spelling than the answers would turn every loss into a tie."""
    visit = tally.visit
    labelled = {number: gain for number, gain in visit.gains.items() if gain.labelled}
    idle = [number for number, gain in labelled.items() if gain.scores == (0, 0) and gain.by_gold]
    alike = [n for n in idle if _letters(labelled[n].expected) == _letters(visit.replies[n][0].generation.text)]
    if len(alike) >= max(_A_FEW, _A_FEW_OF_MANY * len(labelled)):
        odd, fault = alike, "differ from the baseline's answer only in case, spacing or punctuation"
    elif len(idle) >= max(_TOO_MANY_ALIKE, _NEARLY_ALL * len(labelled)):
        odd, fault = idle, "match neither model's answer"
    else:
        return
    message = (
        f"{len(odd):,} of the {len(labelled):,} labels {fault}. The first is {labelled[odd[0]].expected!r}, for "
        f"{tally.work.task.examples[odd[0]].id!r}. Write them as the scorer reads them, or mark `neither`."
    )
    yield _reason(tally, "inconclusive", "not-evaluated", message)


def _letters(value: Any) -> str:
    return re.sub(r"[\W_]", "", as_text(value).casefold())


def _misread_log(tally: Tally) -> Iterator[Reason]:
    """Production is not wrong on everything. If its logged answers seem to be, they were not read as answers."""
    visit = tally.visit
    scores = [gain.scores[0] for gain in visit.gains.values() if gain.scores]
    always_differ = len(visit.replies) >= _TOO_MANY_ALIKE and visit.differs.sum() >= _NEARLY_ALL * len(visit.replies)
    if tally.work.baseline.promoted_as == LOGGED and always_differ and scores and not any(scores):
        first = next(iter(visit.replies.values()))[0].generation.text
        message = (
            "the logged answers differ from the candidate's nearly everywhere, and none of the labelled ones is "
            "right. "
            f"The first was read as {first[:80]!r}. If that is not production's answer, name its column with "
            "--expected."
        )
        yield _reason(tally, "inconclusive", "not-evaluated", message)


def _odd_traffic(tally: Tally) -> Iterator[Reason]:
    traffic = tally.work.traffic
    if len(traffic.order) < traffic.size:
        message = (
            f"most inputs or clusters in the log repeat, so its {count(traffic.size, 'row')} count as "
            f"{len(traffic.order):,} independent ones. Each input keeps its share of the traffic."
        )
        yield _reason(tally, "note", "copies", message)
    top = int(traffic.repeats.argmax())
    if traffic.size >= _TOO_MANY_ALIKE and (share := traffic.repeats[top] / traffic.size) >= _DOMINANT_SHARE:
        message = (
            f"the input {traffic.examples[top].id!r} is {share:.0%} of the traffic, and has that weight in the "
            "verdict. If it is a health check or a test, take it out of the log."
        )
        yield _reason(tally, "note", "copies", message)


def _other_slices(tally: Tally) -> Iterator[Reason]:
    for test in tally.other_slices:
        guard = tally.find(tally.guarded, SCORE, test.slice)
        if test.proof.fell(test.proof.max_drop, test.proof.alpha) and not (guard and guard.verdict == "block"):
            message = f"{subject(SCORE, test.slice)} is about {points(test.drop)} worse, but this row is not critical."
            yield _reason(tally, "warn", "regression", message, metric=SCORE, slice=test.slice)
