"""How often a right answer holds in the variants of its example."""

from collections.abc import Sequence

from slmgate.data.variants import VARIANT, source_id
from slmgate.records import SCORE, Outcome
from slmgate.results.runs import Holding


def holding(outcomes: Sequence[Outcome]) -> list[Holding]:
    """For each kind of variant in a run, how many of the right answers stayed right."""
    right = {outcome.example.id for outcome in outcomes if outcome.scores.get(SCORE) == 1}
    held: dict[str, list[bool]] = {}
    for outcome in outcomes:
        if (source := source_id(outcome.example)) is not None:
            kept = held.setdefault(outcome.example.slices[0].removeprefix(VARIANT), [])
            kept += [outcome.example.id in right] * (source in right and SCORE in outcome.scores)
    return [Holding(kind=kind, n=len(kept), held=sum(kept)) for kind, kept in held.items()]
