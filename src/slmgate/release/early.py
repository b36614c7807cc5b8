"""Runs one task on both models in rounds, until a sequential test decides or the examples run out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slmgate.config.policy import Policy
from slmgate.gating.decide import decide
from slmgate.gating.early import EarlyStop
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair
from slmgate.progress import track
from slmgate.records import SCORE, Outcome, Run
from slmgate.results.decision import Reason
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.running import as_run, run_examples
from slmgate.runs.tasks import Task

_FEWEST_IN_A_ROUND = 32


class Stopped(NamedTuple):
    """Both runs, of the examples that were visited, and the block or the note of a pass that ended them early."""

    baseline: Run
    candidate: Run
    reason: Reason | None


class Rounds:
    """`whole_baseline` is the baseline's finished run, if the two models cannot be loaded at once."""

    def __init__(
        self, project: Project, task: Task, policy: Policy, models: tuple[Model, Model], whole_baseline: Run | None
    ) -> None:
        self._project, self._task, self._policy, self._models = project, task, policy, models
        self._whole_baseline = whole_baseline
        self._scoring = project.scoring(task)
        self._promptings = [model.prompting(task) for model in models]
        self._generated = [model.generated for model in models]
        self._outcomes: tuple[dict[int, Outcome], dict[int, Outcome]] = ({}, {})
        self._reason: Reason | None = None

    def run(self, share: float, may_pass: bool) -> Stopped:
        """Runs and stores both sides. `share` is this task's part of the false blocks that stopping early may spend."""
        task, scores = self._task, dict.fromkeys({SCORE, *self._scoring.metrics}, 1.0)
        blank = Run(id="", model="", task=task.name, outcomes=[Outcome(e, scores=scores) for e in task.examples])
        watch = EarlyStop(Pair(blank, blank, self._policy, cluster=task.spec.cluster), share)
        label = f"{self._models[1].name} on {task.name}"
        for _ in track(self._visit(watch, may_pass), label, len(task.examples), may_stop=True):
            pass
        runs = self._runs()
        for run in runs:
            self._project.store.save_run(run)
        return Stopped(*runs, self._reason)

    def _visit(self, watch: EarlyStop, may_pass: bool) -> Iterator[int]:
        in_flight = (int(model.spec.options.get("concurrency") or 0) for model in self._models)
        # Whole rounds, so that what is seen does not depend on which answers come back first.
        for places in watch.rounds(max(_FEWEST_IN_A_ROUND, *in_flight)):
            yield from self._ask(watch, places)
            if reason := watch.block():
                self._reason = reason
                return
            if may_pass and watch.is_proved():
                yield from self._ask(watch, watch.still_needed())
                if len(self._outcomes[1]) < len(self._task.examples) and self._is_clean():
                    self._reason = watch.passed()
                    return
                may_pass = False

    def _ask(self, watch: EarlyStop, places: Sequence[int]) -> Sequence[int]:
        examples = [self._task.examples[place] for place in places]
        for side, (model, prompting) in enumerate(zip(self._models, self._promptings, strict=True)):
            if side == 0 and self._whole_baseline is not None:
                outcomes = [self._whole_baseline.outcomes[place] for place in places]
            else:
                outcomes = run_examples(model, prompting, self._task, self._scoring, examples, quiet=True)
            self._outcomes[side].update(zip(places, outcomes, strict=True))
        watch.observe(places, *([found[place] for place in places] for found in self._outcomes))
        return places

    def _is_clean(self) -> bool:
        """Whether the ordinary rules pass the visited examples too, and the sequential test covers all that gates."""
        pair = Pair(*self._runs(), self._policy, cluster=self._task.spec.cluster)
        decision = decide(Evidence([pair]), self._policy)
        gated = {*pair.floors, *(row.metric for row in decision.rows if row.critical)}
        return decision.passed and decision.proven and gated <= pair.columns.keys()

    def _runs(self) -> tuple[Run, Run]:
        old, new = (
            as_run(model, prompting, self._task, self._scoring, [found[p] for p in sorted(found)], model.generated - n)
            for model, prompting, found, n in zip(
                self._models, self._promptings, self._outcomes, self._generated, strict=True
            )
        )
        return old, new
