"""The checklist of a project's work, as each command that runs two models needs it."""

from collections.abc import Sequence
from pathlib import Path

from slmgate.checks.registry import all_checks
from slmgate.checks.targets import checks_of
from slmgate.gating.check import Check
from slmgate.gating.decide import Checklist
from slmgate.gating.evidence import Evidence
from slmgate.gating.scope import Release, Scope, checked_scopes, trained_on
from slmgate.gating.trial import Trial
from slmgate.ledger.baseline import read_lock
from slmgate.ledger.recording import Hearing
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Decision, Reason
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace


def release_of(
    project: Workspace, training_data: Sequence[Path], scopes: list[Scope], also: Sequence[Requirement] = ()
) -> Release:
    """What a model with this `training_data` must show in a `project`, in these `scopes` and `also` by a flag."""
    lock = read_lock(project)
    promoted = frozenset(score.task for score in lock.scores) if lock else frozenset()
    return Release(project.config, scopes, training_data, promoted, also=list(also))


def hearing_of(
    project: Workspace, baseline: Model, candidate: Model, checks: Sequence[type[Check]] | None = None
) -> Hearing:
    """A `candidate` against a `baseline` on the `project`'s work, for a decision that goes into the ledger.

    The `checks` are by default those of a promotion.
    """
    release = release_of(project, trained_on(project.config, candidate), checked_scopes(project))
    project.check([baseline, candidate])
    return Hearing(project, checks or checks_of(project.config), release, baseline, candidate, project.tasks)


def gate_models(project: Workspace, baseline: Model, candidate: Model) -> tuple[Decision, Evidence]:
    """Gates a `candidate` against a `baseline` on the `project`'s work, without the ledger. It allows no promotion."""
    checklist = Checklist(
        all_checks(), release_of(project, trained_on(project.config, candidate), checked_scopes(project))
    )
    evidence = checklist.gather(Trial(project, baseline, candidate, checklist.release))
    return checklist.decide(evidence), evidence


def brought_by(decision: Decision, inherited: Sequence[Reason]) -> list[Reason]:
    """The serious reasons of a `decision`, without the `inherited` blocks that its baseline has against itself.

    A floor that both sides miss still counts if its metric has regressed.
    """
    regressed = {(row.task, row.metric, row.slice) for row in decision.rows if row.verdict == "regressed"}
    before = {(one.rule, one.task, one.metric, one.slice) for one in inherited if one.level == "block"}
    return [
        one
        for one in decision.reasons
        if one.level in ("block", "inconclusive")
        and (
            (one.rule, one.task, one.metric, one.slice) not in before or (one.task, one.metric, one.slice) in regressed
        )
    ]
