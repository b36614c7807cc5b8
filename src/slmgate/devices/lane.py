"""The device lane: the artifact that ships, against its full-precision build."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Unpack

import msgspec
from msgspec.structs import replace

from slmgate.config.device import DeviceSpec
from slmgate.config.loading import overridden
from slmgate.devices import agreement
from slmgate.devices.budgets import budget_reasons
from slmgate.devices.context import AtTheLimit, check_context
from slmgate.devices.divergence import divergence
from slmgate.devices.resources import identity_sha256, measure_resources
from slmgate.errors import BackendError, DataError
from slmgate.files.text import read_text
from slmgate.gating.decide import with_reasons
from slmgate.gating.pairs import Pair
from slmgate.release.gate import gate_models
from slmgate.release.preflight import check_policy, policy_of
from slmgate.results.decision import Decision, Reason
from slmgate.results.device import Diagnosis, Resources
from slmgate.runs.doctor import diagnose
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.runs.stored_model import StoredModel
from slmgate.settings import Place


def device(
    model: str | Path,
    reference: str | Path,
    *,
    critical: Sequence[str] = (),
    sustained_seconds: float | None = None,
    resources: str | Path | None = None,
    show_heldout: bool = False,
    **options: Unpack[RunOptions],
) -> Decision:
    """Quality, agreement and resources. `resources` is a file from `measure` on the target machine."""
    with Project(options) as project:
        lane = DeviceLane(project, project.model(reference), project.model(model), _spec(project, sustained_seconds))
        check_policy(project, [critical] if isinstance(critical, str) else critical)
        project.check([lane.reference, lane.candidate])
        carried = _carried(Path(resources), lane.candidate) if resources else None
        diagnosis = diagnose(lane.reference, lane.candidate, project.tasks)
        decision = lane.run(critical, show_heldout, carried)
        blame = "Differences in the outputs are not the weights' alone."
        faults = [Reason(level="warn", rule="prompt", message=f"{f.message} {blame}") for f in diagnosis.findings]
        return with_reasons(replace(decision, doctor=diagnosis), faults)


def doctor(baseline: str | Path, candidate: str | Path, **options: Unpack[RunOptions]) -> Diagnosis:
    """Whether two runtimes give the model the same prompts: the work's, if there is any, or else a few of its own."""
    with Project(options) as project:
        has_work = project.config.tasks or any(map(options.get, ("suite", "task", "data")))
        return diagnose(project.model(baseline), project.model(candidate), project.tasks if has_work else [])


def measure(model: str | Path, *, sustained_seconds: float | None = None, **options: Unpack[RunOptions]) -> Resources:
    """Speed and memory alone, with no reference and no decision."""
    with Project(options) as project:
        return measure_resources(project.model(model), project.tasks, _spec(project, sustained_seconds))


class DeviceLane:
    def __init__(self, project: Project, reference: Model, candidate: Model, spec: DeviceSpec) -> None:
        self.reference, self.candidate = reference, candidate
        self._project, self._spec = project, spec
        self._tasks = [task for task in project.tasks if not task.spec.smoke] or project.tasks

    def run(self, critical: Sequence[str], show_heldout: bool = False, resources: Resources | None = None) -> Decision:
        decision, pairs = gate_models(
            self._project, self.reference, self.candidate, critical=critical, show_heldout=show_heldout
        )
        if decision.stopped:
            return decision
        try:
            decision = self._with_agreement(decision, pairs, show_heldout)
            decision = self._with_context(decision)
            resources = resources or measure_resources(self.candidate, self._tasks, self._spec)
        except BackendError as error:
            message = f"The device check broke off after the quality run: {error}"
            return with_reasons(decision, [Reason(level="inconclusive", rule="budget", message=message)])
        decision = replace(decision, resources=resources)
        return with_reasons(decision, budget_reasons(self._spec.budgets, decision, [t.name for t in self._tasks]))

    def _with_agreement(self, decision: Decision, pairs: list[Pair], show_heldout: bool) -> Decision:
        by_task = {pair.task: pair for pair in pairs if pair.role != "canary" and agreement.is_greedy(pair)}
        greedy = {task: by_task[task.name] for task in self._tasks if task.name in by_task}
        decision = replace(
            decision,
            agreement=[rate for pair in greedy.values() for rate in agreement.agreement(pair)],
            first_differences=[one for p in greedy.values() for one in agreement.first_differences(p, show_heldout)],
            explanations=decision.explanations
            + [e for p in greedy.values() for e in agreement.gathering(p, show_heldout)],
            noise_floor=agreement.noise_floor(self.candidate, list(greedy), self._spec.noise_examples),
        )
        with closing(self.reference), closing(self.candidate):
            found = [divergence(self.reference, self.candidate, t, self._spec.divergence_examples) for t in self._tasks]
        return replace(decision, divergence=list(filter(None, found)) or None)

    def _with_context(self, decision: Decision) -> Decision:
        found = self._at_the_limit()
        decision = replace(decision, rows=decision.rows + found.rows, changed=decision.changed + found.changed)
        return with_reasons(replace(decision, context=found.check), found.reasons)

    def _at_the_limit(self) -> AtTheLimit:
        """One task is enough, since the limit is the runtime's."""
        if not self._spec.context_examples:
            return AtTheLimit()
        task = next((task for task in self._tasks if not self._project.scoring(task).asking), None)
        models = (self.reference, self.candidate)
        if task is None or any(isinstance(m, StoredModel) or m.identity.answers_by for m in models):
            message = "The context limit was not tested: that needs both runtimes, and a task with no judge."
            return AtTheLimit(reasons=[Reason(level="note", rule="context", message=message)])
        return check_context(*models, task, self._project.scoring(task), policy_of(self._project, task), self._spec)


def _spec(project: Project, sustained_seconds: float | None) -> DeviceSpec:
    changes = {} if sustained_seconds is None else {"sustained_seconds": sustained_seconds}
    return overridden(project.config.device, changes, Place())


def _carried(path: Path, model: Model) -> Resources:
    try:
        resources = msgspec.json.decode(read_text(path), type=Resources)
    except msgspec.DecodeError as error:
        raise DataError(f"{path}: not what `slmgate measure --json` prints: {error}.") from None
    if resources.identity_sha256 != identity_sha256(model):
        raise DataError(f"{path} was measured on other weights or runtime settings than {model.name}'s.")
    return resources
