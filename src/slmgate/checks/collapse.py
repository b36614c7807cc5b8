"""A slice, class, field or kind of variant that collapses, which the mean score can hide."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.checks.drop import MORE_EXAMPLES, PLAN, READ_THE_LOSSES, blocks, proof_findings
from slmgate.config.policy import Policy
from slmgate.data.variants import holding
from slmgate.gating.budget import survivors
from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import FIELD, Column, Comparison, gold_classes
from slmgate.gating.findings import Finding, failed, met, note, unsettled
from slmgate.gating.rows import FEWEST_TO_COLLAPSE, RowResult, blank_row, tested
from slmgate.gating.scope import Release
from slmgate.records import GOLD_PROBABILITY, INCIDENT, OVERALL, RECALL, SCORE
from slmgate.results.checklist import Requirement
from slmgate.stats.paired import Indices
from slmgate.wording import movement, points

Place = tuple[str | None, str | None, str | None]


class _Part(NamedTuple):
    """`survives` says that its drop is significant among all the parts."""

    result: RowResult
    survives: bool


class Collapse(Check):
    name = "collapse"
    met_when = (
        "No slice, class, field, other detail or kind of variant shows a drop of `block_any_slice`. Each one that "
        "does, "
        "or that may have, is listed by itself. One that only fell along with a failing overall score is not."
    )
    rules = {
        "slice-regression": Rule(
            "Fails: a slice, field or other detail shows a drop of `block_any_slice`.", READ_THE_LOSSES
        ),
        "class-collapse": Rule(
            "Fails: the recall of a class shows such a drop.",
            "Check that the training data and the prompt still have the class named above.",
        ),
        "possible-collapse": Rule(
            "Open: such a drop does not survive the correction for many rows. Or a part with five examples or more "
            "lost "
            "half its score, on three or more, and that is neither shown nor ruled out.",
            MORE_EXAMPLES,
            PLAN,
        ),
        "robustness": Rule("A note: how often right answers hold in their variants."),
    }

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        guarded = (scope for scope in release.tasks if scope.policy.block_any_slice is not None)
        return (cls.requirement(scope.task, bound=scope.policy.block_any_slice) for scope in guarded)

    @classmethod
    def reinstate(cls, policy: Policy, requirement: Requirement) -> Policy:
        return policy if policy.block_any_slice is not None else replace(policy, block_any_slice=requirement.bound)

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        for comparison in self._guarded:
            limit = comparison.policy.block_any_slice
            if comparison.watch and not comparison.labelled:
                rows = [(test.metric, test.slice) for test in comparison.watch.guarded]
            else:
                rows = [
                    (metric, slice)
                    for task, metric, slice in self._parts
                    if task == comparison.task and metric and slice
                ]
            yield from (self.requirement(comparison.task, metric, slice, bound=limit) for metric, slice in rows)

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        comparison = next((one for one in self._guarded if one.task == requirement.task), None)
        if comparison is None or (comparison.watch and comparison.labelled):
            return
        if requirement.metric is None:
            yield from self._of_the_rest(comparison)
        elif watch := comparison.watch:
            if test := watch.find((*watch.guarded, *watch.critical), requirement.metric, requirement.slice):
                rule = "class-collapse" if test.metric.startswith(f"{RECALL}.") else "slice-regression"
                yield from proof_findings(watch, test, rule, "that any slice may fall")
        elif part := self._parts.get((requirement.task, requirement.metric, requirement.slice)):
            yield self._of_a_part(part)

    def _of_the_rest(self, comparison: Comparison) -> Iterator[Finding]:
        """Traffic may lack some of the dataset's slices, and has no golds to make its classes from."""
        scope, watch = self.release.scope(comparison.task), comparison.watch
        if scope is None or (watch and (watch.blocked or any(test.verdict is None for test in watch.critical))):
            return
        if watch:
            has_fields = all(metric in watch.watched.metrics for metric in scope.metrics if metric.startswith(FIELD))
            yield met(
                final=scope.slices - {INCIDENT} <= watch.watched.slices.keys() and has_fields and not scope.has_classes
            )
        else:
            yield met()

    def _of_a_part(self, part: _Part) -> Finding:
        result, row = part.result, part.result.row
        limit, drop = max(result.comparison.policy.block_any_slice or 0.0, row.max_drop), max(result.drop, 0.0)
        is_shown = result.regressed and drop >= limit
        if not (is_shown or (result.lost_half and not result.rules_out(limit))) or self._is_told(result):
            return met(drop, proved=result.rules_out(row.max_drop))
        if is_shown and part.survives:
            message = f"{movement(row)}. `block_any_slice` blocks a drop of {points(limit)} in any part of a task."
            return failed("class-collapse" if row.of_class else "slice-regression", message, drop)
        message = f"{movement(row)}. That may be a collapse, or chance among so many rows. More examples would tell."
        return unsettled("possible-collapse", message, drop)

    def _is_told(self, result: RowResult) -> bool:
        """Whether this drop has failed already: as a critical row, or as a part of the overall score's."""
        row = result.row
        own, overall = (self.evidence.result(row.task, *name) for name in ((row.metric, row.slice), (SCORE, OVERALL)))
        if own and blocks(own):
            return True
        if overall is None or not blocks(overall) or row.lo is None or row.hi is None:
            return False
        least_drop = row.lo if row.lower_is_better else -row.hi
        return least_drop <= overall.drop and result.drop <= 2 * overall.drop

    @cached_property
    def _guarded(self) -> list[Comparison]:
        tasks = (one for one in self.evidence.comparisons if one.role == "task")
        return [one for one in tasks if one.policy.block_any_slice is not None]

    @cached_property
    def _parts(self) -> dict[Place, _Part]:
        fixed = [one for one in self._guarded if not one.watch]
        results = [r for r in self.evidence.results if any(r.comparison is one for one in fixed) and _is_part(r)]
        results += [result for one in fixed if SCORE not in one.uncalibrated for result in _classes(one)]
        survive = survivors("collapse", [(result.comparison.policy, result.p_drop) for result in results])
        return {(r.row.task, r.row.metric, r.row.slice): _Part(r, s) for r, s in zip(results, survive, strict=True)}

    def remarks(self) -> Iterator[Finding]:
        for comparison in self.evidence.comparisons:
            if comparison.role == "task" and comparison.labelled and comparison.policy.sign(SCORE) > 0:
                old, new = (
                    {one.kind: one for one in holding(run.outcomes)}
                    for run in (comparison.baseline, comparison.candidate)
                )
                shares = [
                    f"{kind} {new[kind].held:,} of {new[kind].n:,} (baseline {old[kind].held:,} of {old[kind].n:,})"
                    for kind in new
                    if kind in old
                ]
                if shares:
                    message = f"the candidate's right answers that hold in a variant: {', '.join(shares)}."
                    yield note("robustness", message)._replace(about=(comparison.task, None, None))


