"""`device`: compares the artifact that ships with its full-precision build."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Unpack

import msgspec

from slmgate.config.arguments import verb
from slmgate.config.device import DeviceSpec
from slmgate.config.loading import overridden
from slmgate.devices import agreement
from slmgate.devices.budgets import budget_reasons
from slmgate.devices.context import check_context, untested
from slmgate.devices.divergence import divergence
from slmgate.devices.resources import identity_sha256, measure_resources
from slmgate.errors import BackendError, DataError
from slmgate.files.text import read_text
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair
from slmgate.ledger.recording import record
from slmgate.release.gate import gather
from slmgate.release.preflight import check_policy, policy_of, with_critical
from slmgate.results.decision import Decision, Reason
from slmgate.results.device import Diagnosis, Resources
from slmgate.runs.doctor import diagnose
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.settings import Place


@verb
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
    """Gates a build against its reference on quality, agreement and resources.

    Args:
        model: The build that will ship.
        reference: The model that it was built from, in full precision.
        critical: Slices that may block, beside those of the policy.
        sustained_seconds: How long to generate without a pause. 0 leaves that test out. The default is the config's.
        resources: A file from `measure` on the target machine, to use in place of measuring here.
        show_heldout: Whether the result may quote held-out examples.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.device("checkpoint", "checkpoint", limit=2, max_tokens=2, sustained_seconds=0).rows[0].delta
        0.0
    """
    with Project(options) as project:
        lane = DeviceLane(project, project.model(reference), project.model(model), _spec(project, sustained_seconds))
        check_policy(project, critical)
        project.check([lane.reference, lane.candidate])
        carried = _carried(Path(resources), lane.candidate) if resources else None
        diagnosis = diagnose(lane.reference, lane.candidate, project.tasks)
        blame = "Differences in the outputs may not come from the weights alone."
        faults = [Reason(level="warn", rule="prompt", message=f"{f.message} {blame}") for f in diagnosis.findings]
        evidence = lane.gather(critical, show_heldout, carried) + Evidence([], faults, {"doctor": diagnosis})
        return lane.decide("device", evidence, critical, show_heldout)


@verb
def doctor(baseline: str | Path, candidate: str | Path, **options: Unpack[RunOptions]) -> Diagnosis:
    """Checks that two runtimes give the model the same prompts. Without any work, it uses a few prompts of its own.

    Args:
        baseline: The model in one runtime.
        candidate: The model in the other runtime.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.doctor("checkpoint", "checkpoint", limit=2).passed
        True
    """
    with Project(options) as project:
        has_work = project.config.tasks or any(map(options.get, ("suite", "task", "data")))
        return diagnose(project.model(baseline), project.model(candidate), project.tasks if has_work else [])


@verb
def measure(model: str | Path, *, sustained_seconds: float | None = None, **options: Unpack[RunOptions]) -> Resources:
    """Measures a model's speed and memory on this machine. It needs no reference and makes no decision.

    Args:
        model: The model.
        sustained_seconds: How long to generate without a pause. 0 leaves that test out. The default is the config's.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.measure("checkpoint", limit=2, max_tokens=2, sustained_seconds=0).file_bytes > 0
        True
    """
    with Project(options) as project:
        return measure_resources(project.model(model), project.tasks, _spec(project, sustained_seconds))


class DeviceLane:
    def __init__(self, project: Project, reference: Model, candidate: Model, spec: DeviceSpec) -> None:
        self.reference, self.candidate = reference, candidate
        self._project, self._spec = project, spec
        self._tasks = [task for task in project.tasks if not task.spec.smoke] or project.tasks

    def gather(
        self, critical: Sequence[str], show_heldout: bool = False, resources: Resources | None = None
    ) -> Evidence:
        """The gate's evidence, with agreement, the context limit and resources, held to the budgets."""
        evidence = gather(self._project, self.reference, self.candidate, critical=critical)
        if evidence.stopped:
            return evidence
        try:
            evidence += self._agreement(evidence.main_pairs, show_heldout)
            evidence += self._at_the_limit()
            resources = resources or measure_resources(self.candidate, self._tasks, self._spec)
        except BackendError as error:
            message = f"The device check stopped after the quality run: {error}"
            return evidence + Evidence(findings=[Reason(level="inconclusive", rule="budget", message=message)])
        evidence += Evidence(figures={"resources": resources})
        over = budget_reasons(self._spec.budgets, evidence.figures, [task.name for task in self._tasks])
        return evidence + Evidence(findings=list(over))

    def decide(self, command: str, evidence: Evidence, critical: Sequence[str], show_heldout: bool = False) -> Decision:
        """Decides, and stores the decision. Other budgets, or another machine's figures, can lift a block."""
        project, resources = self._project, evidence.figures.get("resources")
        terms = [self._spec.budgets, self._spec.context, resources and resources.hardware]
        policy = with_critical(project.config.gate, critical)
        sides = self.reference, self.candidate
        return record(
            project, command, *sides, evidence, policy, tasks=project.tasks, terms=terms, show_heldout=show_heldout
        )

    def _agreement(self, pairs: list[Pair], show_heldout: bool) -> Evidence:
        by_task = {pair.task: pair for pair in pairs if pair.role != "canary" and agreement.is_greedy(pair)}
        greedy = {task: by_task[task.name] for task in self._tasks if task.name in by_task}
        figures: dict[str, Any] = {
            "agreement": [rate for pair in greedy.values() for rate in agreement.agreement(pair)],
            "first_differences": [one for p in greedy.values() for one in agreement.first_differences(p, show_heldout)],
            "noise_floor": agreement.noise_floor(self.candidate, list(greedy), self._spec.noise_examples),
        }
        with closing(self.reference), closing(self.candidate):
            found = [divergence(self.reference, self.candidate, t, self._spec.divergence_examples) for t in self._tasks]
        return Evidence(
            figures=figures | {"divergence": list(filter(None, found)) or None},
            explanations=[one for pair in greedy.values() for one in agreement.gathering(pair, show_heldout)],
        )

    def _at_the_limit(self) -> Evidence:
        """One task is enough, since the limit is the runtime's."""
        if not self._spec.context_examples:
            return Evidence()
        plain = (task for task in self._tasks if not (self._project.scoring(task).asking or task.spec.episode))
        task = next(plain, None)
        models = (self.reference, self.candidate)
        if task is None or any(model.live is not model or model.traits.replays for model in models):
            return untested("that needs both runtimes, and a task with no judge and no episodes")
        return check_context(*models, task, self._project.scoring(task), policy_of(self._project, task), self._spec)


def _spec(project: Project, sustained_seconds: float | None) -> DeviceSpec:
    changes = {} if sustained_seconds is None else {"sustained_seconds": sustained_seconds}
    return overridden(project.config.device, changes, Place())


def _carried(path: Path, model: Model) -> Resources:
    try:
        resources = msgspec.json.decode(read_text(path), type=Resources)
    except msgspec.DecodeError as error:
        raise DataError(f"{path}: not the output of `slmgate measure --json`: {error}.") from None
    if resources.identity_sha256 != identity_sha256(model):
        raise DataError(f"{path} was measured on other weights or runtime settings than {model.name}'s.")
    return resources
