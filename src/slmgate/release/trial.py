"""Runs a suite's tasks on both models, in the order that loads them least often."""

from collections.abc import Callable, Iterator, Sequence

from slmgate.config.policy import matches
from slmgate.gating.early import EARLY_SHARE
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair, Role
from slmgate.gating.rows import row_results
from slmgate.gating.rules.incidents import lost_incidents
from slmgate.gating.rules.registry import task_reason
from slmgate.gating.rules.rows import is_broken
from slmgate.judges.gate import judge_pair
from slmgate.progress import log
from slmgate.records import SCORE, Example, Outcome, Run
from slmgate.release.early import Rounds
from slmgate.release.preflight import policy_of
from slmgate.results.decision import Reason
from slmgate.runs.memory import fit_together
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.rounds import play
from slmgate.runs.running import dialogues
from slmgate.runs.tasks import Task


class Trial:
    """A baseline and a candidate on the project's tasks. One is loaded at a time, unless they may stop early.

    `on_use` is called with a model whenever it is that model's turn.
    """

    def __init__(
        self,
        project: Project,
        baseline: Model,
        candidate: Model,
        critical: Sequence[str],
        on_use: Callable[[Model], None],
    ) -> None:
        self._on_use = on_use
        self.project, self.baseline, self.candidate = project, baseline, candidate
        self.policies = {task: policy_of(project, task, critical) for task in project.tasks}
        self._loaded: Model | None = None

    def run(self, early_stop: bool, early_pass: bool = False) -> Evidence:
        """Smoke tasks come first. A model that fails one is not run on the others."""
        smoke = self._run_both([task for task in self.project.tasks if task.spec.smoke])
        if any(map(is_broken, row_results(smoke.pairs))):
            return smoke + Evidence(stopped="smoke")
        tasks = [task for task in self.project.tasks if not task.spec.smoke]
        return smoke + (self._run_watched(tasks, early_pass) if early_stop or early_pass else self._run_both(tasks))

    def use(self, model: Model) -> Model:
        """Unloads the other model, and returns this one."""
        if self._loaded and self._loaded.backend is not model.backend:
            self._loaded.close()
        self._loaded = model
        self._on_use(model)
        return model

    def compared(self, task: Task, old: Run, new: Run, role: Role | None = None) -> Evidence:
        """Two runs of a task as a pair, with its judges' verdicts and a second answer to each lost incident."""
        if self.project.scoring(task).asking and self._loaded:
            self._loaded.close()
        judged = judge_pair(self.project, task, old, new)
        role = role or ("smoke" if task.spec.smoke else "task")
        pair = Pair(
            judged.baseline, judged.candidate, self.policies[task], role, task.spec.cluster, judged.uncalibrated
        )
        if self.candidate.live is self.candidate:
            pair.retries.update({example.id: self._ask_again(task, example) for example in lost_incidents(pair)})
        findings = [*judged.reasons, *self._unmeasured_metrics(task, pair)]
        return Evidence([pair], findings, calibrations=judged.calibrations)

    def _run_both(self, tasks: list[Task]) -> Evidence:
        order = [self.baseline, self.candidate]
        if self._loaded is self.candidate:
            order.reverse()
        runs = {
            model: [self.project.run_task(self.use(model), task) for task in tasks] for model in dict.fromkeys(order)
        }
        return sum(map(self.compared, tasks, runs[self.baseline], runs[self.candidate]), Evidence())

    def _run_watched(self, tasks: list[Task], may_pass: bool) -> Evidence:
        """Both models stay loaded if they fit. Else the baseline runs first, and only the candidate stops early."""
        judged = [task for task in tasks if self.project.scoring(task).asking]
        watched = [task for task in tasks if task not in judged]
        for task in judged:
            log.info("%s runs to its end, because a judge scores it.", task.name)
        models, baselines = (self.baseline, self.candidate), {}
        if not fit_together(models):
            baselines = {task: self.project.run_task(self.use(self.baseline), task) for task in watched}
            self.use(self.candidate)
        else:
            for model in models:
                self._on_use(model)
        evidence, self._loaded = Evidence(spent=EARLY_SHARE), None
        for task in watched:
            rounds = Rounds(self.project, task, self.policies[task], models, baselines.get(task))
            old, new, reason = rounds.run(1 / len(watched), may_pass)
            if reason and reason.level == "block":
                pair = Pair(old, new, self.policies[task], cluster=task.spec.cluster, stopped_early=True)
                return evidence + Evidence([pair], [reason], stopped="early")
            evidence += self.compared(task, old, new) + Evidence(findings=[reason] if reason else [])
        if self.baseline.backend is not self.candidate.backend:
            self.baseline.close()
        self._loaded = self.candidate
        return evidence + self._run_both(judged)

    def _metrics(self, task: Task) -> set[str]:
        return {SCORE, *self.project.scoring(task).metrics}

    def _unmeasured_metrics(self, task: Task, pair: Pair) -> Iterator[Reason]:
        for metric in sorted(self._metrics(task) - set(pair.metrics)):
            if pair.role == "task" and any(matches(metric, p) for p in (*pair.policy.metrics, *pair.policy.floors)):
                yield task_reason(
                    pair, "inconclusive", "missing-scores", f"no example has the gated metric {metric}.", metric
                )

    def _ask_again(self, task: Task, example: Example) -> Outcome:
        model = self.use(self.candidate)
        scoring = self.project.scoring(task)
        asked = dialogues(model, model.prompting(task), task, scoring, [example])
        answers = play(asked, lambda requests: [model.ask([request])[0] for request in requests])
        return scoring.outcomes([example], answers)[0]
