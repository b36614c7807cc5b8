"""Settles one requirement of one candidate, on the record."""

import shlex
from collections.abc import Sequence

from slmgate.errors import UsageError
from slmgate.gating.past import ROUNDING, UNTESTED
from slmgate.ledger.files import add_waiver
from slmgate.ledger.status import Candidate, Sourced
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Reason
from slmgate.results.waiver import Waiver
from slmgate.runs.running import now

_FLAGS = ("check", "task", "metric", "slice")


def waive_one(candidate: Candidate, wanted: dict[str, str | None], reason: str, by: str) -> Waiver:
    """Records a waiver.

    Args:
        candidate: The model.
        wanted: The `check`, `rule`, `task`, `metric` and `slice` of the requirement, as far as they were given.
        reason: Why the team accepts it.
        by: Who accepts it.
    """
    waiver = _waiver(candidate, _chosen(candidate, wanted), reason, by)
    add_waiver(candidate.project.config.root, waiver)
    return waiver


def waive_seen(candidate: Candidate, blocks: Sequence[Reason], reason: str, by: str) -> list[Waiver]:
    """Records waivers for what a person saw in a decision: all of them, or none if any failure has grown since.

    Args:
        candidate: The model.
        blocks: The findings. Those whose requirement is settled by now are left out.
        reason: Why the team accepts them.
        by: Who accepts them.
    """
    waivers = []
    for item in candidate.items:
        now = item.requirement
        seen = [block for block in blocks if is_about(block, now)]
        if seen and now.state == "failed":
            has_grown = (now.amount or 0) > max(block.amount or 0 for block in seen) + ROUNDING
            if has_grown or not set(now.examples) <= {id for block in seen for id in block.examples}:
                raise UsageError(f"Nothing was waived, because this failure is larger than you saw: {now.message}")
            waivers.append(_waiver(candidate, item, reason, by))
    if not waivers:
        raise UsageError(f"None of these blocks stands against {candidate.model.name} now. See its status.")
    for waiver in waivers:
        add_waiver(candidate.project.config.root, waiver)
    return waivers


def is_about(block: Reason, other: Requirement | Waiver) -> bool:
    """Whether a `block` and this `other` name one requirement. An earlier release's block names only its rule."""
    same_check = block.check == other.check if block.check else block.rule in other.rules
    return same_check and (block.task, block.metric, block.slice) == (other.task, other.metric, other.slice)


def _waiver(candidate: Candidate, item: Sourced, reason: str, by: str) -> Waiver:
    if not (reason.strip() and by.strip()):
        raise UsageError("A waiver needs a --reason, and a name in --by.")
    found, entry, failure = item
    baseline = failure or entry
    prompting = candidate.promptings.get(found.task or "", (None, None))[1]
    rules = found.rules or (UNTESTED,)
    return Waiver(
        model=candidate.model.name,
        check=found.check,
        state="failed" if found.state == "failed" else "open",
        rule=rules[0],
        rules=rules,
        task=found.task,
        metric=found.metric,
        slice=found.slice,
        drop=found.amount,
        examples=found.examples,
        reason=reason.strip(),
        by=by.strip(),
        time=now(),
        decision=found.decision,
        fingerprint=candidate.history.fingerprint,
        prompting=prompting or (failure and failure.promptings.get(found.task or "", (None, None))[1]) or None,
        baseline_fingerprint=baseline.baseline_fingerprint if baseline and found.tested else candidate.latest_baseline,
    )


def _chosen(candidate: Candidate, wanted: dict[str, str | None]) -> Sourced:
    """The one failed requirement that fits or, if its check or rule was named, the one open requirement."""
    name = candidate.model.name
    unsettled = [item for item in candidate.items if not item.requirement.is_settled]
    if not (unsettled and (candidate.entries or candidate.history.failures)):
        raise UsageError(f"No block stands against {name}, as it is now, so there is nothing to waive.")
    blocks = [item for item in unsettled if item.requirement.state == "failed"]
    fitting = [item for item in unsettled if _fits(item.requirement, wanted)]
    fitting = [item for item in fitting if item in blocks] or (fitting if wanted["check"] or wanted["rule"] else [])
    # What was left out is not part of the name, so `--check collapse` alone is the requirement with no slice.
    exact = [
        item for item in fitting if all(getattr(item.requirement, key) == wanted[key] for key in ("metric", "slice"))
    ]
    if len(chosen := exact or fitting) != 1:
        problem = "Several requirements fit, and a waiver is for one" if fitting else f"No block against {name} fits"
        listed = "".join(
            f"\n  {_flags(item.requirement)}  ({item.requirement.state})" for item in chosen or blocks or unsettled
        )
        raise UsageError(f"{problem}. Choose from:{listed}")
    return chosen[0]


def _fits(requirement: Requirement, wanted: dict[str, str | None]) -> bool:
    has_rule = wanted["rule"] in (None, requirement.check, *requirement.rules)
    return has_rule and all(wanted[key] in (None, getattr(requirement, key)) for key in _FLAGS)


def _flags(requirement: Requirement) -> str:
    values = {key: getattr(requirement, key) for key in _FLAGS}
    return " ".join(f"--{key} {shlex.quote(value)}" for key, value in values.items() if value)
