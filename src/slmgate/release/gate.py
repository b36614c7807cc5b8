"""`gate`: runs the work on a baseline and a candidate, and decides."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Unpack

from msgspec.structs import replace

from slmgate.config.policy import matches
from slmgate.gating.decide import decide, fails_smoke, with_reasons
from slmgate.gating.early import EARLY_SHARE, EarlyStop
from slmgate.gating.incidents import incident_reasons
from slmgate.gating.pairs import Pair
from slmgate.gating.task_rules import task_reason
from slmgate.judges.gate import judge_pair
from slmgate.ledger.lock import find_baseline
from slmgate.progress import log
from slmgate.records import SCORE, Example, Outcome, Run
from slmgate.release.preflight import (
    check_policy,
    contamination,
    policy_of,
    unsampled_slices,
    with_critical,
)
from slmgate.release.promote import remember
from slmgate.results.decision import Decision, Reason
from slmgate.results.judging import Calibration
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.runs.stored_model import StoredModel
from slmgate.runs.tasks import Task

if TYPE_CHECKING:
    from slmgate.canaries.check import Canary


class GateResult(NamedTuple):
    """`pairs` hold the two runs of each task that was reached, as `.baseline` and `.candidate`."""

    decision: Decision
    pairs: list[Pair]


def gate(
    model: str | Path,
    baseline: str | Path | None = None,
    *,
    critical: Sequence[str] = (),
    early_stop: bool = False,
    show_heldout: bool = False,
    **options: Unpack[RunOptions],
) -> Decision:
    """Decides whether `model` may replace the baseline: the one named, else the promoted one, else the config's."""
    with Project(options) as project:
        candidate = project.model(model)
        reference, notes = find_baseline(project, baseline)
        result = gate_models(
            project, reference, candidate, critical=critical, early_stop=early_stop, show_heldout=show_heldout
        )
        decision = with_reasons(result.decision, notes)
        remember(project, candidate, decision)
        return decision


def gate_models(
    project: Project,
    baseline: Model,
    candidate: Model,
    *,
    critical: Sequence[str] = (),
    early_stop: bool = False,
    show_heldout: bool = False,
) -> GateResult:
    """Only one of the two models is loaded at a time, and neither is afterwards."""
    critical = [critical] if isinstance(critical, str) else critical
    check_policy(project, critical)
    trial = _Trial(project, baseline, candidate, critical)
    with closing(baseline), closing(candidate):
        trial.conduct(early_stop)
    decision = decide(
        trial.pairs,
        with_critical(project.config.gate, critical),
        trial.reasons,
        show_heldout=show_heldout,
        final_share=1 - EARLY_SHARE if early_stop else 1,
        unfinished=trial.pairs[-1] if trial.stopped == "early" else None,
    )
    return GateResult(replace(decision, calibrations=trial.calibrations, stopped=trial.stopped), trial.pairs)


