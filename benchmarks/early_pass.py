"""How often a gate stops early, and how many examples it uses: `python -m benchmarks.early_pass [TRIALS]`.

It places the bets of `gating.early` on simulated gains, one bet to a cluster, and looks after each round.
"""

import sys

import numpy as np

from slmgate.config.policy import Policy
from slmgate.gating.budget import alpha
from slmgate.stats.sequential import PASS_ALPHA, log_wealth

EXAMPLES, ROUND, POLICY = 3_000, 32, Policy()
CASES = [
    # lost, gained, copies of each example
    (0.02, 0.05, 1),
    (0.01, 0.01, 1),
    (0.03, 0.03, 1),
    (0.02, 0.0, 1),
    (0.04, 0.02, 1),
    (0.04, 0.02, 5),
    (0.08, 0.03, 1),
    (0.18, 0.03, 1),
]


def looks():
    """The number of examples after each round but the last."""
    seen = ROUND
    while seen < EXAMPLES:
        yield seen
        seen += max(ROUND, seen // 16)


def early_stops(loss, gain, copies, trials):
    """How often the run passed early, how often it blocked early, and the median share of the examples used."""
    rng, ends, results = np.random.default_rng(0), np.array(list(looks())), []

    def first_shown(values, mean, level):
        shown = np.maximum.accumulate(log_wealth(values, mean))[ends // copies - 1] >= -np.log(level)
        return ends[shown.argmax()] if shown.any() else EXAMPLES

    for _ in range(trials):
        gains = rng.choice([-1.0, 1.0, 0.0], EXAMPLES // copies, p=[loss, gain, 1 - loss - gain])
        passed = first_shown(gains, -POLICY.max_drop, PASS_ALPHA)
        blocked = first_shown(-gains, POLICY.max_drop, alpha(POLICY, "early") / 2)
        results.append((passed < blocked, blocked < passed, min(passed, blocked) / EXAMPLES))
    passes, blocks, used = np.array(results).T
    return passes.mean(), blocks.mean(), np.median(used)


def main(trials=2_000):
    print("| lost, gained | copies | passed early | blocked early | median share used |\n|---|---|---|---|---|")
    for loss, gain, copies in CASES:
        passed, blocked, used = early_stops(loss, gain, copies, trials)
        print(f"| {loss:.0%}, {gain:.0%} | {copies} | {passed:.1%} | {blocked:.1%} | {used:.0%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
