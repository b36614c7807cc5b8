"""How often whole decisions are wrong under the defaults, for the tests (few trials) and the benchmark (many)."""

from collections import Counter
from functools import cache

import numpy as np
from msgspec.structs import replace
from support.scores import decided, flips, runs_of

from slmgate.checks.registry import all_checks
from slmgate.config.policy import Policy
from slmgate.config.spec import Config
from slmgate.gating.comparison import Comparison
from slmgate.gating.decide import Checklist
from slmgate.gating.scope import Release, scope_seen
from slmgate.records import Example

CHURN = 0.06
EXITS = {"pass": 0, "warn": 0, "block": 1, "inconclusive": 3}


@cache
def _exit(n, worse, better):
    return EXITS[decided(flips(n, worse, better)).decision]


def exit_rates(n, drop, trials):
    """How often a true `drop` gives each exit status, on top of the examples that change between equal models."""
    counts = np.random.default_rng(n).multinomial(n, [CHURN / 2 + drop, CHURN / 2, 1 - CHURN - drop], trials)
    return _shares(_exit(n, worse, better) for worse, better, _ in counts.tolist())


def equal_model_rates(tasks, slices, size, rate, trials, critical=("*",), classes=0):
    """How often an equal model gets each exit status. It loses and gains the share `rate` of the examples."""
    rng, policy = np.random.default_rng(0), Policy(critical=critical)
    examples = [
        Example(f"e{place}", expected=f"c{place % classes}" if classes else None, slices=(f"s{place % slices}",))
        for place in range(slices * size)
    ]

    def comparison(task):
        rows = [(draw < 1 - rate, draw >= rate) for draw in rng.random(len(examples)).tolist()]
        return Comparison(*(replace(run, task=f"t{task}") for run in runs_of(rows, examples)), policy)

    def trial():
        comparisons = [*map(comparison, range(tasks))]
        return Checklist(all_checks(), Release(Config(), [*map(scope_seen, comparisons)])).ruling_on(comparisons)

    return _shares(EXITS[trial()] for _ in range(trials))


def _shares(statuses):
    counts = Counter(statuses)
    return {status: counts[status] / counts.total() for status in (0, 1, 3)}
