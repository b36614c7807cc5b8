"""What a task's losses have in common."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from slmgate.gating.comparison import Comparison
from slmgate.gating.confusions import confusions, gold_tags
from slmgate.gating.groups import crossed_tags, find_group
from slmgate.records import SCORE, Outcome
from slmgate.results.decision import Explanation
from slmgate.runs.episodes.transcripts import explain_losses, steps_of
from slmgate.stats.paired import Indices

_MOST_NAMED = 4


def explain(comparison: Comparison) -> Iterator[Explanation]:
    score = comparison.columns[SCORE]
    gains = score.gains()
    visible = np.array([comparison.is_quotable(place) for place in range(len(gains))], bool) & ~np.isnan(gains)
    for message in _details(comparison, np.flatnonzero(visible)):
        yield Explanation(task=comparison.task, kind="field", message=message)
    both_sides = [comparison.outcomes[place] for place in np.flatnonzero(visible & (gains < 0))]
    for message in confusions(both_sides):
        yield Explanation(task=comparison.task, kind="confusion", message=message)
    losses = [new for _, new in both_sides]
    kinds = Counter(filter(None, map(_failure, losses))).most_common(_MOST_NAMED)
    # That every loss is a wrong answer, or a wrong field, is no news.
    if len(kinds) > 1 or (kinds and not kinds[0][0].startswith("wrong ")):
        listed = ", ".join(f"{kind} ({n:,})" for kind, n in kinds)
        yield Explanation(
            task=comparison.task, kind="failure", message=f"The {len(losses):,} losses by kind: {listed}."
        )
    lost = (comparison.outcomes[place] for place in np.flatnonzero(visible & (gains < 0)))
    for message in explain_losses([(steps_of(old), steps_of(new)) for old, new in lost]):
        yield Explanation(task=comparison.task, kind="failure", message=message)
    # An example that the baseline already fails cannot get worse, so it does not show where losses concentrate.
    at_risk = np.flatnonzero(visible & (score.baseline != float(score.sign < 0)))
    examples, lost = [comparison.outcomes[place][1].example for place in at_risk], (gains[at_risk] < 0).tolist()
    if crossed := crossed_tags([(*example.slices, *gold_tags(example)) for example in examples], lost):
        yield Explanation(task=comparison.task, kind="group", message=crossed)
    if group := find_group(examples, lost):
        losses_named = f"{group.total_lost:,} losses" + (f" in {group.within}" if group.within else "")
        message = (
            f"{group.lost:,} of {losses_named} have {group.description}, against {group.size - group.lost:,} "
            f"of the {group.total - group.total_lost:,} examples that did not get worse."
        )
        yield Explanation(task=comparison.task, kind="group", message=message)


def _details(comparison: Comparison, visible: Indices) -> list[str]:
    """The fields and other details that lost more than they gained, the worst first."""
    moved = []
    for metric, column in comparison.columns.items():
        gains = column.at(visible).gains()
        if metric != SCORE and np.nansum(gains) < 0:
            sentence = (
                f"{metric} got worse on {np.sum(gains < 0):,} and better on {np.sum(gains > 0):,} of {len(gains):,}."
            )
            moved.append((np.nansum(gains), sentence))
    return [sentence for _, sentence in sorted(moved)[:_MOST_NAMED]]


def _failure(outcome: Outcome) -> str | None:
    reasons = {generation.finish_reason for generation in outcome.generations}
    if "context_overflow" in reasons:
        return "context overflow"
    return "cut by the token limit" if "length" in reasons else outcome.failure