class _Trial:
    """Gathers the evidence, in the order that loads the models least often."""

    def __init__(self, project: Project, baseline: Model, candidate: Model, critical: Sequence[str]) -> None:
        self.project, self.baseline, self.candidate = project, baseline, candidate
        self.policies = {task: policy_of(project, task, critical) for task in project.tasks}
        self.pairs: list[Pair] = []
        self.reasons: list[Reason] = []
        self.calibrations: list[Calibration] = []
        self.stopped: Literal["smoke", "early"] | None = None
        self._loaded: Model | None = None

    def conduct(self, early_stop: bool) -> None:
        smoke = [task for task in self.project.tasks if task.spec.smoke]
        tasks = [task for task in self.project.tasks if not task.spec.smoke]
        self._check_first()
        canary = self._prepare_canary()
        self._run_both(smoke)
        if any(map(fails_smoke, self.pairs)):
            self.stopped = "smoke"
            return
        if early_stop:
            self._run_watched(tasks)
        else:
            self._run_both(tasks)
        if canary and not self.stopped:
            self._use(self.baseline)
            pairs, reasons = canary.run()
            self.pairs += pairs
            self.reasons += reasons

    def _check_first(self) -> None:
        self.project.check([self.baseline, self.candidate])
        self.reasons += contamination(self.candidate, self.project.tasks)
        self.reasons += [reason for task, policy in self.policies.items() for reason in unsampled_slices(task, policy)]

    def _use(self, model: Model) -> Model:
        if self._loaded and self._loaded is not model:
            self._loaded.close()
        self._loaded = model
        return model

    def _run_both(self, tasks: list[Task]) -> None:
        order = [self.baseline, self.candidate]
        if self._loaded is self.candidate:
            order.reverse()
        runs = {model: [self.project.run(self._use(model), task) for task in tasks] for model in dict.fromkeys(order)}
        for task, old, new in zip(tasks, runs[self.baseline], runs[self.candidate], strict=True):
            self._add(task, old, new)

    def _run_watched(self, tasks: list[Task]) -> None:
        baselines = [self.project.run(self._use(self.baseline), task) for task in tasks]
        for task, old in zip(tasks, baselines, strict=True):
            watch = self._watch(task, old, share=1 / len(tasks))
            new = self.project.run(self._use(self.candidate), task, watch)
            if watch and watch.reason:
                self.reasons.append(watch.reason)
                visited = {outcome.example.id for outcome in new.outcomes}
                old = replace(old, outcomes=[outcome for outcome in old.outcomes if outcome.example.id in visited])
                self.pairs.append(Pair(old, new, self.policies[task]))
                self.stopped = "early"
                return
            self._add(task, old, new)

    def _watch(self, task: Task, baseline: Run, share: float) -> EarlyStop | None:
        if task.spec.cluster or self.project.scoring(task).asking:
            log.info(
                "%s runs to its end: stopping early needs examples that are independent and not judged.", task.name
            )
            return None
        policy = self.policies[task]
        return EarlyStop(baseline, policy, sorted(filter(policy.gates, self._metrics(task))), share)

    def _metrics(self, task: Task) -> set[str]:
        return {SCORE, *self.project.scoring(task).metrics}

    def _add(self, task: Task, old: Run, new: Run) -> None:
        if self.project.scoring(task).asking and self._loaded:
            self._loaded.close()
        judged = judge_pair(self.project, task, old, new)
        role: Literal["smoke", "task"] = "smoke" if task.spec.smoke else "task"
        pair = Pair(
            judged.baseline, judged.candidate, self.policies[task], role, task.spec.cluster, judged.uncalibrated
        )
        self.pairs.append(pair)
        self.calibrations += [found for found in judged.calibrations if found not in self.calibrations]
        self.reasons += [*judged.reasons, *incident_reasons(pair, partial(self._ask_again, task))]
        self.reasons += self._unmeasured_metrics(task, pair)

    def _unmeasured_metrics(self, task: Task, pair: Pair) -> Iterator[Reason]:
        for metric in sorted(self._metrics(task) - set(pair.metrics)):
            if pair.role == "task" and any(matches(metric, p) for p in (*pair.policy.metrics, *pair.policy.floors)):
                yield task_reason(
                    pair, "inconclusive", "missing-scores", f"no example has the gated metric {metric}.", metric
                )

    def _ask_again(self, task: Task, example: Example) -> Outcome | None:
        if isinstance(self.candidate, StoredModel):
            return None
        model = self._use(self.candidate)
        answers = [model.ask([request])[0] for request in model.requests(task, [example])]
        return self.project.scoring(task).outcomes([example], [answers])[0]

    def _prepare_canary(self) -> "Canary | None":
        if not (self.project.suite and self.project.suite.canary):
            return None
        from slmgate.canaries.check import Canary

        return Canary(self.project, self.baseline, self.candidate, self.project.suite.canary)
