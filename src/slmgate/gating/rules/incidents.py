"""The `incident` rule: an input that once failed in production must not fail again."""

from collections import defaultdict
from collections.abc import Iterator
from math import isnan

from slmgate.gating.pairs import Pair
from slmgate.gating.rules.registry import pair_rule
from slmgate.gating.wording import count, some
from slmgate.records import INCIDENT, SCORE, Example
from slmgate.results.decision import Level, Reason

CLEAR_LOSS = 0.5

_FINDINGS: dict[str, tuple[Level, str, str]] = {
    "lost": ("block", "incident", "the candidate fails {} that the baseline passes"),
    "no retry": ("inconclusive", "missing-scores", "the candidate failed {}, and gave no answer when asked again"),
    "unscored": ("inconclusive", "missing-scores", "a side has no score for {} from outside this split"),
    "unsteady": ("warn", "incident", "the candidate failed {} in the run, but passed when asked alone"),
    "open": ("warn", "incident", "both models fail {}"),
}


def lost_incidents(pair: Pair) -> list[Example]:
    """The incidents that would block. The gate asks the candidate each of them again, alone."""
    return [example for example, status in _statuses(pair) if status == "lost"]


@pair_rule("task", "incidents")
def _incidents(pair: Pair) -> Iterator[Reason]:
    ids = defaultdict(list)
    for example, status in _statuses(pair):
        ids[status].append(example.id)
    for status, (level, rule, text) in _FINDINGS.items():
        if named := tuple(ids[status]):
            message = f"{pair.task}: {text.format(count(len(named), 'incident example'))}: {some(named)}."
            yield Reason(
                level=level, rule=rule, task=pair.task, metric=SCORE, slice=INCIDENT, message=message, examples=named
            )


def _statuses(pair: Pair) -> Iterator[tuple[Example, str | None]]:
    if pair.role != "smoke" and SCORE not in pair.uncalibrated:
        yield from ((pair.outcomes[at][1].example, _status(pair, at)) for at in pair.slices.get(INCIDENT, ()))


def _status(pair: Pair, place: int) -> str | None:
    passing, score = pair.policy.incident_pass, pair.columns[SCORE]
    before, after = (pair.policy.merit(SCORE, side[place]) for side in (score.baseline, score.candidate))
    if after >= passing:
        return None
    if isnan(before - after):
        return "unscored" if pair.role == "incidents" else None  # A task's missing scores have their own rule.
    if before < passing and before - after < CLEAR_LOSS:
        return "open"
    retry = pair.retries.get(pair.outcomes[place][1].example.id)
    if retry and retry.error:
        return "no retry"
    # A pairwise judge cannot score a single answer, so the first verdict is kept.
    return "unsteady" if retry and pair.policy.merit(SCORE, retry.scores.get(SCORE)) >= min(passing, before) else "lost"
