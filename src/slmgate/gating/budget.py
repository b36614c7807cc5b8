"""The error budget: how `max_false_block` is split, so that it bounds all guards together.

Each guard has a fixed share, whether or not the others are in use. So adding one never weakens another.
"""

from collections.abc import Sequence
from typing import Literal

from slmgate.config.policy import Policy
from slmgate.records import OVERALL, SCORE
from slmgate.stats.significance import holm

Guard = Literal["tasks", "rows", "floors", "collapse", "pooled", "early", "context", "drift", "canary"]
SHARES: dict[Guard, float] = {
    "tasks": 0.25,
    "rows": 0.59,  # One of six critical slices then blocks at 8 examples lost and 1 gained.
    "context": 0.04,
    "early": 0.04,
    "collapse": 0.03,
    "pooled": 0.02,
    "floors": 0.01,
    "drift": 0.01,
    "canary": 0.01,
}


def guard_of(metric: str, slice: str) -> Guard:
    """The guard that a critical row with this `metric` and `slice` belongs to."""
    return "tasks" if (metric, slice) == (SCORE, OVERALL) else "rows"


def alpha(policy: Policy, guard: Guard, rows: int = 1) -> float:
    """The chance of a false block that `policy` allows for each of a `guard`'s `rows`."""
    if policy.max_false_block == 1:
        return 1.0
    return policy.max_false_block * SHARES[guard] / max(rows, 1)


def survivors(guard: Guard, tests: Sequence[tuple[Policy, float]]) -> list[bool]:
    """Whether each of a `guard`'s `tests`, a policy and a p-value, is significant after Holm's correction."""
    adjusted = holm([p for _, p in tests])
    return [bool(p <= alpha(policy, guard)) for (policy, _), p in zip(tests, adjusted, strict=True)]
