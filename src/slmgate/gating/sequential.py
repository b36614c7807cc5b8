"""The one sequential test, for a shadow and for a gate that may stop early. It is valid however often one looks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.config.policy import Policy
from slmgate.gating.budget import Guard, alpha, guard_of
from slmgate.gating.findings import Finding
from slmgate.records import OVERALL
from slmgate.results.decision import Row
from slmgate.stats.paired import Indices
from slmgate.stats.sequential import PASS_ALPHA, Bet, draws_needed
from slmgate.stats.significance import Floats

Mask = NDArray[np.bool_]
Settled = Literal["pass", "block"] | None
Purpose = Literal["critical", "collapse", "floor", "fairness"]

FEWEST_IN_A_ROUND = 32
_PLAUSIBLE = (-1.28, -0.52, 0.0, 0.52, 1.28)  # equally likely errors of an estimate, in standard errors


@dataclass(frozen=True)
class Proof:
    """One metric in one slice. Each visited row's gain is known to lie between `worst` and `best`.

    `open` marks the rows that a label would settle. The pass is tested on the worst case and the block on the best,
    so a label that is missing, skipped or late can only delay the verdict. A row with a `weight` below 1 stakes less.
    """

    worst: Floats
    best: Floats
    open: Mask
    max_drop: float = 0.0
    alpha: float = PASS_ALPHA
    span: float = 1.0
    weights: Floats | None = None

    @cached_property
    def settled(self) -> int:
        """The number of rows before the first that waits for a label. They are a random sample."""
        return int(self.open.argmax()) if self.open.any() else len(self.open)

    @cached_property
    def delta(self) -> float | None:
        """The mean gain in the settled rows, with an unknown one at its worst."""
        return float(np.clip(self._mean(self.worst), -1, 1)) if self.settled else None

    def _mean(self, gains: Floats) -> float:
        return float(
            np.average(gains[: self.settled], weights=None if self.weights is None else self.weights[: self.settled])
        )

    @cached_property
    def _gain(self) -> Bet:
        return Bet(self.worst, -self.span, self.weights)

    @cached_property
    def _loss(self) -> Bet:
        return Bet(-self.best, -self.span, self.weights)

    @property
    def p_drop(self) -> float:
        """The p-value of a drop of any size."""
        return self._loss.p(0.0)

    def fell(self, drop: float, alpha: float) -> bool:
        """Whether a drop of more than `drop` is shown."""
        return self._loss.p(drop) <= alpha

    def verdict(self, complete: bool) -> Settled:
        """Once the rows are `complete`, a drop that is shown blocks if its estimate is too large, as in a gate."""
        if self.fell(self.max_drop, self.alpha):
            return "block"
        # Later labels that contradict an early pass withdraw it.
        too_low = self.settled > 0 and self._mean(self.best) < -self.max_drop
        if not too_low and self._gain.p(-self.max_drop) <= PASS_ALPHA:
            return "pass"
        return (
            "block"
            if complete and too_low and not self.open.any() and self.fell(0.0, min(self.alpha, PASS_ALPHA))
            else None
        )

    def interval(self) -> tuple[float, float]:
        """A 95% interval for the mean gain, which holds at every look at once."""
        lo, hi = sorted([self._gain.lower_bound(PASS_ALPHA), -self._loss.lower_bound(PASS_ALPHA)])
        if self.delta is not None and not self.open.any():
            lo, hi = min(lo, self.delta), max(hi, self.delta)
        return max(lo, -1.0), min(hi, 1.0)

    def rows_needed(self) -> int | None:
        """About how many rows beyond the settled ones a verdict takes: the median over the gains that are plausible."""
        differ = (self.worst != 0) | (self.best != 0)
        rate = (differ.sum() + 0.5) / (len(differ) + 1)
        worst, best = self.worst[: self.settled], self.best[: self.settled]
        # A few imagined wins and losses keep the first labels from swinging the estimate.
        seen = np.concatenate([worst[differ[: self.settled]], [-1.0, 1.0] * 8])
        values, counts = np.unique(seen.round(2), return_counts=True)
        needs = []
        for z in _PLAUSIBLE:
            tilted = counts * np.exp(z * values / (seen.std() * np.sqrt(len(seen))))
            draws, shares = np.append(values, 0.0), np.append(rate * tilted / tilted.sum(), 1 - rate)
            to_pass = draws_needed(draws, shares, -self.max_drop, PASS_ALPHA, -self.span, worst)
            to_block = draws_needed(-draws, shares, self.max_drop, self.alpha, -self.span, -best)
            needs.append(min(to_pass or np.inf, to_block or np.inf))
        return int(middle) if np.isfinite(middle := np.median(needs)) else None


class RowTest(NamedTuple):
    """One metric in one slice, as far as it has been visited.

    Attributes:
        order: The places of all its rows, in the order of the visit.
        inputs: The inputs of those that were visited.
        view: For a test of fairness, the rule that restricts it to some of the rows.
    """

    purpose: Purpose
    metric: str
    slice: str
    order: Indices
    inputs: Indices
    proof: Proof
    verdict: Settled
    view: str = ""

    @property
    def complete(self) -> bool:
        return len(self.inputs) == len(self.order)

    @property
    def drop(self) -> float:
        return 0.0 - (self.proof.delta or 0.0)


class Watched(NamedTuple):
    """What a `Watch` tests.

    Attributes:
        metrics: Every metric whose gains are known, `score` first.
        floors: The floors of those whose own values are known too.
        slices: For each slice, the places of its rows in the order of the visit.
        inputs: For each place, what must be asked to know it: a distinct input, or a cluster of examples.
        waived: The metric and slice of each row with a waiver, and the drop that it covers.
    """

    policy: Policy
    metrics: list[str]
    floors: dict[str, float]
    slices: dict[str, Indices]
    inputs: Indices
    waived: dict[tuple[str | None, str | None], float]


class Watch(ABC):
    """Where a visit stands: each row's verdict so far, and what the undecided ones need next.

    Every critical row must rule out its tolerated drop, and every other slice a collapse. A pass needs all of them,
    so its error rate needs no correction. A watch is a snapshot: after more outputs or labels, make a new one.

    Args:
        watched: What to test.
        asked: For each input, whether both models have answered it.
    """

    def __init__(self, watched: Watched, asked: Mask) -> None:
        self.watched, self.policy, self._asked = watched, watched.policy, asked

    @abstractmethod
    def gains(self, metric: str, places: Indices) -> Proof:
        """What is known of the candidate's gains in a `metric` at the visited `places`."""

    @abstractmethod
    def excess(self, metric: str, places: Indices, floor: float) -> Proof:
        """How far the candidate's `metric` is on the right side of its `floor`, at the visited `places`."""

    def views(self, order: Indices) -> Iterator[tuple[str, Indices]]:
        """The parts of a critical row's `order` on which its pass must hold too, each with its rule."""
        return iter(())

    def shortfall(self, test: RowTest) -> Finding | None:
        """What an undecided `test` waits for."""
        return None

    def rows(self) -> list[Row]:
        """The rows to show, where the outcomes have no scores to make them from."""
        return []

    def values(self, metric: str) -> tuple[Floats, Floats]:
        """Both sides' own values of a `metric` that has a floor, in the visited rows, where the outcomes have none."""
        return np.empty(0), np.empty(0)

    def losses(self, metric: str | None) -> set[str]:
        """The ids of the examples that lost in a `metric`, where the outcomes have no scores to tell it."""
        return set()

    def visited(self, order: Indices) -> Indices:
        """The places of an `order`, up to the first that the models have not answered."""
        asked = self._asked[self.watched.inputs[order]]
        return order if asked.all() else order[: asked.argmin()]

    def run_test(
        self, purpose: Purpose, metric: str, slice: str, order: Indices, bound: float, level: float
    ) -> RowTest:
        """Tests the rows of an `order` for a drop beyond a `bound`, with a chance `level` of a false block."""
        places = self.visited(order)
        known = self.excess(metric, places, bound) if purpose == "floor" else self.gains(metric, places)
        proof = replace_fields(known, max_drop=0.0 if purpose == "floor" else bound, alpha=min(level, 2 * PASS_ALPHA))
        verdict = proof.verdict(complete=len(places) == len(order) and purpose != "floor")
        return RowTest(purpose, metric, slice, order, self.watched.inputs[places], proof, verdict)

    def alpha(self, guard: Guard, rows: int) -> float:
        """The chance of a false block for each of a `guard`'s `rows`."""
        return alpha(self.policy, guard, rows)

    @cached_property
    def critical(self) -> list[RowTest]:
        """The overall score comes first."""
        policy, watched = self.policy, self.watched
        rows = [
            (m, name)
            for m in filter(policy.gates, watched.metrics)
            for name in watched.slices
            if policy.is_critical(name)
        ]
        # A model that misses a floor which nobody chose is compared with the baseline on that metric.
        rows += [(t.metric, OVERALL) for t in self.floors if t.verdict == "block" and not policy.sets_floor(t.metric)]
        guards = {row: guard_of(*row) for row in rows}
        sizes = {guard: list(guards.values()).count(guard) for guard in set(guards.values())}
        return [
            self.run_test(
                "critical", m, name, watched.slices[name], policy.bounds(name)[0], self.alpha(guard, sizes[guard])
            )
            for (m, name), guard in guards.items()
        ]

    @cached_property
    def floors(self) -> list[RowTest]:
        floors, order = self.watched.floors, self.watched.slices[OVERALL]
        level = self.alpha("floors", len(floors))
        return [self.run_test("floor", metric, OVERALL, order, floor, level) for metric, floor in floors.items()]

    @cached_property
    def guarded(self) -> list[RowTest]:
        """The rows that need only show that they have not collapsed."""
        if (limit := self.policy.block_any_slice) is None:
            return []
        parts = list(self.parts())
        level = self.alpha("collapse", len(parts))
        return [
            self.run_test("collapse", metric, name, order, max(limit, self.policy.bounds(name)[0]), level)
            for metric, name, order in parts
        ]

    def parts(self) -> Iterator[tuple[str, str, Indices]]:
        """The metric, slice and order of each row that is guarded against a collapse."""
        for metric in self.watched.metrics:
            for name, order in self.watched.slices.items():
                if not self.policy.is_critical(name) if self.policy.gates(metric) else name == OVERALL:
                    yield metric, name, order

    @cached_property
    def fairness(self) -> list[RowTest]:
        """Each critical row that has passed, again on its `views`. A shown drop blocks there, as it would anywhere."""
        tests = []
        for passed in (test for test in self.critical if test.verdict == "pass"):
            limit = self.policy.unproven_limit(passed.slice)
            for rule, order in self.views(passed.order):
                test = self.run_test("fairness", passed.metric, passed.slice, order, limit, passed.proof.alpha)
                verdict: Settled = "block" if test.proof.fell(passed.proof.max_drop, PASS_ALPHA) else test.verdict
                tests.append(test._replace(verdict=verdict, view=rule))
        return tests

    def find(self, tests: Sequence[RowTest], metric: str | None, slice: str | None) -> RowTest | None:
        """The one of these `tests` with this `metric` and `slice`."""
        return next((test for test in tests if (test.metric, test.slice) == (metric, slice)), None)

    @cached_property
    def blocked(self) -> bool:
        """Whether a row has failed that no waiver covers, so that reading on would change nothing."""
        chosen_floors = [test for test in self.floors if self.policy.sets_floor(test.metric)]
        return any(
            test.verdict == "block" and test.drop > self.watched.waived.get((test.metric, test.slice), -1) + 1e-9
            for test in (*self.critical, *chosen_floors, *self.guarded)
        )

    @cached_property
    def undecided(self) -> list[RowTest]:
        """The rows to read on for. The critical ones come first, since their rows often settle the others too."""
        if self.blocked:
            return []
        first = [test for test in self.critical if test.verdict is None]
        floors = [test for test in self.floors if test.verdict is None and not test.complete]
        if any(not test.complete or test.proof.open.any() for test in first):
            return first + floors
        others = (test for test in (*self.fairness, *self.guarded) if test.verdict is None)
        return first + floors + [test for test in others if not test.complete or test.proof.open.any()]

    def unasked(self, most: int) -> list[int]:
        """The next inputs that the undecided rows need both models to answer, at `most` so many."""
        return self.next_in([test.order for test in self.undecided], most)

    def next_in(self, orders: list[Indices], most: int) -> list[int]:
        """At `most` so many unasked inputs. The `orders` advance side by side, each through the same share."""
        if not orders:
            return []
        shares = np.concatenate([np.arange(len(order)) / max(len(order), 1) for order in orders])
        inputs = self.watched.inputs[np.concatenate(orders)[np.argsort(shares, kind="stable")]]
        inputs = inputs[~self._asked[inputs]]
        return [int(number) for number in inputs[np.sort(np.unique(inputs, return_index=True)[1])[:most]]]


def read_on(wanted: Callable[[], list[int]], ask: Callable[[list[int]], Sequence[int] | None]) -> Iterator[int]:
    """Asks in whole rounds, so that what is seen does not depend on which answers come back first.

    Args:
        wanted: The inputs of the next round, or none if the answer is known.
        ask: Gets both models' answers, and returns the examples that were new. None or none ends the visit.
    """
    while (numbers := wanted()) and (new := ask(numbers)):
        yield from new
