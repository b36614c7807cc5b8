"""Runs a suite's tasks on both models, in the order that loads them least often."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from functools import cached_property

from slmgate.gating.comparison import Comparison, Role
from slmgate.gating.early import Sample
from slmgate.gating.evidence import Evidence
from slmgate.gating.judging import judged
from slmgate.gating.scope import Release, Scope
from slmgate.gating.sequential import FEWEST_IN_A_ROUND, read_on
from slmgate.progress import log, track
from slmgate.records import Outcome, Run
from slmgate.results.decision import Reason, Ruling
from slmgate.results.ledger import Lock
from slmgate.results.waiver import Waiver
from slmgate.runs.memory import Residence
from slmgate.runs.model import Model
from slmgate.runs.running import as_run, run_examples
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace
from slmgate.wording import count

Referee = Callable[[list[Comparison]], Ruling]
"""Says how the checklist would rule on some comparisons."""


@dataclass
class Trial:
    """A baseline and a candidate on the project's tasks. One is loaded at a time, unless they may stop early.

    Attributes:
        lock: The project's lock, if the candidate is to be compared with the models that were promoted before.
        early_stop: Whether to stop as soon as a drop is shown.
        early_pass: Whether also to stop as soon as every drop is ruled out.
        waivers: The candidate's waivers. A task that has one runs to its end.
        on_use: It is called with a model whenever it is that model's turn.
    """

    project: Workspace
    baseline: Model
    candidate: Model
    release: Release
    lock: Lock | None = None
    early_stop: bool = False
    early_pass: bool = False
    waivers: Sequence[Waiver] = ()
    on_use: Callable[[Model], None] = lambda model: None

    @cached_property
    def _residence(self) -> Residence:
        return Residence([self.baseline, self.candidate], side_by_side=False)

    @cached_property
    def scopes(self) -> dict[str, Scope]:
        return {scope.task: scope for scope in self.release.scopes}

    def run(self, referee: Referee) -> Evidence:
        """Smoke tasks come first. A model that the `referee` blocks on them is not run on the others."""
        smoke = self._run_both([task for task in self.project.tasks if task.spec.smoke])
        if smoke.comparisons and referee(smoke.comparisons) == "block":
            return smoke + Evidence(stopped="smoke")
        tasks = [task for task in self.project.tasks if not task.spec.smoke]
        if self.early_stop or self.early_pass:
            return smoke + self._run_watched(tasks, referee)
        return smoke + self._run_both(tasks)

    def use(self, model: Model) -> Model:
        """Unloads the other model, and returns this `model`."""
        self._residence.use(model)
        self.on_use(model)
        return model

    def compared(self, task: Task, old: Run, new: Run, role: Role | None = None) -> Evidence:
        """The runs `old` and `new` of a `task` as a comparison in some `role`, with its judges' verdicts."""
        if self.project.scoring(task).asking:
            self._residence.unload()
        return judged(self.project, task, self._comparison(task, old, new, role))

    def _comparison(self, task: Task, old: Run, new: Run, role: Role | None = None) -> Comparison:
        role = role or ("smoke" if task.spec.smoke else "task")
        whole = role == "incidents" or {e.id for e in task.dataset.examples} <= {e.id for e in task.examples}
        return Comparison(old, new, self.scopes[task.name].policy, role, task.spec.cluster, whole=whole)

    def _run_both(self, tasks: list[Task]) -> Evidence:
        models = self._residence.in_turn([self.baseline, self.candidate])
        runs = {model: [self.project.run_task(self.use(model), task) for task in tasks] for model in models}
        return sum(map(self.compared, tasks, runs[self.baseline], runs[self.candidate]), Evidence())

    def _run_watched(self, tasks: list[Task], referee: Referee) -> Evidence:
        """Both models stay loaded if they fit. Else the baseline runs first, and only the candidate stops early."""
        waived = {waiver.task for waiver in self.waivers}
        unwatched = [task for task in tasks if self.project.scoring(task).asking or task.name in waived]
        watched = [task for task in tasks if task not in unwatched]
        for task in unwatched:
            log.info(
                "%s runs to its end, because %s.",
                task.name,
                "it has a waiver" if task.name in waived else "a judge scores it",
            )

        self._residence.side_by_side, baselines = True, {}
        self.use(self.baseline)
        if not self._residence.together:
            baselines = {task: self.project.run_task(self.baseline, task) for task in watched}
        self.use(self.candidate)

        evidence = Evidence()
        for task in watched:
            evidence += self._run_in_rounds(task, baselines.get(task), len(watched), referee)
            if evidence.stopped:
                return evidence
        self._residence.side_by_side = False
        return evidence + self._run_both(unwatched)

    def _run_in_rounds(self, task: Task, whole_baseline: Run | None, tasks: int, referee: Referee) -> Evidence:
        models, scoring = (self.baseline, self.candidate), self.project.scoring(task)
        generated = [model.generated for model in models]
        means = scoring.metrics - scoring.corpus_metrics
        sample = Sample(task.name, task.examples, means, self.scopes[task.name].policy, task.spec.cluster, tasks)
        fewest = max(FEWEST_IN_A_ROUND, *(int(model.spec.options.get("concurrency") or 0) for model in models))
        outcomes: tuple[dict[int, Outcome], dict[int, Outcome]] = ({}, {})

        def ask(clusters: list[int]) -> list[int]:
            places = sample.members(clusters)
            examples = [task.examples[place] for place in places]
            for model, own in zip(models, outcomes, strict=True):
                if own is outcomes[0] and whole_baseline:
                    own.update((place, whole_baseline.outcomes[place]) for place in places)
                else:
                    answered = run_examples(model, model.prompting(task), task, scoring, examples)
                    own.update(zip(places, answered, strict=True))
            sample.observe(clusters, *([own[place] for place in places] for own in outcomes))
            return places

        def so_far() -> Comparison:
            old, new = (
                as_run(model, model.prompting(task), task, scoring, [own[p] for p in sorted(own)], model.generated - n)
                for model, own, n in zip(models, outcomes, generated, strict=True)
            )
            return self._comparison(task, old, new)

        def visit(may_pass: bool) -> None:
            rounds = read_on(lambda: sample.wanted(fewest, may_pass), ask)
            left = len(task.examples) - len(outcomes[1])
            for _ in track(rounds, f"{self.candidate.name} on {task.name}", left, may_stop=True):
                pass

        # The sequential test is for means, so it proves nothing of a corpus metric.
        policy = self.scopes[task.name].policy
        gates_corpus = any(policy.gates(metric) or policy.sets_floor(metric) for metric in scoring.corpus_metrics)
        visit(self.early_pass and not gates_corpus)
        if not sample.watch().blocked and not sample.is_complete and referee([so_far()]) not in ("pass", "warn"):
            visit(False)

        comparison, watch = so_far(), sample.watch()
        for run in (comparison.baseline, comparison.candidate):
            self.project.store.save_run(run)
        if sample.is_complete:
            return Evidence([comparison])
        if watch.blocked:
            return Evidence([replace_fields(comparison, whole=False, watch=watch)], stopped="early")
        message = (
            f"{task.name} passed early: a sequential test ruled out the tolerated drop in every critical row after "
            f"{len(outcomes[1]):,} of {count(len(task.examples), 'example')}."
        )
        return Evidence([comparison], [Reason(level="note", rule="early-pass", task=task.name, message=message)])
