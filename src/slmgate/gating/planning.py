"""What a policy can detect on slices of given sizes, and how many more labels would settle a row."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from math import ceil
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.config.policy import Policy
from slmgate.gating.budget import Guard, alpha, guard_of
from slmgate.gating.rows import SIGNIFICANT, RowResult, collapse_level
from slmgate.results.plan import Plan, SlicePlan
from slmgate.stats.paired import Indices
from slmgate.stats.power import (
    examples_to_confirm,
    examples_to_detect,
    examples_to_rule_out,
    rates,
    smallest_detectable_drop,
)
from slmgate.stats.sequential import draws_to_prove
from slmgate.stats.significance import Floats, sign_test
from slmgate.wording import count, points

TRIALS = 4_000

Counts = NDArray[np.int64]


class Layout(NamedTuple):
    """One metric of one task: which examples each slice holds, and how much each churns.

    `effects` says how many of a slice's examples are worth one independent example.
    """

    task: str
    metric: str
    policy: Policy
    slices: dict[str, Indices]
    churn: dict[str, float]
    effects: dict[str, float]


def make_plan(layouts: Sequence[Layout], drop: float, assumed_rates: bool) -> Plan:
    rng = np.random.default_rng(0)
    families = _families(layouts)
    false_block, caught = (
        float(np.any([_blocks(layout, true_drop, families, rng) for layout in layouts], axis=0).mean())
        for true_drop in (0.0, drop)
    )
    return Plan(
        drop=drop,
        assumed_rates=assumed_rates,
        chance_of_false_block=false_block,
        chance_of_missing=round(1 - caught, 9),
        slices=[_slice_plan(layout, name, drop, families) for layout in layouts for name in layout.slices],
    )


def _families(layouts: Sequence[Layout]) -> Counter[Guard]:
    """How many critical rows each family of the correction has."""
    return Counter(guard_of(one.metric, name) for one in layouts for name in one.slices if one.policy.is_critical(name))


def _level(layout: Layout, name: str, families: Counter[Guard]) -> float:
    """The p-value that a row needs if it is the only one that dropped (the first step of Holm's correction)."""
    policy, family = layout.policy, guard_of(layout.metric, name)
    small = len(layout.slices[name]) < policy.bounds(name)[1]
    alone = collapse_level(name) if small else SIGNIFICANT
    if not policy.is_critical(name) or policy.max_false_block == 1:
        return alone
    return min(alone, alpha(policy, family, families[family]))


def _slice_plan(layout: Layout, name: str, drop: float, families: Counter[Guard]) -> SlicePlan:
    n, churn, effect = len(layout.slices[name]), layout.churn[name], layout.effects[name]
    max_drop, min_slice = layout.policy.bounds(name)
    level = _level(layout, name, families)
    independent = max(round(n / effect), 1)

    def chance_found(true_drop: float) -> float:
        worse, better = _draw(np.array([independent]), np.array([churn]), true_drop, np.random.default_rng(0))
        return float(_found(worse[:, 0], better[:, 0], independent, max_drop, level, n < min_slice).mean())

    needed = examples_to_detect(drop, max_drop, churn, level)
    inputs = draws_to_prove(max_drop, churn)
    return SlicePlan(
        task=layout.task,
        metric=layout.metric,
        slice=name,
        critical=layout.policy.is_critical(name),
        n=n,
        churn=churn,
        max_drop=max_drop,
        smallest_detectable_drop=smallest_detectable_drop(chance_found),
        chance_of_missing=round(1 - chance_found(drop), 9),
        labels_to_detect=needed and max(round(needed * effect) - n, min_slice - n, 0),
        labels_to_rule_out=labels_to_rule_out(n, max_drop, churn, effect),
        shadow_inputs=inputs,
        shadow_labels=inputs and round(inputs * churn),
    )


def _blocks(layout: Layout, drop: float, families: Counter[Guard], rng: np.random.Generator) -> NDArray[np.bool_]:
    """Whether each trial blocks. Slices overlap, so changes are drawn for each set of examples with the same tags."""
    critical = [name for name in layout.slices if layout.policy.is_critical(name)]
    tags: dict[int, list[str]] = {}
    for name in critical:
        for place in layout.slices[name].tolist():
            tags.setdefault(place, []).append(name)
    cells = Counter(map(tuple, tags.values()))
    # A cell uses the smallest of its slices, which describes it best.
    narrowest = [min(cell, key=lambda name: len(layout.slices[name])) for cell in cells]
    sizes = np.array(
        [max(round(n / layout.effects[name]), 1) for n, name in zip(cells.values(), narrowest, strict=True)]
    )
    worse, better = _draw(sizes, np.array([layout.churn[name] for name in narrowest]), drop, rng)
    blocked = np.zeros(TRIALS, bool)
    for name in critical:
        inside = np.array([name in cell for cell in cells])
        max_drop, min_slice = layout.policy.bounds(name)
        level, small = _level(layout, name, families), len(layout.slices[name]) < min_slice
        blocked |= _found(worse @ inside, better @ inside, sizes @ inside, max_drop, level, small)
    return blocked


def _draw(sizes: Counts, churn: Floats, drop: float, rng: np.random.Generator) -> tuple[Counts, Counts]:
    """The losses and gains in each trial and cell."""
    loss, gain = np.array([rates(own, drop) for own in churn]).T
    changed = rng.binomial(sizes, np.minimum(loss + gain, 1), (TRIALS, len(sizes)))
    worse = rng.binomial(changed, loss / np.maximum(loss + gain, 1e-12))
    return worse, changed - worse


def _found(worse: Counts, better: Counts, n: int, max_drop: float, level: float, small: bool) -> NDArray[np.bool_]:
    """Whether a row with these counts is regressed or, if it is too small for a verdict, collapsed."""
    if small:
        p = np.vectorize(cache(sign_test))(worse, better)
        significant = p <= level
    else:
        significant = worse - better > -NormalDist().inv_cdf(level) * np.sqrt(worse + better)
    return np.asarray(significant & ((worse - better) / n > max_drop))


def labels_to_rule_out(n: int, max_drop: float, churn: float, effect: float, drop: float = 0.0) -> int | None:
    """How many more labels a slice needs to show that a model with this `drop` is within `max_drop`."""
    return _more(examples_to_rule_out(max_drop, churn, drop), n, effect)


def label_advice(result: RowResult, limit: float | None = None) -> str:
    """A sentence, or nothing, on what more labels would show if they changed at the rates seen so far.

    Args:
        result: The row.
        limit: The drop to rule out, if it is not the row's tolerance.
    """
    row, drop = result.row, max(result.drop, 0.0)
    limit = row.max_drop if limit is None else limit
    if drop < limit:
        more = labels_to_rule_out(row.n, limit, result.churn, result.effect, drop)
        outcome = f"rule out a drop of {points(limit)}"
    else:
        more = _more(examples_to_confirm(result.churn, drop), row.n, result.effect) if drop else None
        outcome = "confirm the drop"
    return f" At the rates seen so far, about {count(more, 'more label')} would {outcome}." if more else ""


def _more(needed: int | None, n: int, effect: float) -> int | None:
    return needed and max(ceil(needed * effect) - n, 0)
