"""`history`: one metric across the stored runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.policy import Policy
from slmgate.config.spec import TaskSpec
from slmgate.data.variants import counted_in
from slmgate.episodes.transcripts import output_of
from slmgate.errors import UsageError
from slmgate.gating.corpus import corpus_values, definitions
from slmgate.lookback.listing import matching_runs
from slmgate.lookback.trend import Trend
from slmgate.progress import log, track
from slmgate.records import OVERALL, SCORE, Dataset, Outcome, Run
from slmgate.release.preflight import policy_of, whole_task
from slmgate.results.history import Fall, History, Point
from slmgate.runs.episodes import scoring_for
from slmgate.runs.project import Project
from slmgate.runs.scoring import Scoring
from slmgate.runs.tasks import Task, prepare_tasks, task_policy
from slmgate.settings import suggest


@verb
def history(
    metric: str = SCORE,
    slice: str = OVERALL,
    *,
    example: str | None = None,
    model: str | None = None,
    task: str | None = None,
    since: str | None = None,
    rescore: bool = False,
    scorer: str | None = None,
    show_heldout: bool = False,
    config: str | Path | None = None,
) -> History:
    """Gives a metric in each stored run, and each task's first significant fall. It runs no model and stores nothing.

    Args:
        metric: The metric.
        slice: The slice.
        example: The id of one example to follow, in place of a slice.
        model: Only the runs of models with this name. `*` matches any text.
        task: Only the runs of this task.
        since: Only the runs from this date or time on, in ISO 8601.
        rescore: Whether to score the outputs again, with the config's task as it is today.
        scorer: Score the outputs again with a scorer of this type.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.run("prod", "next")
        >>> [point.value for point in slmgate.history("score", "lang:de").points]
        [1.0, 0.5]
    """
    subject = _Subject(metric, slice, example, show_heldout)
    with Project({"config": config}) as project:
        headers = matching_runs(project.store, model=model, task=task, since=since)
        points: dict[str, Point] = {}
        falls: list[Fall] = []
        for name in dict.fromkeys(run.task for run in headers):
            source = _TaskRuns(project, [run for run in headers if run.task == name], rescore, scorer)
            trend = Trend(metric, slice, source.policy(), source.spec.cluster, tested=example is None)
            for header, outcomes in source.runs():
                subject.follow(trend, header, outcomes)
            if any(point.value is not None for point in trend.points):
                points |= {point.run: point for point in trend.points}
                falls += filter(None, [trend.first_fall()])
        if not points and (every := project.store.headers()):
            raise subject.not_found() if headers else _no_runs(every, model, task)
    ordered = [points[run.id] for run in headers if run.id in points]
    return History(metric=metric, slice=slice, example=example, points=ordered, falls=falls)


class _Subject:
    """The metric and slice to follow. It collects the names that it sees, to suggest one after a typo."""

    def __init__(self, metric: str, slice: str, example: str | None, show_heldout: bool) -> None:
        self.metric, self.slice, self.example, self.show_heldout = metric, slice, example, show_heldout
        self.metrics: set[str] = set()
        self.slices = {OVERALL}

    def follow(self, trend: Trend, header: Run, outcomes: Iterable[Outcome]) -> None:
        """Adds a run to the trend, if any of its outcomes is followed."""
        kept, output = [], None
        for outcome in outcomes:
            self.metrics.update(outcome.scores)
            self.slices.update(outcome.example.slices)
            if self.example in (None, outcome.example.id) and self.slice in counted_in(outcome.example):
                kept.append(trend.reduced(outcome))
                if self.example is not None and (self.show_heldout or outcome.example.split != "heldout"):
                    output = output_of(outcome)
        run = replace(header, outcomes=kept)
        self.metrics.update(one.name for one in definitions(run) if not one.by_class)
        if self.metric not in self.metrics:
            self.metrics.update(corpus_values(run))
        if kept:
            trend.add(run, output)

    def not_found(self) -> UsageError:
        for noun, name, known in (("slice", self.slice, self.slices), ("metric", self.metric, self.metrics)):
            if name not in known:
                return UsageError(f"No run has the {noun} {name!r}. {suggest(name, known)}")
        where = f"the slice {self.slice}" if self.example is None else f"an example {self.example!r} in {self.slice}"
        return UsageError(f"No run has {self.metric} for {where}.")


def _no_runs(stored: list[Run], model: str | None, task: str | None) -> UsageError:
    for name, known in ((model, {run.model for run in stored}), (task, {run.task for run in stored})):
        if name and name not in known:
            return UsageError(f"No stored run matches {name!r}. {suggest(name, known)}")
    return UsageError("No stored run matches. `slmgate runs` lists them.")


@dataclass
class _TaskRuns:
    """One task's runs, loaded one at a time, and rescored if requested."""

    project: Project
    headers: list[Run]
    rescore: bool
    scorer: str | None

    def __post_init__(self) -> None:
        self.name = self.headers[0].task
        self.configured = self.name in self.project.config.tasks
        self.spec = self.project.config.tasks.get(self.name) or TaskSpec(data=self.name)
        self.kinds = {s.get("type") for run in self.headers if run.manifest for s in run.manifest.scorers}

    def policy(self) -> Policy:
        """Some scorers say that less is better on a metric, and only the config can load them."""
        count_faults = self.kinds & {"python", "label", "check", "confidence"}
        if self.configured and not self.scorer and (self.rescore or count_faults):
            return policy_of(self.project, whole_task(self.project, self.name))
        return task_policy(self.project.config, self.name, self.spec)

    def runs(self) -> Iterator[tuple[Run, Iterable[Outcome]]]:
        """Each run's header, and its outcomes."""
        store, headers = self.project.store, track(self.headers, self.name, len(self.headers))
        stored = (store.load_run(header.id) for header in headers)
        if not (self.rescore or self.scorer):
            yield from ((header, store.outcomes(header)) for header in headers)
        elif self.rescore and self.configured:
            today = prepare_tasks(self.project.config, {"task": self.name, "split": "all", "scorer": self.scorer})[0]
            yield from (self._scored(_relabelled(run, today), self.project.scoring(today)) for run in stored)
        elif self.scorer and "lm-eval" not in self.kinds and not self.rescore:
            yield from (self._scored(run, scoring_for(self._task_of(run), self.project.model)) for run in stored)
        else:
            log.info("%s is left out: the config has no matching task to score it with.", self.name)

    def _task_of(self, run: Run) -> Task:
        examples = [outcome.example for outcome in run.outcomes]
        spec = replace(self.spec, scorers=(str(self.scorer),))
        dataset = Dataset(run.dataset, None, "", examples)
        place = self.project.config.place / "tasks" / self.name
        return Task(self.name, spec, place, dataset, examples, "all", None, None, self.project.config.gate)

    def _scored(self, run: Run, scoring: Scoring) -> tuple[Run, list[Outcome]]:
        """New scores, and a header whose manifest names the scorers that gave them."""
        outcomes = scoring.outcomes([o.example for o in run.outcomes], [o.generations for o in run.outcomes])
        manifest = run.manifest and replace(run.manifest, scorers=scoring.manifest())
        return replace(run, outcomes=[], manifest=manifest), outcomes


def _relabelled(run: Run, task: Task) -> Run:
    """The outcomes whose question is still in the dataset, with today's labels and slices."""
    examples = {example.id: example for example in task.examples}
    outcomes = [
        replace(outcome, example=example)
        for outcome in run.outcomes
        if (example := examples.get(outcome.example.id)) and example.input == outcome.example.input
    ]
    return replace(run, outcomes=outcomes)
