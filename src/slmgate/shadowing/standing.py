"""Where a shadow stands: each row's verdict so far, and what the undecided ones need next."""

from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import Literal, NamedTuple

import numpy as np

from slmgate.gating.pairs import Pair
from slmgate.gating.rows import verdict
from slmgate.records import OVERALL, SCORE, Outcome, Run
from slmgate.results.decision import Row
from slmgate.results.shadow import Floor, State
from slmgate.shadowing.proof import Proof, block_alpha, judge_weights, span_of
from slmgate.shadowing.visit import Visit
from slmgate.shadowing.work import Work
from slmgate.stats.paired import Indices
from slmgate.stats.sequential import PASS_ALPHA, Bet

Verdict = Literal["pass", "block"] | None

BATCH = 20
_FEWEST_ASKED = 5


class Test(NamedTuple):
    """One metric in one slice. `order` holds the places of all its rows, and `inputs` the inputs of those visited."""

    metric: str
    slice: str
    inputs: Indices
    order: Indices
    proof: Proof
    verdict: Verdict

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def complete(self) -> bool:
        return len(self.inputs) == self.size


def _floors(work: Work) -> dict[str, float]:
    """The floors that a gate would put on the metrics that need no label."""
    outcome = Outcome(work.task.examples[0], scores=dict.fromkeys(work.grader.gold_free, 1.0))
    run = Run(id="", model="", task=work.task.name, outcomes=[outcome])
    return {name: floor for name, floor in Pair(run, run, work.policy).floors.items() if name != SCORE}


