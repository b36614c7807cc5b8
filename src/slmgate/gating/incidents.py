"""The `incident` rule: an input that once failed in production must not fail again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import isnan

from slmgate.gating.pairs import Pair
from slmgate.gating.wording import count, some
from slmgate.records import INCIDENT, SCORE, Example, Outcome
from slmgate.results.decision import Level, Reason

AskAgain = Callable[[Example], Outcome | None]
"""Asks the candidate one example alone. None says that it cannot be asked, so its first answer stands."""

CLEAR_LOSS = 0.5

_FATES: dict[str, tuple[Level, str, str]] = {
    "lost": ("block", "incident", "the candidate fails {} that the baseline passes"),
    "unasked": ("inconclusive", "missing-scores", "the candidate failed {}, and gave no answer when asked again"),
    "unsteady": ("warn", "incident", "the candidate failed {} in the run, but passed when asked alone"),
    "open": ("warn", "incident", "both models fail {}"),
}


def incident_reasons(pair: Pair, ask_again: AskAgain = lambda _: None) -> Iterator[Reason]:
    if pair.role != "task" or INCIDENT not in pair.slices or SCORE in pair.uncalibrated:
        return
    ids = defaultdict(list)
    for place in pair.slices[INCIDENT]:
        ids[_fate(pair, place, ask_again)].append(pair.outcomes[place][1].example.id)
    for fate, (level, rule, text) in _FATES.items():
        if named := tuple(ids[fate]):
            message = f"{pair.task}: {text.format(count(len(named), 'incident example'))}: {some(named)}."
            yield Reason(
                level=level, rule=rule, task=pair.task, metric=SCORE, slice=INCIDENT, message=message, examples=named
            )


def _fate(pair: Pair, place: int, ask_again: AskAgain) -> str | None:
    passing, score = pair.policy.incident_pass, pair.columns[SCORE]
    before, after = (pair.policy.merit(SCORE, side[place]) for side in (score.baseline, score.candidate))
    if isnan(before - after) or after >= passing:
        return None
    if before < passing and before - after < CLEAR_LOSS:
        return "open"
    again = ask_again(pair.outcomes[place][1].example)
    if again and again.error:
        return "unasked"
    # A pairwise judge gives one answer alone no score, which leaves the first verdict standing.
    return "unsteady" if again and pair.policy.merit(SCORE, again.scores.get(SCORE)) >= min(passing, before) else "lost"
