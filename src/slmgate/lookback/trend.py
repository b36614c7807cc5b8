"""A metric across one task's runs, and the first run at which it fell."""

from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.gating.corpus import corpus_values
from slmgate.gating.pairs import Pair, cluster_of
from slmgate.gating.rows import row_results
from slmgate.records import SCORE, Example, Outcome, Run, digest
from slmgate.results.decision import Row
from slmgate.results.history import Fall, Point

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


class Trend:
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
        pair = Pair(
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
