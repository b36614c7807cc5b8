"""The device lane: compares the artifact that ships with its full-precision build."""

from contextlib import closing

from msgspec.structs import replace

from slmgate.checks.budgets import against_budgets
from slmgate.checks.device import agreement
from slmgate.checks.device.context import check_context, untested
from slmgate.checks.device.divergence import divergence
from slmgate.checks.device.resources import measure_resources
from slmgate.checks.registry import all_checks
from slmgate.checks.releases import hearing_of
from slmgate.checks.targets import checks_on
from slmgate.config.device import DeviceSpec
from slmgate.errors import BackendError
from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.gating.scope import scope_of
from slmgate.gating.trial import Trial
from slmgate.results.decision import Decision, DeviceFigures, Explanation, Reason
from slmgate.results.device import ContextCheck, Resources
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace


class DeviceLane:
    """A `build` against its `reference`.

    On a listed `target`, the evidence goes to that target's requirements in the build's own checklist. On any other,
    the build there is a model of its own.
    """

    def __init__(
        self, project: Workspace, reference: Model, build: Model, spec: DeviceSpec, target: str | None = None
    ) -> None:
        self.reference, self.candidate = reference, project.on_target(build, target) if target else build
        self._listed = target if target in spec.targets else None
        self._project, self._spec = project, spec
        self._tasks = [task for task in project.tasks if not task.spec.smoke] or project.tasks
        if self._listed:
            self._hearing = hearing_of(project, reference, build, checks_on(self._listed))
        else:
            self._hearing = hearing_of(project, reference, self.candidate, all_checks() if target else None)

    def gather(self, resources: Resources | None = None) -> Evidence:
        """The gate's evidence, with agreement, the context limit and the `resources`, which are measured if None."""
        checklist = self._hearing.checklist
        evidence = checklist.gather(Trial(self._project, self.reference, self.candidate, checklist.release))
        if evidence.stopped:
            return evidence
        figures = DeviceFigures()
        try:
            figures, explanations = self._agreement(evidence.main)
            evidence += Evidence(facts=[*explanations]) + self._at_the_limit()
            resources = resources or measure_resources(self.candidate, self._tasks, self._spec)
        except BackendError as error:
            message = f"The device check stopped after the quality run: {error}"
            evidence, resources = (
                evidence + Evidence(facts=[Reason(level="inconclusive", rule="budget", message=message)]),
                None,
            )
        figures = replace(figures, resources=resources, context=evidence.one(ContextCheck))
        budgets = against_budgets(self._spec.budgets_on(self._listed), figures, [task.name for task in self._tasks])
        return evidence + Evidence(facts=[figures, *budgets])

    def decide(self, command: str, evidence: Evidence) -> Decision:
        """Decides on the `evidence`, and stores that as a decision of this `command`."""
        return self._hearing.record(command, evidence, any_baseline=True, target=self._listed)

    def _agreement(self, comparisons: list[Comparison]) -> tuple[DeviceFigures, list[Explanation]]:
        by_task = {one.task: one for one in comparisons if one.role != "canary" and agreement.is_greedy(one)}
        greedy = {task: by_task[task.name] for task in self._tasks if task.name in by_task}
        noise_floor = agreement.noise_floor(self.candidate, list(greedy), self._spec.noise_examples)
        with closing(self.reference), closing(self.candidate):
            found = [divergence(self.reference, self.candidate, t, self._spec.divergence_examples) for t in self._tasks]
        figures = DeviceFigures(
            agreement=[rate for one in greedy.values() for rate in agreement.agreement(one)],
            first_differences=[first for one in greedy.values() for first in agreement.first_differences(one)],
            noise_floor=noise_floor,
            divergence=list(filter(None, found)) or None,
        )
        return figures, [group for one in greedy.values() for group in agreement.gathering(one)]

    def _at_the_limit(self) -> Evidence:
        """One task is enough, since the limit is the runtime's."""
        if not self._spec.context_examples:
            return Evidence()
        plain = (task for task in self._tasks if not (self._project.scoring(task).asking or task.spec.episode))
        task = next(plain, None)
        models = (self.reference, self.candidate)
        if task is None or any(model.live is not model or model.traits.replays for model in models):
            return untested("that needs both runtimes, and a task with no judge and no episodes")
        return check_context(
            *models, task, self._project.scoring(task), scope_of(self._project, task).policy, self._spec
        )
