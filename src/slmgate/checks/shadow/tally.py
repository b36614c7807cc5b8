"""A shadow's tally: the sequential test on its traffic, and the labels that it waits for."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import ceil

import numpy as np

from slmgate.checks.shadow.proof import judge_weights, span_of
from slmgate.checks.shadow.visit import LogVisit
from slmgate.gating.findings import Finding, unsettled
from slmgate.gating.rows import FEWEST_LOST, FEWEST_TO_COLLAPSE, verdict
from slmgate.gating.sequential import Proof, Purpose, RowTest, Watch
from slmgate.records import OVERALL, RECALL, SCORE
from slmgate.results.decision import Row
from slmgate.results.shadow import Floor, State
from slmgate.scorers.confusion import recurring_labels
from slmgate.stats.paired import Indices
from slmgate.stats.significance import Floats
from slmgate.wording import count, points, subject

BATCH = 20
_FEWEST_ASKED = 5
_ROWS_FOR_CLASSES = 600  # A class that is 1% of the traffic then comes up twice in 98% of logs.
_CLASS = f"{RECALL}."


class Tally(Watch):
    """The sequential test of a `visit`, with the labels that there are now.

    Args:
        visit: What the models have answered.
        audit: The chance that a person checks a row that the judge labelled, or None without a judge.
        arrivals: For each place in the visit, in which of several logs its row first came.
    """

    def __init__(self, visit: LogVisit, audit: float | None, arrivals: Indices) -> None:
        super().__init__(visit.work.watched, visit.asked.copy())
        self.visit, self.work, self._audit, self._arrivals = visit, visit.work, audit, arrivals

    def gains(self, metric: str, places: Indices) -> Proof:
        visit, traffic, inputs = self.visit, self.work.traffic, self.work.traffic.order[places]
        metric = metric if metric in self.watched.metrics else SCORE  # A class's gains are those in the score.
        gains = visit.ranges[inputs, self.watched.metrics.index(metric)].T
        is_open = visit.open[inputs] & (gains[0] < gains[1])
        if metric != SCORE or self._audit is None:
            return Proof(gains[0], gains[1], is_open)
        judged, predicted = ~np.isnan(visit.predicted[inputs]), np.nan_to_num(visit.predicted[inputs])
        weights = np.where(judged, judge_weights(inputs, traffic.audit_draws[places] < self._audit, self._audit), 1)
        gains = predicted + weights * (gains - predicted)
        return Proof(gains[0], gains[1], is_open & (weights > 0), span=span_of(self._audit))

    def excess(self, metric: str, places: Indices, floor: float) -> Proof:
        replies = [self.visit.replies[number][1] for number in self.work.traffic.order[places].tolist()]
        worst = np.array([reply.validity[metric] for reply in replies], float)
        best = np.maximum(worst, [reply.generation.failed for reply in replies])
        return Proof(worst - floor, best - floor, np.zeros(len(replies), bool))

    def values(self, metric: str) -> tuple[Floats, Floats]:
        replies = [self.visit.replies[number] for number in self.critical[0].inputs.tolist()]
        old, new = (np.array([both[side].validity[metric] for both in replies], float) for side in (0, 1))
        return old, new

    def run_test(
        self, purpose: Purpose, metric: str, slice: str, order: Indices, bound: float, level: float
    ) -> RowTest:
        test = super().run_test(purpose, metric, slice, order, bound, level)
        if purpose == "collapse" and test.verdict is None and self._cannot_have_collapsed(test):
            return test._replace(verdict="pass")
        if purpose == "floor" and test.verdict is None and test.complete and self.policy.sets_floor(metric):
            return test._replace(verdict="block" if test.proof.best.sum() < -1e-9 else "pass")
        if purpose != "critical" or test.verdict != "pass":
            return test
        judged = test.inputs[~np.isnan(self.visit.predicted[test.inputs])]
        by_judge_alone = metric == SCORE and len(judged) and self.visit.open[judged].all()
        if len(np.unique(test.inputs)) < self.policy.bounds(slice)[1] or by_judge_alone:
            return test._replace(verdict=None)
        # A log that has grown must also pass in the order in which its rows arrived, so that it is no second chance.
        if (np.diff(arrivals := self._arrivals[order]) < 0).any():
            continued = self.run_test(purpose, metric, slice, order[np.argsort(arrivals, kind="stable")], bound, level)
            return test if continued.verdict == "pass" else continued
        return test

    def _cannot_have_collapsed(self, test: RowTest) -> bool:
        """A slice whose rows have run out is judged as in a gate. So is a class, since nobody knows its other rows."""
        lost, n = -float(test.proof.worst.sum()), len(test.inputs)
        if test.metric not in self.watched.metrics and not test.complete:
            return lost < 2 or 2 * lost < n
        share = test.proof.max_drop if test.proof.open.any() else 0.5
        return test.complete and (n < FEWEST_TO_COLLAPSE or lost < FEWEST_LOST or lost < share * n)

    def views(self, order: Indices) -> Iterator[tuple[str, Indices]]:
        visit, traffic = self.visit, self.work.traffic
        ended_early = (
            n for n, (old, _) in visit.replies.items() if old.generation.finish_reason not in ("stop", "error")
        )
        if handicapped := [number for number in ended_early if visit.ranges[number, 0, 1] > 0]:
            yield "handicapped-baseline", order[~np.isin(traffic.order[order], handicapped)]
        # Each input stands at a random one of its places, so that a frequent one does not come earlier.
        shuffled = np.argsort(traffic.audit_draws[order])
        distinct = np.sort(shuffled[np.unique(traffic.order[order[shuffled]], return_index=True)[1]])
        if len(distinct) < len(order):
            yield "repeated-inputs", order[distinct]

    def parts(self) -> Iterator[tuple[str, str, Indices]]:
        """With no golds, a class is the rows in which the baseline gave one label."""
        yield from super().parts()
        order = self.watched.slices[OVERALL]
        unvisited = order[len(self.visited(order)) :]
        for label in sorted(self._classes.keys() - {""}):
            yield _CLASS + label, OVERALL, np.concatenate([self._classes[label], unvisited])

    @cached_property
    def _classes(self) -> dict[str, list[int]]:
        """The visited places by the baseline's answer, if its answers are a few recurring labels."""
        visited = self.visited(self.watched.slices[OVERALL])
        forms = [self.visit.replies[number][0].form or "" for number in self.watched.inputs[visited].tolist()]
        labels = recurring_labels(forms) or ([""] * len(forms) if len(set(forms)) == 1 else [])
        members = defaultdict(list)
        for place, label in zip(visited.tolist(), labels, strict=False):
            members[label].append(place)
        return members

    def unasked(self, most: int) -> list[int]:
        """Where the answers are labels, it reads on until a rare one would have come up. That alone takes no label."""
        if self.undecided or self.blocked or not self._classes or self.policy.block_any_slice is None:
            return super().unasked(most)
        return self.next_in([self.watched.slices[OVERALL][:_ROWS_FOR_CLASSES]], most)

    def losses(self, metric: str | None) -> set[str]:
        column = self.watched.metrics.index(metric) if metric in self.watched.metrics else 0
        return {self.work.task.examples[number].id for number in np.flatnonzero(self.visit.ranges[:, column, 1] < 0)}

    @property
    def floor_rates(self) -> list[Floor]:
        """Both sides' rates of the metrics that need no label."""
        rates = ((metric, floor, *self.values(metric)) for metric, floor in self.watched.floors.items())
        return [
            Floor(metric=metric, floor=floor, n=len(new), baseline=old.mean().item(), candidate=new.mean().item())
            for metric, floor, old, new in rates
            if len(new)
        ]

    @cached_property
    def state(self) -> State:
        if self.blocked:
            return "block"
        if self.waiting or self.unasked(1):
            return "labels" if self.waiting else "outputs"
        return "traffic" if self.unsettled else "pass"

    @cached_property
    def unsettled(self) -> list[RowTest]:
        """The tests with no verdict, also those whose rows have run out."""
        tests = (*self.critical, *self.guarded, *self.fairness)
        return [] if self.blocked else [test for test in tests if test.verdict is None]

    @cached_property
    def waiting(self) -> list[int]:
        """The inputs whose labels the undecided rows wait for, each row's earliest first."""
        queues = [test.inputs[test.proof.open].tolist() for test in self.undecided]
        ranked = sorted((rank, row, number) for row, queue in enumerate(queues) for rank, number in enumerate(queue))
        return list(dict.fromkeys(number for *_, number in ranked))

    @cached_property
    def next(self) -> list[int]:
        """The inputs to label now: fewer than a full batch if that is probably enough."""
        return self.waiting[: min(BATCH, max(self.labels_left or BATCH, _FEWEST_ASKED))]

    @cached_property
    def other_slices(self) -> list[RowTest]:
        """The score in each slice that is not critical, against the slice's own tolerance."""
        slices = {name: order for name, order in self.watched.slices.items() if not self.policy.is_critical(name)}
        level = self.alpha("rows", len(slices))
        tests = (
            Watch.run_test(self, "collapse", SCORE, name, order, self.policy.bounds(name)[0], level)
            for name, order in slices.items()
        )
        return [test for test in tests if len(test.inputs)]

    def rows(self) -> list[Row]:
        return [self.row(test) for test in (*self.critical, *self.other_slices)]

    def row(self, test: RowTest) -> Row:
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
            critical=test.purpose == "critical",
            marginal=False,
            max_drop=max_drop,
            missing=int(np.sum(~is_known)),
            lower_is_better=sign < 0,
        )

    def need(self, test: RowTest) -> tuple[int | None, int | None]:
        """About how many more labels and how many more rows of traffic an undecided `test` takes."""
        proof, size = test.proof, len(test.order)
        if (more := proof.rows_needed()) is None:
            return None, None
        least = self.policy.bounds(test.slice)[1] if test.purpose == "critical" else 0
        end = max(proof.settled + more, ceil(len(test.inputs) * least / max(len(np.unique(test.inputs)), 1)))
        differing = len(np.unique(test.inputs[self.visit.differs[test.inputs]]))
        rate = differing / max(len(test.inputs), 1) * (self._audit or 1)
        labels = len(np.unique(test.inputs[:end][proof.open[:end]])) + ceil(rate * max(end - len(test.inputs), 0))
        short = max(end - size, int(test.complete and not proof.open.any()))
        return labels, ceil(short * self.work.traffic.size / max(size, 1))

    def shortfall(self, test: RowTest) -> Finding | None:
        if (
            test.purpose != "critical"
            and all(test is not one for one in self.undecided)
            and any(one.verdict is None for one in self.critical)
        ):
            return None  # It waits for the critical rows, which say what they need.
        labels, rows = self.need(test)
        doubt = (
            f"{subject(test.metric, test.slice)} cannot rule out a drop of more than {points(test.proof.max_drop)} yet."
        )
        unknown = int(np.sum((test.proof.worst < test.proof.best) & ~test.proof.open))
        worst = f" {count(unknown, 'skipped or failed row')} counted as losses." if unknown else ""
        more = f"about {count(rows, 'more row')} of traffic" if rows else "more traffic"
        if test.proof.open.any():
            need = f"It needs about {count(labels, 'more label')}" if labels else "It needs more labels"
            return unsettled("needs-labels", f"{doubt} {need}{f', and probably {more}' if rows else ''}.{worst}")
        if test.complete:
            inputs = count(len(np.unique(test.inputs)), "distinct input")
            return unsettled("needs-traffic", f"{doubt} With {inputs}, the log has too few. It takes {more}.{worst}")
        return unsettled("unproven", f"{doubt} The models have not answered enough of the traffic.{worst}")

    @cached_property
    def labels_left(self) -> int | None:
        """Rows share their labels, so this is the larger of the overall rows' need and the sum of the slices'."""
        if self.state in ("pass", "block"):
            return 0
        by_slice: dict[str, int] = {}
        for test in (test for test in self.undecided if test.purpose != "floor"):
            if (labels := self.need(test)[0]) is None:
                return None
            by_slice[test.slice] = max(by_slice.get(test.slice, 0), labels)
        return max(by_slice.pop(OVERALL, 0), sum(by_slice.values()), int(bool(self.waiting)))
