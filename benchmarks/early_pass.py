"""How often a gate passes early, and how many examples it uses: `python -m benchmarks.early_pass [TRIALS]`.

It places the bets of `gating.early` on simulated gains, one bet to a cluster, and looks after each round.
"""

import sys

import numpy as np

from slmgate.stats.sequential import PASS_ALPHA, log_wealth

EXAMPLES, MAX_DROP, ROUND = 3_000, 0.02, 32
CASES = [
    (0.0, 0.0, 1),
    (0.01, 0.01, 1),
    (0.03, 0.03, 1),
    (0.02, 0.05, 1),
    (0.02, 0.0, 1),
    (0.04, 0.02, 1),
    (0.04, 0.02, 5),
]


def early_passing(loss, gain, copies, trials):
    """The median share of the examples that was used, and how often the run passed before its end."""
    rng, looks = np.random.default_rng(0), [ROUND]
    while looks[-1] < EXAMPLES:
        looks.append(looks[-1] + max(ROUND, looks[-1] // 16))
    looks, used = np.array(looks[:-1]), []
    for _ in range(trials):
        gains = rng.choice([-1.0, 1.0, 0.0], EXAMPLES // copies, p=[loss, gain, 1 - loss - gain])
        proved = np.maximum.accumulate(log_wealth(gains, -MAX_DROP))[looks // copies - 1] >= -np.log(PASS_ALPHA)
        used.append(looks[proved.argmax()] if proved.any() else EXAMPLES)
    return np.median(used) / EXAMPLES, np.mean(np.array(used) < EXAMPLES)


def main(trials=2_000):
    print("| lost, gained | copies of each | passed early | median share of the examples used |\n|---|---|---|---|")
    for loss, gain, copies in CASES:
        used, passed = early_passing(loss, gain, copies, trials)
        print(f"| {loss:.0%}, {gain:.0%} | {copies} | {passed:.1%} | {used:.0%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
