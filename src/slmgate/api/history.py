"""`history`: one metric across the stored runs, and the first run at which it fell."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.api.stored import matching_runs
from slmgate.config.arguments import verb
from slmgate.config.loading import policy_for
from slmgate.config.policy import Policy
from slmgate.config.spec import TaskSpec
from slmgate.data.variants import counted_in
from slmgate.errors import UsageError
from slmgate.gating.comparison import Comparison, cluster_of
from slmgate.gating.corpus import corpus_values, definitions
from slmgate.gating.rows import row_results
from slmgate.gating.scope import scope_of, whole_task
from slmgate.heldout import is_hidden
from slmgate.progress import log, track
from slmgate.records import OVERALL, SCORE, Dataset, Example, Outcome, Run, digest
from slmgate.results.decision import Row
from slmgate.results.history import Fall, History, Point
from slmgate.runs.episodes.transcripts import output_of
from slmgate.runs.scoring import Scoring, scoring_for
from slmgate.runs.tasks import Task, prepare_tasks
from slmgate.runs.workspace import Workspace
from slmgate.settings import suggest

FALSE_FALL = 0.05

# All reduced outcomes share their empty parts, which would otherwise take most of the memory.
_BLANK = Outcome(Example(""))


class _Seen(NamedTuple):
    run: Run
    merit: float


class _Look(NamedTuple):
    point: Point
    against: str
    row: Row
    adjacent: bool


class DropFinder:
    """Takes runs oldest first. It keeps the last run, to detect a sudden drop, and the best, to detect a slow one.

    A single example is not `tested`: any loss counts as a drop.
    """

    def __init__(self, metric: str, slice: str, policy: Policy, cluster: str | None, tested: bool) -> None:
        self.metric, self.slice, self.policy, self.cluster, self.tested = metric, slice, policy, cluster, tested
        self.points: list[Point] = []
        self._looks: list[_Look] = []
        self._before: Run | None = None
        self._last: _Seen | None = None
        self._best: _Seen | None = None
        self._scores = lru_cache(maxsize=1024)(lambda name, value: {name: value})

    def reduced(self, outcome: Outcome) -> Outcome:
        """The little that is kept of an outcome. With no other metric and no slice, a pair gives the one wanted row."""
        example = replace(_BLANK.example, id=outcome.example.id, expected=_meaning(outcome.example))
        if self.cluster:
            example = replace(example, extra={"cluster": cluster_of(outcome.example, self.cluster)})
        if not outcome.scores:
            return replace(_BLANK, example=example)
        name = next(name for name in (self.metric, SCORE, *outcome.scores) if name in outcome.scores)
        counts = _BLANK.counts if name == self.metric else outcome.counts
        return replace(_BLANK, example=example, scores=self._scores(name, outcome.scores[name]), counts=counts)

    def add(self, run: Run, output: str | None = None) -> None:
        """Takes the next run, whose outcomes are `reduced`."""
        point = self._point(run, output)
        if point.scorers_changed:
            self._last = self._best = None  # Scores from different scorers are not comparable.
        if (value := point.value) is not None:
            if self._last and (change := self._compare(point, self._last.run, run, adjacent=True)) and self.tested:
                point = replace(point, change=change)
            if self._best and self._best is not self._last:
                self._compare(point, self._best.run, run, adjacent=False)
            self._last = _Seen(run, self.policy.sign(self.metric) * value)
            if self._best is None or self._last.merit >= self._best.merit:
                self._best = self._last
        self._before = replace(run, outcomes=[])
        self.points.append(point)

    def first_fall(self) -> Fall | None:
        """Half of the false-alarm rate is spent on neighbouring runs, and half on all other pairs.

        The best run is selected by its score, so the correction counts every earlier run as a comparison.
        """
        steps = sum(point.value is not None for point in self.points) - 1
        for point, against, row, adjacent in self._looks:
            fall = Fall(task=point.task, run=point.run, model=point.model, time=point.time, against=against)
            p = (1 if row.p is None else row.p) * 2 * (steps if adjacent else steps * (steps - 1) / 2)
            if row.worse and not self.tested:
                return fall
            if p <= FALSE_FALL:
                return replace(fall, row=row, p=p)
        return None

    def _point(self, run: Run, output: str | None) -> Point:
        value, n = self._value(run)
        old, new = (self._before or run).manifest, run.manifest
        assert old and new
        return Point(
            run=run.id,
            model=run.model,
            task=run.task,
            time=run.time,
            value=value,
            n=n,
            missing=sum(not outcome.scores for outcome in run.outcomes),
            dataset=run.dataset,
            dataset_changed=old.dataset_sha256 != new.dataset_sha256,
            scorers_changed=old.scorers != new.scorers,
            output=output,
        )

    def _value(self, run: Run) -> tuple[float | None, int]:
        """The metric, and how many examples bear on it."""
        if values := [outcome.scores[self.metric] for outcome in run.outcomes if self.metric in outcome.scores]:
            return fmean(values), len(values)
        measured = corpus_values(run).get(self.metric)
        return (measured.candidate, measured.n) if measured else (None, 0)

    def _compare(self, point: Point, old: Run, new: Run, adjacent: bool) -> Row | None:
        """Uses the examples that both runs scored, and whose question and label did not change."""
        earlier = {outcome.example.id: outcome for outcome in old.outcomes if self._bears(outcome)}
        shared = [
            (before, after)
            for after in new.outcomes
            if self._bears(after)
            and (before := earlier.get(after.example.id))
            and before.example.expected == after.example.expected
        ]
        if not shared:
            return None
        olds, news = map(list, zip(*shared, strict=True))
        policy = replace(self.policy, metrics=(self.metric,), max_false_block=1)
        pair = Comparison(
            replace(old, outcomes=olds), replace(new, outcomes=news), policy, cluster=self.cluster and "cluster"
        )
        row = next((result.row for result in row_results([pair]) if result.row.metric == self.metric), None)
        if row is None or row.delta is None:
            return None
        row = replace(row, slice=self.slice, critical=False)
        self._looks.append(_Look(point, old.id, row, adjacent))
        return row

    def _bears(self, outcome: Outcome) -> bool:
        return self.metric in outcome.scores or bool(outcome.counts)


def _meaning(example: Example) -> bytes:
    """A hash of the question and its label."""
    parts = example.input, example.expected, example.extra.get("check"), example.extra.get("tools")
    return bytes.fromhex(digest(parts)[:24])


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
    subject = _Subject(metric, slice, example)
    with Workspace({"config": config}) as project:
        headers = matching_runs(project.store, model=model, task=task, since=since)
        points: dict[str, Point] = {}
        falls: list[Fall] = []
        for name in dict.fromkeys(run.task for run in headers):
            source = _TaskRuns(project, [run for run in headers if run.task == name], rescore, scorer)
            trend = DropFinder(metric, slice, source.policy(), source.spec.cluster, tested=example is None)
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

    def __init__(self, metric: str, slice: str, example: str | None) -> None:
        self.metric, self.slice, self.example = metric, slice, example
        self.metrics: set[str] = set()
        self.slices = {OVERALL}

    def follow(self, trend: DropFinder, header: Run, outcomes: Iterable[Outcome]) -> None:
        """Adds a run to the trend, if any of its outcomes is followed."""
        kept, output = [], None
        for outcome in outcomes:
            self.metrics.update(outcome.scores)
            self.slices.update(outcome.example.slices)
            if self.example in (None, outcome.example.id) and self.slice in counted_in(outcome.example):
                kept.append(trend.reduced(outcome))
                if self.example is not None and not is_hidden(outcome.example):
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

    project: Workspace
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
            return scope_of(self.project, whole_task(self.project, self.name)).policy
        return policy_for(self.project.config, self.name, self.spec)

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