class Standing:
    """Every critical row is tested by itself. A pass needs all of them, so its error rate needs no correction.

    `audit` is the chance that a person checks a row that the judge labelled, or None without a judge.
    `arrivals` says, for each place in the visit, in which of several logs its row first came.
    """

    def __init__(self, visit: Visit, audit: float | None, arrivals: Indices) -> None:
        self.visit, self.work, self._audit, self._arrivals = visit, visit.work, audit, arrivals
        policy, traffic = self.work.policy, self.work.traffic
        critical = [(m, name) for m in self.work.grader.metrics for name in traffic.slices if policy.is_critical(name)]
        self._floors = _floors(self.work)
        self._other_alpha = block_alpha(policy.max_false_block, max(len(critical) - 1 + len(self._floors), 1))
        self.tests = [self.test(metric, name) for metric, name in critical]

    def visited(self, slice: str) -> Indices:
        """The places of a slice's rows, up to the first that the models have not been asked."""
        return self._asked(self.work.traffic.slices[slice])

    def _asked(self, places: Indices) -> Indices:
        asked = self.visit.asked[self.work.traffic.order[places]]
        return places if asked.all() else places[: asked.argmin()]

    def test(self, metric: str, slice: str) -> Test:
        """A log that has grown must pass in two orders.

        The seeded one is a fair sample of this log. The one in which the rows arrived continues the earlier tests,
        so that a longer log is no second chance.
        """
        seeded = self.work.traffic.slices[slice]
        test, arrivals = self._test(metric, slice, seeded), self._arrivals[seeded]
        if test.verdict == "pass" and arrivals.min() < arrivals.max():
            continued = self._test(metric, slice, seeded[np.argsort(arrivals, kind="stable")])
            return test if continued.verdict == "pass" else continued
        return test

    def _test(self, metric: str, slice: str, order: Indices) -> Test:
        visit, traffic, policy, places = self.visit, self.work.traffic, self.work.policy, self._asked(order)
        inputs = traffic.order[places]
        gains = visit.ranges[inputs, self.work.grader.metrics.index(metric)].T
        is_open, span = visit.open[inputs] & (gains[0] < gains[1]), 1.0
        judged = ~np.isnan(visit.predicted[inputs])
        if metric == SCORE and self._audit is not None:
            weights = np.where(judged, judge_weights(inputs, traffic.audit_draws[places] < self._audit, self._audit), 1)
            predicted = np.nan_to_num(visit.predicted[inputs])
            gains = predicted + weights * (gains - predicted)
            is_open, span = is_open & (weights > 0), span_of(self._audit)
        max_drop, least = policy.bounds(slice)
        alpha = block_alpha(policy.max_false_block) if (metric, slice) == (SCORE, OVERALL) else self._other_alpha
        proof = Proof(gains[0], gains[1], is_open, max_drop, alpha, span)
        found = proof.verdict(complete=len(inputs) == len(order))
        by_judge_alone = metric == SCORE and judged.any() and visit.open[inputs[judged]].all()
        if found == "pass" and (len(np.unique(inputs)) < least or by_judge_alone):
            found = None
        return Test(metric, slice, inputs, order, proof, found)

    @cached_property
    def floors(self) -> list[tuple[Floor, Verdict]]:
        """A floor is settled once the rate is shown to be on one side of it, or by the plain rate in the whole log."""
        order, found = self.work.traffic.order, []
        inputs = order[self.visited(OVERALL)]
        complete = len(inputs) == len(order)
        for metric, floor in self._floors.items() if len(inputs) else ():
            replies = (self.visit.replies[number] for number in inputs.tolist())
            old, new, failed = np.array(
                [(a.validity[metric], b.validity[metric], b.generation.failed) for a, b in replies]
            ).T
            best = np.maximum(new, failed)
            ruled: Verdict = None
            if Bet(-best).p(-floor) <= self._other_alpha or (complete and best.mean() < floor):
                ruled = "block"
            elif new.mean() >= floor and (complete or Bet(new, 0.0).p(floor) <= PASS_ALPHA):
                ruled = "pass"
            rates = Floor(
                metric=metric, floor=floor, n=len(new), baseline=old.mean().item(), candidate=new.mean().item()
            )
            found.append((rates, ruled))
        return found

    @cached_property
    def undecided(self) -> list[Test]:
        return [test for test in self.tests if test.verdict is None]

    @cached_property
    def state(self) -> State:
        verdicts = [*(test.verdict for test in self.tests), *(ruled for _, ruled in self.floors)]
        if "block" in verdicts:
            return "block"
        if all(verdicts):
            return "pass"
        return "labels" if self.waiting else "outputs" if self.unasked(1) else "traffic"

    @cached_property
    def waiting(self) -> list[int]:
        """The inputs whose labels the undecided rows wait for, each row's earliest first."""
        if any(test.verdict == "block" for test in self.tests) or any(ruled == "block" for _, ruled in self.floors):
            return []
        queues = [test.inputs[test.proof.open].tolist() for test in self.undecided]
        ranked = sorted((rank, row, number) for row, queue in enumerate(queues) for rank, number in enumerate(queue))
        return list(dict.fromkeys(number for *_, number in ranked))

    @cached_property
    def next(self) -> list[int]:
        """The inputs to label now: fewer than a full batch if that is probably enough."""
        return self.waiting[: min(BATCH, max(self.labels_left or BATCH, _FEWEST_ASKED))]

    def unasked(self, most: int) -> list[int]:
        """The next inputs that the undecided rows need both models to answer."""
        traffic = self.work.traffic
        orders = [test.order for test in self.undecided]
        orders += [traffic.slices[OVERALL]] * any(ruled is None for _, ruled in self.floors)
        if not orders:
            return []
        # The rows advance side by side, each through the same share of its slice.
        shares = np.concatenate([np.arange(len(order)) / max(len(order), 1) for order in orders])
        inputs = traffic.order[np.concatenate(orders)[np.argsort(shares, kind="stable")]]
        inputs = inputs[~self.visit.asked[inputs]]
        return [int(number) for number in inputs[np.sort(np.unique(inputs, return_index=True)[1])[:most]]]

    def row(self, test: Test) -> Row:
        """A row without either model's own score, which labels of disagreements do not give."""
        policy, proof = self.work.policy, test.proof
        max_drop, least = policy.bounds(test.slice)
        lo, hi = proof.interval()
        known = self.visit.ranges[test.inputs, self.work.grader.metrics.index(test.metric)]
        is_known, delta = known[:, 0] == known[:, 1], proof.delta if proof.settled or not proof.open.any() else None
        n = max(len(test.inputs), least) if test.verdict == "block" else len(np.unique(test.inputs))
        judged = verdict(n, -(delta or 0), lo, hi, max_drop, least)
        sign = -1 if test.metric in self.work.grader.reversed else 1
        lo, hi = sorted([sign * lo, sign * hi])
        return Row(
            task=self.work.task.name,
            metric=test.metric,
            slice=test.slice,
            n=len(test.inputs),
            baseline=None,
            candidate=None,
            delta=None if delta is None else sign * delta + 0.0,
            lo=lo,
            hi=hi,
            p=proof.p_drop,
            worse=int(np.sum(is_known & (known[:, 0] < 0))),
            better=int(np.sum(is_known & (known[:, 0] > 0))),
            verdict="regressed" if test.verdict == "block" else judged,
            critical=policy.is_critical(test.slice),
            marginal=False,
            max_drop=max_drop,
            missing=int(np.sum(~is_known)),
            lower_is_better=sign < 0,
        )

    def needs(self) -> Iterator[tuple[Test, int | None, int | None]]:
        """For each undecided row, about how many more labels and how many more rows of traffic it takes."""
        traffic = self.work.traffic
        for test in self.undecided:
            proof, least = test.proof, self.work.policy.bounds(test.slice)[1]
            if (more := proof.rows_needed()) is None:
                yield test, None, None
                continue
            distinct = len(np.unique(test.inputs))
            end = max(proof.settled + more, ceil(len(test.inputs) * least / max(distinct, 1)))
            differing = len(np.unique(test.inputs[self.visit.differs[test.inputs]]))
            rate = differing / max(len(test.inputs), 1) * (self._audit or 1)
            labels = len(np.unique(test.inputs[:end][proof.open[:end]])) + ceil(rate * max(end - len(test.inputs), 0))
            short = max(end - test.size, int(test.complete and not proof.open.any()))
            yield test, labels, ceil(short * traffic.size / max(test.size, 1))

    @cached_property
    def labels_left(self) -> int | None:
        """Rows share their labels, so this is the larger of the overall rows' need and the sum of the slices'."""
        if self.state in ("pass", "block"):
            return 0
        by_slice: dict[str, int] = {}
        for test, labels, _ in self.needs():
            if labels is None:
                return None
            by_slice[test.slice] = max(by_slice.get(test.slice, 0), labels)
        return max(by_slice.pop(OVERALL, 0), sum(by_slice.values()), int(bool(self.waiting)))
