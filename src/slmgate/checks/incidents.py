"""An input that once failed in production must not fail again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import isnan
from typing import NamedTuple

from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import Finding, failed, met, unsettled, warning
from slmgate.gating.scope import Release
from slmgate.gating.trial import Trial
from slmgate.records import INCIDENT, SCORE, Example, Generation, Outcome, Request
from slmgate.results.checklist import Requirement
from slmgate.runs.running import as_run, run_examples
from slmgate.runs.tasks import Task
from slmgate.wording import count, some

CLEAR_LOSS = 0.5


class SecondAnswer(NamedTuple):
    """The candidate's answer to an incident that it failed, when it was asked again, alone."""

    task: str
    outcome: Outcome


class Incidents(Check):
    name = "incidents"
    met_when = (
        "The candidate passes every example in the slice `incident` that the baseline passes. Incidents are run "
        "whatever the split or limit, and they do not count as contamination."
    )
    rules = {
        "incident": Rule(
            "Fails: the candidate fails an incident, and fails it again when asked alone. It only warns if both models "
            "fail it, or if the candidate then passes it.",
            "Read the candidate's answers to these incidents, and fix the model.",
        )
    }

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        return (cls.requirement(scope.task, SCORE, INCIDENT) for scope in release.tasks if INCIDENT in scope.slices)

    @classmethod
    def gather(cls, trial: Trial, evidence: Evidence) -> Evidence:
        tasks = {task.name: task for task in trial.project.tasks if not task.spec.smoke}
        outside = [one for task in tasks.values() for one in _outside_the_split(trial, task)]
        if trial.candidate.live is not trial.candidate:
            return Evidence(outside)
        lost = [
            (tasks[one.task], example)
            for one in (*evidence.comparisons, *outside)
            if one.role in ("task", "incidents")
            for example, status in _statuses(one, {})
            if status == "lost"
        ]
        return Evidence(outside, [SecondAnswer(task.name, _ask_again(trial, task, example)) for task, example in lost])

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        own = [one for one in self.evidence.comparisons if one.task == requirement.task and INCIDENT in one.slices]
        if not own or any(one.watch or SCORE in one.uncalibrated for one in own):
            return
        again = {
            one.outcome.example.id: one.outcome
            for one in self.evidence.found(SecondAnswer)
            if one.task == requirement.task
        }
        ids: dict[str | None, tuple[str, ...]] = defaultdict(tuple)
        for example, status in (found for one in own for found in _statuses(one, again)):
            ids[status] += (example.id,)

        def told(status: str, text: str) -> str:
            return f"{text.format(count(len(ids[status]), 'incident example'))}: {some(ids[status])}."

        yield met()
        if ids["lost"]:
            yield failed(
                "incident", told("lost", "the candidate fails {} that the baseline passes"), examples=ids["lost"]
            )
        if ids["no retry"]:
            text = "the candidate failed {}, and gave no answer when asked again"
            yield unsettled("missing-scores", told("no retry", text), examples=ids["no retry"])
        if ids["unscored"]:
            text = "a side has no score for {} from outside this split"
            yield unsettled("missing-scores", told("unscored", text), examples=ids["unscored"])
        if ids["unsteady"]:
            text = "the candidate failed {} in the run, but passed when asked alone"
            yield warning("incident", told("unsteady", text), ids["unsteady"])
        if ids["open"]:
            yield warning("incident", told("open", "both models fail {}"), ids["open"])


def _statuses(comparison: Comparison, again: dict[str, Outcome]) -> Iterator[tuple[Example, str | None]]:
    if SCORE not in comparison.uncalibrated:
        for place in comparison.places_in(INCIDENT):
            example = comparison.outcomes[place][1].example
            yield example, _status(comparison, place, again.get(example.id))


def _status(comparison: Comparison, place: int, retry: Outcome | None) -> str | None:
    policy, score = comparison.policy, comparison.columns[SCORE]
    before, after = (policy.merit(SCORE, side[place]) for side in (score.baseline, score.candidate))
    if after >= policy.incident_pass:
        return None
    if isnan(before - after):
        return "unscored" if comparison.role == "incidents" else None  # A task's missing scores make it unfair.
    if before < policy.incident_pass and before - after < CLEAR_LOSS:
        return "open"
    if retry and retry.error:
        return "no retry"
    # A pairwise judge cannot score a single answer, so the first verdict is kept.
    passes_alone = retry and policy.merit(SCORE, retry.scores.get(SCORE)) >= min(policy.incident_pass, before)
    return "unsteady" if passes_alone else "lost"


def _outside_the_split(trial: Trial, task: Task) -> list[Comparison]:
    """Their outputs are stored. The runs are not, because they would stand in the task's history."""
    chosen = {example.id for example in task.examples}
    skipped = [example for example in task.dataset.examples if INCIDENT in example.slices and example.id not in chosen]
    if not skipped:
        return []
    scoring, runs = trial.project.scoring(task), {}
    for model in (trial.candidate, trial.baseline):
        prompting = model.prompting(task)
        outcomes = run_examples(trial.use(model), prompting, task, scoring, skipped)
        runs[model] = as_run(model, prompting, task, scoring, outcomes, 0)
    return trial.compared(task, runs[trial.baseline], runs[trial.candidate], "incidents").comparisons


def _ask_again(trial: Trial, task: Task, example: Example) -> Outcome:
    model, scoring = trial.use(trial.candidate), trial.project.scoring(task)

    def one_at_a_time(requests: Sequence[Request]) -> list[Generation]:
        return [model.ask([request])[0] for request in requests]

    return run_examples(model, model.prompting(task), task, scoring, [example], one_at_a_time)[0]
