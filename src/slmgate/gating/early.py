"""A gate's examples as the rows of a sequential test, so that a task can end as soon as its answer is known."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np

from slmgate.config.policy import Policy
from slmgate.gating.budget import Guard, alpha
from slmgate.gating.comparison import Comparison, gold_classes
from slmgate.gating.sequential import Proof, Purpose, RowTest, Watch, Watched
from slmgate.records import GOLD_PROBABILITY, INCIDENT, OVERALL, SCORE, Example, Outcome, Run
from slmgate.stats.paired import Indices
from slmgate.stats.significance import Floats


def placeholder_run(task: str, examples: Sequence[Example], metrics: Collection[str]) -> Run:
    """A run of a `task`'s `examples` with full marks in these `metrics`, for use before any real run exists."""
    scores = dict.fromkeys({SCORE, *metrics}, 1.0)
    return Run(id="", model="", task=task, outcomes=[Outcome(example, scores=scores) for example in examples])


class Sample:
    """Visits a task's examples in a seeded order, whole clusters at a time, and keeps both sides' scores.

    Args:
        task: The task's name.
        examples: All its examples.
        metrics: Its metrics that are a mean over examples.
        policy: Its policy.
        cluster: The key that ties related examples together.
        tasks: The number of tasks that share the false blocks which stopping early may spend.
    """

    def __init__(
        self,
        task: str,
        examples: Sequence[Example],
        metrics: Collection[str],
        policy: Policy,
        cluster: str | None = None,
        tasks: int = 1,
    ) -> None:
        blank = placeholder_run(task, examples, metrics)
        layout, size = Comparison(blank, blank, policy, cluster=cluster), len(examples)
        clusters = layout.clusters_at(np.arange(size))
        members = defaultdict(list)
        for place, number in enumerate(range(size) if clusters is None else clusters.tolist()):
            members[number].append(place)
        self._members = random.Random(policy.seed).sample(list(members.values()), len(members))
        ranks = np.empty(size, np.intp)
        for rank, places in enumerate(self._members):
            ranks[places] = rank

        def in_order(places: Indices) -> Indices:
            return places[np.argsort(ranks[places], kind="stable")]

        known = [metric for metric in layout.metrics if metric != GOLD_PROBABILITY]
        slices = {name: in_order(places) for name, places in layout.slices.items()}
        self.watched = Watched(policy, known, layout.floors, slices, ranks, {})
        self.tasks, self.largest = tasks, int(np.bincount(ranks).max())
        self.classes = [
            (metric, slices[OVERALL][np.array(labels)[slices[OVERALL]] == label])
            for metric, labels in gold_classes(examples, known).items()
            for label in sorted(set(labels))
        ]
        self.asked = np.zeros(len(self._members), bool)
        # Each side's merit, NaN without a score, and whether the metric applies to the example.
        self.merits = {metric: np.full((2, size), np.nan) for metric in known}
        self.applies = {metric: np.zeros(size, bool) for metric in known}

    @property
    def is_complete(self) -> bool:
        return bool(self.asked.all())

    def members(self, clusters: Sequence[int]) -> list[int]:
        """The places of the examples in these `clusters`."""
        return [place for number in clusters for place in self._members[number]]

    def observe(self, clusters: Sequence[int], baseline: Sequence[Outcome], candidate: Sequence[Outcome]) -> None:
        """Takes the outcomes of the `baseline` and the `candidate` for the `members` of these `clusters`."""
        self.asked[list(clusters)] = True
        places, merit = self.members(clusters), self.watched.policy.merit
        for metric, merits in self.merits.items():
            for side, outcomes in enumerate((baseline, candidate)):
                merits[side, places] = [merit(metric, one.scores.get(metric)) for one in outcomes]
            self.applies[metric][places] = [
                metric == SCORE or metric in old.scores or metric in new.scores or not (old.scores and new.scores)
                for old, new in zip(baseline, candidate, strict=True)
            ]

    def watch(self) -> "EarlyWatch":
        """The tests as they stand now."""
        return EarlyWatch(self)

    def wanted(self, fewest: int, may_pass: bool) -> list[int]:
        """The clusters of the next round, which has the `fewest` examples or more, and grows slowly with the visit.

        There are none once a drop is shown or, if the task `may_pass`, once every drop is ruled out.
        """
        watch, seen = self.watch(), int(self.asked[self.watched.inputs].sum())
        if watch.blocked:
            return []
        most = max(fewest, seen // 16) * len(self.asked) // len(self.watched.inputs) or 1
        if not (may_pass and all(test.verdict == "pass" for test in (*watch.critical, *watch.floors))):
            return [int(number) for number in np.flatnonzero(~self.asked)[:most]]
        incidents = self.watched.slices.get(INCIDENT, np.empty(0, np.intp))
        return watch.next_in([incidents, *(test.order for test in watch.guarded if test.verdict != "pass")], most)


class EarlyWatch(Watch):
    """Only a critical row blocks early. All else is judged at the end, by the tests for a fixed size."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.watched, sample.asked.copy())
        self._sample = sample

    def gains(self, metric: str, places: Indices) -> Proof:
        old, new = self._sample.merits[metric]
        worst, best = (np.nan_to_num(new, nan=case) - np.nan_to_num(old, nan=1 - case) for case in (0.0, 1.0))
        return self._by_cluster(metric, places, worst, best)

    def excess(self, metric: str, places: Indices, floor: float) -> Proof:
        values, least = self._sample.merits[metric][1], self.policy.merit(metric, floor)
        return self._by_cluster(metric, places, *(np.nan_to_num(values, nan=case) - least for case in (0.0, 1.0)))

    def _by_cluster(self, metric: str, places: Indices, worst: Floats, best: Floats) -> Proof:
        """Each cluster is one bet, by its size."""
        places = places[self._sample.applies[metric][places]]
        members = np.unique(self.watched.inputs[places], return_inverse=True)[1]
        sizes = np.bincount(members)
        means = (np.bincount(members, gains[places]) / sizes for gains in (worst, best))
        return Proof(next(means), next(means), np.zeros(len(sizes), bool), weights=sizes / self._sample.largest)

    def alpha(self, guard: Guard, rows: int) -> float:
        """The overall score gets half, since a broad drop shows there first."""
        return alpha(self.policy, "early", self._sample.tasks) / (2 if guard == "tasks" else 2 * max(rows, 1))

    def parts(self) -> Iterator[tuple[str, str, Indices]]:
        yield from super().parts()
        yield from ((metric, "", order) for metric, order in self._sample.classes)

    def run_test(
        self, purpose: Purpose, metric: str, slice: str, order: Indices, bound: float, level: float
    ) -> RowTest:
        """A row that has run out is left to the test at the end, which has a larger share of the error budget."""
        test = super().run_test(purpose, metric, slice, order, bound, level)
        return test._replace(verdict=test.proof.verdict(complete=False))

    @cached_property
    def blocked(self) -> bool:
        return any(test.verdict == "block" and self.policy.gates(test.metric) for test in self.critical)
