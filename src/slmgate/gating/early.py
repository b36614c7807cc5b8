"""Decides on a task before its end, with tests that are valid at any time."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slmgate.gating.pairs import Pair
from slmgate.gating.wording import count, points, subject
from slmgate.records import INCIDENT, OVERALL, SCORE, Outcome
from slmgate.results.decision import Reason
from slmgate.stats.paired import Indices
from slmgate.stats.sequential import PASS_ALPHA, Bet
from slmgate.stats.significance import Floats

EARLY_SHARE = 0.1


class _Slice(NamedTuple):
    """A slice's examples by the rank of their clusters in the visit, and the size of its largest cluster."""

    places: Indices
    ranks: Indices
    largest: int


class EarlyStop:
    """Visits a task's examples in a seeded order, whole clusters at a time, and says when the answer is known.

    Args:
        layout: A pair with all the task's examples and metrics. Its scores are not read.
        share: This task's part of the false blocks that all tasks may spend. The `overall` rows get half of it,
            since a broad drop shows there first, and the critical slices the other half.
    """

    def __init__(self, layout: Pair, share: float = 1.0) -> None:
        self._task, self._policy, self._floors = layout.task, layout.policy, layout.floors
        self._metrics = list(filter(self._policy.gates, layout.metrics))
        size = len(layout.outcomes)
        clusters = layout.clusters_at(np.arange(size))
        members = defaultdict(list)
        for place, cluster in enumerate(range(size) if clusters is None else clusters.tolist()):
            members[cluster].append(place)
        self._clusters = random.Random(self._policy.seed).sample(list(members.values()), len(members))
        ranks = np.empty(size, np.intp)
        for rank, places in enumerate(self._clusters):
            ranks[places] = rank
        guards_all = self._policy.block_any_slice is not None
        self._slices = {
            name: _Slice(places, ranks[places], int(np.bincount(ranks[places]).max()))
            for name, places in layout.slices.items()
            if guards_all or name == INCIDENT or self._policy.is_critical(name)
        }
        self._critical = list(filter(self._policy.is_critical, self._slices))
        self._alpha = self._policy.max_false_block * EARLY_SHARE * share / len(self._metrics)
        self._reached = 0
        self._seen = np.zeros(size, bool)
        # Each side's merit, NaN without a score, and whether the metric applies to the example.
        self._merits = {metric: np.full((2, size), np.nan) for metric in {*self._metrics, *self._floors}}
        self._applies = {metric: np.zeros(size, bool) for metric in self._merits}

    def rounds(self, fewest: int) -> Iterator[list[int]]:
        """The places of each round's examples, which `observe` must be given. Rounds grow slowly with the visit."""
        while self._reached < len(self._clusters):
            places: list[int] = []
            wanted = max(fewest, int(self._seen.sum()) // 16)
            while len(places) < wanted and self._reached < len(self._clusters):
                places += [place for place in self._clusters[self._reached] if not self._seen[place]]
                self._reached += 1
            yield places

    def observe(self, places: Sequence[int], baseline: Sequence[Outcome], candidate: Sequence[Outcome]) -> None:
        """Takes both sides' outcomes for the examples at these places."""
        self._seen[list(places)] = True
        both = list(zip(baseline, candidate, strict=True))
        for metric, merits in self._merits.items():
            for side, outcomes in enumerate((baseline, candidate)):
                merits[side, places] = [self._policy.merit(metric, one.scores.get(metric)) for one in outcomes]
            self._applies[metric][list(places)] = [
                metric == SCORE or metric in old.scores or metric in new.scores or not (old.scores and new.scores)
                for old, new in both
            ]

    def block(self) -> Reason | None:
        """A critical row that has shown a drop beyond its tolerance, with missing scores in the candidate's favour."""
        slices = len(self._critical) - 1
        for name in self._critical:
            alpha = self._alpha * (1 if not slices else 0.5 if name == OVERALL else 0.5 / slices)
            max_drop = self._policy.bounds(name)[0]
            for metric in self._metrics:
                if self._p(-self._gains(metric, missing=1), metric, name, max_drop) <= alpha:
                    message = (
                        f"{subject(self._task, metric, name)} is worse by more than {points(max_drop)}, which a "
                        f"sequential test showed after {self._progress()}."
                    )
                    rule = "critical-regression"
                    return Reason(level="block", rule=rule, task=self._task, metric=metric, slice=name, message=message)
        return None

    def is_proved(self) -> bool:
        """Whether every critical row has ruled out its tolerated drop, and every floor is shown to hold.

        All of them must, so a model at any one bound is proved at most 2.5% of the time.
        """
        rows = ((metric, name) for name in self._critical for metric in self._metrics)
        return all(self._rules_out(metric, name, self._policy.bounds(name)[0]) for metric, name in rows) and all(
            self._p(np.nan_to_num(self._merits[metric][1]), metric, OVERALL, self._policy.merit(metric, floor), 0.0)
            <= PASS_ALPHA
            for metric, floor in self._floors.items()
        )

    def still_needed(self) -> list[int]:
        """The examples that a pass may not leave out: incidents, and slices in which `block_any_slice` could fire."""
        limit, needed = self._policy.block_any_slice, np.zeros(len(self._seen), bool)
        for name, one in self._slices.items():
            guarded = limit is not None and not all(self._rules_out(metric, name, limit) for metric in self._metrics)
            needed[one.places] |= name == INCIDENT or guarded
        return [int(place) for place in np.flatnonzero(needed & ~self._seen)]

    def passed(self) -> Reason:
        """The note that says how far the task ran."""
        message = (
            f"{self._task} passed early: a sequential test ruled out the tolerated drop in every critical row after "
            f"{self._progress()}."
        )
        return Reason(level="note", rule="early-pass", task=self._task, message=message)

    def _progress(self) -> str:
        return f"{int(self._seen.sum()):,} of {count(len(self._seen), 'example')}"

    def _gains(self, metric: str, missing: float) -> Floats:
        old, new = self._merits[metric]
        return np.asarray(np.nan_to_num(new, nan=missing) - np.nan_to_num(old, nan=1 - missing))

    def _rules_out(self, metric: str, slice: str, drop: float) -> bool:
        return self._p(self._gains(metric, missing=0), metric, slice, -drop) <= PASS_ALPHA

    def _p(self, values: Floats, metric: str, slice: str, mean: float, lowest: float = -1.0) -> float:
        """The p-value for a slice's values being above `mean` on average. Each cluster is one bet, by its size."""
        places, ranks, largest = self._slices[slice]
        reached = (ranks < self._reached) & self._applies[metric][places]
        excess = np.bincount(ranks[reached], values[places[reached]] - mean)[np.unique(ranks[reached])]
        return Bet(mean + excess / largest, lowest).p(mean)
