"""Which of a candidate's earlier refusals still stand.

A block stands until a later decision on the same test lifts it with more examples, corrected examples or a changed
policy. Trying again does not lift it. An inconclusive decision stands until the same test is completed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.gating.waivers import WAIVED_BY
from slmgate.results.decision import Reason
from slmgate.results.ledger import Entry, GatedTask

DEVICE_COMMANDS = ("device", "sweep")

# A sweep measures less than the device lane, so it cannot lift what that found.
_LIFTED_BY = {"gate": ("gate", "canary"), "canary": ("gate", "canary"), "sweep": DEVICE_COMMANDS}


class Refusal(NamedTuple):
    """A block or an inconclusive finding, and the decision that it is from."""

    entry: Entry
    reason: Reason

    @property
    def tasks(self) -> dict[str, GatedTask]:
        """The task that it is about or, for a finding about the whole decision, all of them."""
        tasks, name = self.entry.tasks, self.reason.task
        return {name: tasks[name]} if name in tasks else tasks


def standing_refusals(entries: Sequence[Entry]) -> Iterator[Refusal]:
    """The refusals that no later entry lifts. A waived block is among them, since its waiver may be withdrawn.

    Args:
        entries: One candidate's entries, oldest first.
    """
    for place, entry in enumerate(entries):
        for reason in entry.reasons:
            refusal = Refusal(entry, as_found(reason))
            refuses = refusal.reason.level in ("block", "inconclusive") and not reason.standing
            if refuses and not _is_lifted(refusal, entries[place + 1 :]):
                yield refusal


def as_found(reason: Reason) -> Reason:
    """The reason as it was before any waiver."""
    if reason.waiver is None:
        return reason
    return replace(reason, level="block", message=reason.message.partition(WAIVED_BY)[0], waiver=None)


def _is_lifted(refusal: Refusal, later: Sequence[Entry]) -> bool:
    repeats = [entry for entry in later if _repeats_test(entry, refusal)]
    if refusal.reason.level == "inconclusive":
        return bool(repeats)
    complete = [entry for entry in repeats if not _lacks_scores(entry, refusal)]
    if any(_has_new_examples(entry.tasks[name], old) for entry in complete for name, old in refusal.tasks.items()):
        return True
    # Only the latest policy counts: one that was loosened and then restored has not changed.
    return bool(complete) and any(
        _terms(complete[-1].tasks[name]) != _terms(old) for name, old in refusal.tasks.items()
    )


def _repeats_test(entry: Entry, refusal: Refusal) -> bool:
    """Whether the entry holds the same test against the same baseline, on at least the same examples."""
    earlier = refusal.entry
    on_device = earlier.command in DEVICE_COMMANDS
    return (
        entry.command in _LIFTED_BY.get(earlier.command, (earlier.command,))
        and same_baseline(entry, earlier)
        and all(name in entry.tasks and _covers(entry.tasks[name], old) for name, old in refusal.tasks.items())
        and (on_device or same_prompts(entry, refusal))
    )


def same_baseline(entry: Entry, earlier: Entry) -> bool:
    """Format 1 kept only the baseline's name."""
    if earlier.baseline_fingerprint is None:
        return entry.baseline == earlier.baseline
    return entry.baseline_fingerprint == earlier.baseline_fingerprint


def same_prompts(entry: Entry, refusal: Refusal) -> bool:
    """Whether both sides had the prompts that they had in the refusal, on the tasks that the two share."""
    return all(
        old.prompting in (None, new.prompting) and old.baseline_prompting in (None, new.baseline_prompting)
        for name, old in refusal.tasks.items()
        if (new := entry.tasks.get(name))
    )


def _covers(new: GatedTask, old: GatedTask) -> bool:
    other_file = (new.work or {}).get("data") not in (None, (old.work or {}).get("data")) and old.terms is not None
    corrected = new.whole and new.dataset_sha256 != old.dataset_sha256
    return (
        not (other_file or (new.overridden and not old.overridden))
        and new.split in ("all", old.split)
        and (new.n >= old.n or corrected)
    )


def _has_new_examples(new: GatedTask, old: GatedTask) -> bool:
    return new.n > old.n or new.dataset_sha256 != old.dataset_sha256


def _lacks_scores(entry: Entry, refusal: Refusal) -> bool:
    return any(reason.rule == "missing-scores" and reason.task in refusal.tasks for reason in entry.reasons)


def _terms(task: GatedTask) -> tuple[str | None, ...]:
    return task.terms, task.scorers, task.prompting
