"""Which of a candidate's earlier refusals still stand.

A block stands until a later decision on the same test lifts it with more examples, corrected examples or a changed
policy. Trying again does not lift it. An inconclusive decision stands until the same test is completed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.gating.waivers import WAIVED_BY
from slmgate.results.decision import Reason
from slmgate.results.ledger import Entry, GatedTask

DEVICE_COMMANDS = ("device", "sweep")
LOGGED = "logged"
"""The name and the fingerprint of a baseline that is production's own answers in a log."""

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


def standing_refusals(
    entries: Sequence[Entry], is_outdated: Callable[[Entry, str], object] = lambda entry, task: False
) -> Iterator[Refusal]:
    """The refusals that no later entry lifts. A waived block is among them, since its waiver may be withdrawn.

    Args:
        entries: One candidate's entries, oldest first.
        is_outdated: Whether the config has changed a task since an entry was made. A change that was undone again
            does not lift a refusal that holds for today's config.
    """
    for place, entry in enumerate(entries):
        for reason in entry.reasons:
            refusal = Refusal(entry, as_found(reason))
            if refusal.reason.level not in ("block", "inconclusive") or reason.standing:
                continue
            repeats = [later for later in entries[place + 1 :] if _repeats_test(later, refusal)]
            if repeats and not any(is_outdated(entry, name) for name in refusal.tasks):
                repeats = [later for later in repeats if not any(is_outdated(later, name) for name in refusal.tasks)]
            if not _is_lifted(refusal, repeats):
                yield refusal


def as_found(reason: Reason) -> Reason:
    """The reason as it was before any waiver."""
    if reason.waiver is None:
        return reason
    return replace(reason, level="block", message=reason.message.partition(WAIVED_BY)[0], waiver=None)


def _is_lifted(refusal: Refusal, repeats: Sequence[Entry]) -> bool:
    if refusal.reason.level == "inconclusive":
        return bool(repeats)
    complete = [entry for entry in repeats if not _is_unfinished(entry, refusal)]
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


def _is_unfinished(entry: Entry, refusal: Refusal) -> bool:
    """Whether scores are missing, or it is a shadow that has not reached its verdict."""
    own = [reason for reason in entry.reasons if reason.task in refusal.tasks]
    return any(
        reason.rule == "missing-scores" or (entry.command, reason.level) == ("shadow", "inconclusive") for reason in own
    )


def _terms(task: GatedTask) -> tuple[str | None, ...]:
    return task.terms, task.scorers, task.prompting