def _is_part(result: RowResult) -> bool:
    """A slice of a gated metric, or a detail. Of another tool's details, only a field's direction is known."""
    row, comparison = result.row, result.comparison
    if row.delta is None or row.of_class or row.metric in (*comparison.uncalibrated, GOLD_PROBABILITY):
        return False
    if row.slice != OVERALL:
        return comparison.policy.gates(row.metric)
    is_ours = comparison.candidate.manifest is not None or row.metric.startswith(FIELD)
    return is_ours and row.metric in comparison.columns and not comparison.policy.gates(row.metric)


def _classes(comparison: Comparison) -> Iterator[RowResult]:
    """The recall of each class that the scorers count, or else of each recurring label of the gold or its fields."""
    counted = {
        one.source: one.name.rpartition(".")[0] for one in comparison.corpus.definitions if one.by_class and one.source
    }
    members: dict[tuple[str, str], list[tuple[int, float, float]]] = defaultdict(list)
    for source in counted:
        stem = RECALL if source == next(iter(counted)) else f"{source}.{RECALL}"
        for place in comparison.places_in(OVERALL):
            old, new = (outcome.counts.get(source, {}) for outcome in comparison.outcomes[place])
            for key, gold in new.items() if old else ():
                count, _, name = key.partition(".")
                if count == "gold" and name and gold:
                    members[stem, name].append(
                        (place, old.get(f"hits.{name}", 0) / gold, new.get(f"hits.{name}", 0) / gold)
                    )

    for metric, labels in gold_classes([new.example for _, new in comparison.outcomes], comparison.columns).items():
        column = comparison.columns[metric]
        if column.sign > 0 and not (counted and metric == SCORE):
            scored = np.intersect1d(np.flatnonzero(~np.isnan(column.gains())), comparison.slices[OVERALL])
            for place in (place for place in scored.tolist() if labels[place]):
                stem = RECALL if metric == SCORE else metric
                members[stem, labels[place]].append((place, column.baseline[place], column.candidate[place]))

    for (stem, name), own in sorted(members.items()):
        if len(own) >= FEWEST_TO_COLLAPSE:  # The name of a smaller class may be a held-out example's gold.
            table = np.array(own)
            places: Indices = table[:, 0].astype(np.intp)
            column = Column(table[:, 1], table[:, 2], np.ones(len(own), bool), 1)
            blank = replace(
                blank_row(comparison, f"{stem}.{name}", OVERALL, len(own)), of_class=name, lower_is_better=False
            )
            yield tested(
                comparison, blank, column, comparison.clusters_at(places), "tango" if column.binary else "padded"
            )
