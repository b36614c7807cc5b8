"""The score over all of a suite's tasks together. It shows a drop that is too small in any one of them."""

from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from slmgate.gating.corrections import POOLED
from slmgate.gating.pairs import Column, Pair
from slmgate.gating.rows import RowResult, blank_row, tested
from slmgate.records import OVERALL, SCORE, digest
from slmgate.stats.clusters import link
from slmgate.stats.paired import Method


def pooled_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs that are pooled. There are none unless there are at least two."""
    tasks = [
        p for p in pairs if p.role == "task" and p.outcomes and SCORE not in p.uncalibrated and not p.stopped_early
    ]
    return tasks if len(tasks) > 1 else []


def pooled_result(pairs: Sequence[Pair]) -> RowResult:
    """One row for all examples of these pairs. A score of which less is better is turned round."""
    columns = [pair.columns[SCORE].at(pair.slices[OVERALL]) for pair in pairs]
    baseline = np.concatenate([c.baseline if c.sign > 0 else 1 - c.baseline for c in columns])
    candidate = np.concatenate([c.candidate if c.sign > 0 else 1 - c.candidate for c in columns])
    column = Column(baseline, candidate, np.ones(len(baseline), bool), 1)
    max_drop = np.average([pair.policy.bounds(OVERALL)[0] for pair in pairs], weights=[len(c.applies) for c in columns])
    blank = blank_row(pairs[0], SCORE, OVERALL, len(baseline))
    blank = replace(blank, task=POOLED, max_drop=round(float(max_drop), 6), lower_is_better=False)
    method: Method = "tango" if column.binary else "padded"
    within, across = zip(*(keys for pair in pairs for keys in _cluster_keys(pair)), strict=True)
    return tested(pairs[0], blank, column, link(within, across), method)


def _cluster_keys(pair: Pair) -> list[tuple[Hashable | None, str | None]]:
    """For each example, its cluster in its own task, and its question, which other tasks may ask too."""
    places = pair.slices[OVERALL]
    clusters = pair.clusters_at(places)
    inputs = (pair.outcomes[place][1].example.input for place in places.tolist())
    return [
        (None if clusters is None else (pair.task, int(clusters[index])), digest(asked) if asked else None)
        for index, asked in enumerate(inputs)
    ]
