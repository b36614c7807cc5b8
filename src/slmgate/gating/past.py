"""How earlier failures and waivers bear on a requirement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from slmgate.gating.comparison import Comparison
from slmgate.results.checklist import Key, Requirement
from slmgate.results.ledger import Failure
from slmgate.results.waiver import Waiver

UNTESTED = "untested"
# The same drop goes from one of these checks to the other when its slice becomes critical.
_SAME_DROP = {"drop", "collapse"}
ROUNDING = 1e-9
_MOST_MARKS = 200


@dataclass(frozen=True)
class Past:
    """What the ledger holds on one candidate against one baseline.

    Attributes:
        once_failed: Every requirement that these weights have failed. A gate tests it for ever after.
        listed: Those of them that no later evidence has lifted.
        standing: The failures of the model as it is now. New prompts or settings only reopen the others.
        waivers: The waivers for the model as it is now.
        bygone: The failures that do not stand: they were lifted, or had other prompts or settings.
    """

    once_failed: list[Requirement] = field(default_factory=list)
    listed: list[Requirement] = field(default_factory=list)
    standing: list[Failure] = field(default_factory=list)
    waivers: list[Waiver] = field(default_factory=list)
    bygone: list[Failure] = field(default_factory=list)

    def failures_of(self, key: Key) -> list[Failure]:
        """The standing failures of the requirement with this `key`, the largest first."""
        own = (failure for failure in self.standing if failure.requirement.key == key)
        return sorted(own, key=lambda failure: -(failure.requirement.amount or 0))

    def dodged(self, key: Key, comparisons: Sequence[Comparison]) -> Failure | None:
        """A bygone failure of the requirement with this `key`, some of whose inputs the `comparisons` do not ask."""
        own = (failure for failure in self.bygone if failure.requirement.key == key and failure.outputs)
        return next(
            (one for one in own if inputs_of(set(one.outputs.split())) - inputs_of(_marks(key[3], comparisons))), None
        )


def with_waiver(requirement: Requirement, waivers: Iterable[Waiver]) -> Requirement:
    """The `requirement` as waived, if one of the `waivers` names it and it has not grown since."""
    if requirement.is_settled:
        return requirement
    waiver = next((one for one in waivers if _names(one, requirement) and _covers(one, requirement)), None)
    return replace(requirement, state="waived", waiver=waiver, next=None) if waiver else requirement


def _names(waiver: Waiver, requirement: Requirement) -> bool:
    same_check = waiver.check == requirement.check or {waiver.check, requirement.check} == _SAME_DROP
    return same_check and (waiver.task, waiver.metric, waiver.slice) == (requirement.task, *requirement.key[2:])


def _covers(waiver: Waiver, requirement: Requirement) -> bool:
    no_larger = (requirement.amount or 0) <= (waiver.drop or 0) + ROUNDING
    no_larger = no_larger and set(requirement.examples) <= set(waiver.examples)
    if waiver.state == "open":
        return requirement.state == "open" and no_larger and set(requirement.rules or [UNTESTED]) <= set(waiver.rules)
    return no_larger and requirement.tested and (requirement.state == "failed" or requirement.amount is not None)


def failing_outputs(requirement: Requirement, comparisons: Sequence[Comparison]) -> str:
    """Hashes that show later whether other evidence still holds what failed this `requirement` in the `comparisons`."""
    marks = (one.mark(place) for one in comparisons for place in one.failing(requirement.metric, requirement.slice))
    return " ".join(sorted(marks)[:_MOST_MARKS])


def lifts(requirement: Requirement, failure: Failure, comparisons: Sequence[Comparison]) -> bool:
    """Whether a `requirement` that the `comparisons` have met overrules an earlier `failure` of it.

    The same outputs must show a smaller drop, under corrected labels or among more examples, or the bound must now
    cover the drop. Other outputs are only another try, so they must rule out the tolerated drop.
    """
    failed = set(failure.outputs.split())
    if not failed:
        return requirement.final
    present = _marks(requirement.slice, comparisons)
    if failed <= present:
        seen = failure.requirement.amount or 0
        has_shrunk = (requirement.amount or 0) < seen - ROUNDING
        return requirement.proved or has_shrunk or (requirement.bound or 0) >= seen - ROUNDING
    asked_again = inputs_of(failed) <= inputs_of(present)
    whole_dataset = requirement.final and failure.dataset is not None and failure.dataset == dataset_of(comparisons)
    return requirement.proved and (asked_again or whole_dataset)


def dataset_of(comparisons: Sequence[Comparison]) -> str | None:
    """The name of the labelled data behind the `comparisons`, whatever its version. A log has none."""
    names = sorted({one.candidate.dataset.partition("@")[0] for one in comparisons if one.labelled})
    return ", ".join(names) or None


def _marks(slice: str | None, comparisons: Sequence[Comparison]) -> set[str]:
    return {one.mark(place) for one in comparisons for place in one.places_in(slice)}


def inputs_of(marks: set[str]) -> set[str]:
    """The hashes of the inputs in these `marks`."""
    return {mark.partition(":")[0] for mark in marks}
