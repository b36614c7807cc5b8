"""How often whole decisions are wrong, for the tests (few trials) and the benchmark (many)."""

from functools import cache

import numpy as np
from msgspec.structs import replace
from support.scores import decided, flips, runs_of

from slmgate.config.policy import Policy
from slmgate.gating.decide import case_of
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair
from slmgate.gating.rules import apply_rules

GUARDS = {"max_unproven_drop": 0.10, "block_any_slice": 0.25, "max_drift": 0.05}
CHURN = 0.06


@cache
def _exits_0(n, worse, better, guarded):
    return decided(flips(n, worse, better), **GUARDS if guarded else {}).decision in ("pass", "warn")


def exit_0_rate(n, drop, guarded, trials):
    """How often a true `drop` exits 0, on top of the examples that change either way between equal models."""
    counts = np.random.default_rng(n).multinomial(n, [CHURN / 2 + drop, CHURN / 2, 1 - CHURN - drop], trials)
    return np.mean([_exits_0(n, worse, better, guarded) for worse, better, _ in counts.tolist()])


def false_block_rate(tasks, slices, size, rate, trials, critical=("*",)):
    """How often an equal model is blocked with every guard on. It loses and gains the share `rate` of the examples."""
    rng, policy = np.random.default_rng(0), Policy(critical=critical, **GUARDS)

    def pair(task):
        draws = rng.random(slices * size).tolist()
        rows = [(draw < 1 - rate, draw >= rate, (f"s{place % slices}",)) for place, draw in enumerate(draws)]
        return Pair(*(replace(run, task=f"t{task}") for run in runs_of(rows)), policy)

    def is_blocked(pairs):
        return any(reason.level == "block" for reason in apply_rules(case_of(Evidence(pairs))))

    return np.mean([is_blocked([*map(pair, range(tasks))]) for _ in range(trials)])
