"""One build on each of its targets, as one decision."""

from collections.abc import Callable, Iterable
from statistics import fmean

from msgspec.structs import replace

from slmgate.checks.targets import checks_of
from slmgate.errors import BackendError
from slmgate.gating.decide import by_state, ruling
from slmgate.ledger.status import Candidate
from slmgate.progress import log
from slmgate.records import OVERALL
from slmgate.results.decision import Decision, OnTarget, Reason
from slmgate.results.device import Agreement
from slmgate.runs.model import Model
from slmgate.runs.sources import can_move
from slmgate.runs.workspace import Workspace

_SEVERITY = ("block", "inconclusive", "warn", "note", "pass")


def targets_for(project: Workspace, build: Model) -> list[str]:
    """The target that the `project`'s options name, or else all that it lists, if the `build` can run on one."""
    if written := project.options.get("target"):
        return [project.config.device.target(written)[0]]
    return list(project.config.device.targets) if can_move(build.spec) else []


def on_each(project: Workspace, targets: list[str], run: Callable[[str], Decision]) -> Decision:
    """The worst of the decisions that `run` makes for these `targets` of the `project`, with the reasons of all.

    A target that fails does not stop the others. If all fail, the first one's error is raised.
    """
    outcomes = {target: _attempt(run, target, alone=len(targets) == 1) for target in targets}
    decided = [outcome for outcome in outcomes.values() if isinstance(outcome, Decision)]
    if not decided:
        raise next(outcome for outcome in outcomes.values() if isinstance(outcome, BackendError))
    reasons = [
        replace(reason, message=f"[{target}] {reason.message}") if len(targets) > 1 else reason
        for target, outcome in outcomes.items()
        for reason in _reasons(outcome)
    ]
    worst = min(decided, key=lambda decision: _SEVERITY.index(decision.decision))
    if worst.candidate.model == worst.baseline.model:
        worst = replace(
            worst, candidate=replace(worst.candidate, model=f"{worst.candidate.model} on {', '.join(targets)}")
        )
    return replace(
        worst,
        decision=ruling(reasons),
        reasons=sorted(reasons, key=lambda reason: _SEVERITY.index(reason.level)),
        requirements=by_state({one.key: one for decision in decided for one in decision.requirements}.values()),
        proven=len(decided) == len(targets) and all(decision.proven for decision in decided),
        targets=[_summary(project, target, outcome) for target, outcome in outcomes.items()],
    )


def with_what_remains(project: Workspace, build: Model, decision: Decision) -> Decision:
    """A `decision` on listed targets, with what else the `project` asks of the `build` before a promotion."""
    if not any(one.name in project.config.device.targets for one in decision.targets):
        return decision
    own = {one.key for one in decision.requirements}
    status = Candidate(project, checks_of(project.config), build).status()
    others = [replace(one, tested=False) for one in status.requirements if not (one.is_settled or one.key in own)]
    return replace(decision, requirements=by_state([*decision.requirements, *others]))


def overall_agreement(rates: Iterable[Agreement] | None) -> float | None:
    """The share of whole outputs that are identical, over all the tasks in these `rates`."""
    whole = [one for one in rates or () if (one.slice, one.field) == (OVERALL, None)]
    return fmean([one.rate for one in whole], [one.n for one in whole]) if whole else None


def _attempt(run: Callable[[str], Decision], target: str, alone: bool) -> Decision | BackendError:
    try:
        return run(target)
    except BackendError as error:
        if not alone:
            log.warning("%s", error)
        return error


def _reasons(outcome: Decision | BackendError) -> list[Reason]:
    if isinstance(outcome, Decision):
        return outcome.reasons
    return [Reason(level="inconclusive", rule="budget", message=f"The check did not finish: {outcome}")]


def _summary(project: Workspace, target: str, outcome: Decision | BackendError) -> OnTarget:
    spec = project.config.device
    address = spec.target(target)[1].target
    if isinstance(outcome, BackendError):
        return OnTarget(name=target, address=address, decision="inconclusive", error=str(outcome))
    return OnTarget(
        name=target,
        address=address,
        decision=outcome.decision,
        id=outcome.id,
        rows=[row for row in outcome.rows if row.critical],
        agreement=overall_agreement(outcome.agreement),
        resources=outcome.resources,
        budgets=outcome.budgets,
    )
