"""`waive`: accepts one regression of one candidate, on the record."""

from pathlib import Path

from slmgate.config.arguments import verb
from slmgate.errors import UsageError
from slmgate.gating.waivers import finding_key
from slmgate.ledger.candidate import Candidate
from slmgate.ledger.promote import editing
from slmgate.ledger.standing import Refusal
from slmgate.ledger.waivers import add_waiver, prompting_in
from slmgate.results.waiver import Waiver
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.project import Project
from slmgate.runs.running import now


@verb
def waive(
    model: ModelLike,
    *,
    reason: str,
    by: str,
    slice: str | None = None,
    rule: str | None = None,
    task: str | None = None,
    metric: str | None = None,
    config: str | Path | None = None,
) -> Waiver:
    """Turns one standing block into a warning, and records why in slmgate.waivers.json.

    The waiver holds for this model against this baseline, and only up to the drop that was seen.

    Args:
        model: The blocked model, as it was given to `gate`. A function needs a version.
        reason: Why the team accepts the regression.
        by: Who accepts it.
        slice: The slice of the block. Give this, `rule` or both.
        rule: The rule that blocks, such as "floor".
        task: The task of the block, if several fit.
        metric: The metric of the block, if several fit.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.gate("next").passed
        False
        >>> _ = slmgate.waive("next", slice="overall", reason="We no longer serve these requests.", by="release team")
        >>> slmgate.gate("next").decision
        'warn'
    """
    if not (reason.strip() and by.strip()):
        raise UsageError("A waiver needs a --reason, and a name in --by.")
    if slice is None and rule is None:
        raise UsageError("Say which block to waive, with --slice or --rule.")
    options: RunOptions = {"config": config, "allow_unpinned": True, "resume": True}
    with Project(options) as project, editing(project):
        candidate = Candidate(project, project.model(model))
        entry, found = _chosen(candidate, {"slice": slice, "rule": rule, "task": task, "metric": metric})
        waiver = Waiver(
            model=candidate.model.name,
            rule=found.rule,
            task=found.task,
            metric=found.metric,
            slice=found.slice,
            drop=found.amount,
            examples=found.examples,
            reason=reason.strip(),
            by=by.strip(),
            time=now(),
            decision=entry.id,
            fingerprint=entry.candidate_fingerprint,
            prompting=prompting_in(entry, found.task),
            baseline_fingerprint=entry.baseline_fingerprint,
        )
        add_waiver(project.config.root, waiver)
        return waiver


def _chosen(candidate: Candidate, wanted: dict[str, str | None]) -> Refusal:
    """The one standing block that fits. Of several reports of it, the one with the largest drop."""
    name = candidate.model.name
    blocks = [refusal for refusal in candidate.refusals if refusal.reason.level == "block"]
    if not blocks:
        raise UsageError(f"No block stands against {name}, as it is now, so there is nothing to waive.")
    fitting = [one for one in blocks if all(value in (None, getattr(one.reason, key)) for key, value in wanted.items())]
    if len({finding_key(one.reason) for one in fitting}) != 1:
        problem = "Several blocks fit, and a waiver is for one" if fitting else f"No block against {name} fits"
        listed = "".join(dict.fromkeys(f"\n  {_flags(one)}" for one in fitting or blocks))
        raise UsageError(f"{problem}. Choose from:{listed}")
    chosen = max(reversed(fitting), key=lambda one: (one.reason.amount or 0, len(one.reason.examples)))
    completed = any(one.command == chosen.entry.command and not one.stopped for one in candidate.entries)
    if chosen.entry.stopped and not completed:
        remedy = (
            "Gate it on its other tasks first, with --task."
            if all(task.smoke for task in chosen.entry.tasks.values())
            else "Complete it first, without --early-stop or --early-pass."
        )
        raise UsageError(f"The gate of {name} stopped before its end, so the full damage is unknown. {remedy}")
    return chosen


def _flags(refusal: Refusal) -> str:
    values = {key: getattr(refusal.reason, key) for key in ("rule", "task", "metric", "slice")}
    return " ".join(f"--{key} {value}" for key, value in values.items() if value)
