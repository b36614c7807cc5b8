"""What a gate checks beside running its tasks. To add a check, add a function with `@check` here."""

from collections.abc import Callable

from slmgate.gating.evidence import Evidence
from slmgate.records import INCIDENT
from slmgate.release.preflight import contamination, unsampled_slices
from slmgate.release.trial import Trial
from slmgate.runs.running import as_run, run_examples
from slmgate.runs.tasks import Task

Later = Callable[[Evidence], Evidence]
Check = Callable[[Trial], Evidence | Later]
"""Runs before any inference. It returns its evidence, or a function that is given the tasks' evidence once that is
complete. So a check that needs the models can still refuse a wrong setting early."""

CHECKS: list[Check] = []


def check(function: Check) -> Check:
    """Registers a check."""
    CHECKS.append(function)
    return function


@check
def _contamination(trial: Trial) -> Evidence:
    return Evidence(findings=list(contamination(trial.candidate, trial.project.tasks)))


@check
def _unsampled_slices(trial: Trial) -> Evidence:
    return Evidence(
        findings=[found for task, policy in trial.policies.items() for found in unsampled_slices(task, policy)]
    )


@check
def _incidents_outside_the_split(trial: Trial) -> Later:
    return lambda _: sum((_skipped_incidents(trial, task) for task in trial.project.tasks), Evidence())


@check
def _canary(trial: Trial) -> Evidence | Later:
    if not (trial.project.suite and trial.project.suite.canary):
        return Evidence()
    from slmgate.canaries.check import Canary

    canary = Canary(trial.project, trial.baseline, trial.candidate, trial.project.suite.canary)

    def run(_: Evidence) -> Evidence:
        trial.use(trial.baseline)
        return canary.run()

    return run


def _skipped_incidents(trial: Trial, task: Task) -> Evidence:
    """Their outputs are stored. The runs are not, because they would stand in the task's history."""
    chosen = {example.id for example in task.examples}
    skipped = [example for example in task.dataset.examples if INCIDENT in example.slices and example.id not in chosen]
    if not skipped:
        return Evidence()
    scoring, runs = trial.project.scoring(task), {}
    for model in (trial.candidate, trial.baseline):
        prompting = model.prompting(task)
        outcomes = run_examples(trial.use(model), prompting, task, scoring, skipped, quiet=True)
        runs[model] = as_run(model, prompting, task, scoring, outcomes, 0)
    return Evidence(trial.compared(task, runs[trial.baseline], runs[trial.candidate], "incidents").pairs)
