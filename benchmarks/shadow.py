"""The error rates of a shadow and the labels that it asks for, by simulation: `python -m benchmarks.shadow [TRIALS]`.

A trial passes if its test ever does, so this is the rate for someone who looks after every label.
"""

import sys
from statistics import median

import numpy as np

from slmgate.checks.shadow.proof import judge_weights, span_of, thinned
from slmgate.config.policy import Policy
from slmgate.gating.budget import alpha
from slmgate.gating.sequential import Proof
from slmgate.stats.power import examples_to_rule_out
from slmgate.stats.sequential import PASS_ALPHA, Bet, log_wealth

MAX_DROP, ROWS = 0.02, 6_000
SLICES, AUDIT = 6, 0.25


def gains(rng, rows, differ, delta):
    """Every disagreement is a win or a loss, which is the hardest case for its share."""
    draws = rng.random(rows)
    return (draws < (differ + delta) / 2) * 1.0 - (draws > 1 - (differ - delta) / 2)


def passes(worst, span=1.0):
    return Bet(worst, -span).p(-MAX_DROP) <= PASS_ALPHA


def blocks(best, span=1.0, others=None):
    proof = Proof(
        best,
        best,
        np.zeros(len(best), bool),
        MAX_DROP,
        alpha(Policy(), "rows", others) if others else alpha(Policy(), "tasks"),
        span,
    )
    return proof.verdict(complete=True) == "block"


def errs(values, delta, span=1.0):
    """Whether a candidate at the tolerance passes, or an equal one is blocked."""
    return passes(values, span) if delta else blocks(values, span)


def plain(differ, rows=ROWS):
    def trial(rng, delta):
        return errs(gains(rng, rows, differ, delta), delta)

    return trial


def with_slices(rng, delta):
    """One critical slice has the drop. The others are equal, so they do not hold the pass back for long."""
    slices = [gains(rng, ROWS // SLICES, 0.06, delta * (place == 0)) for place in range(SLICES)]
    overall = np.array(slices).T.ravel()
    if delta:
        return all(map(passes, [*slices, overall]))
    return blocks(overall) or any(blocks(values, others=SLICES) for values in slices)


def zipf_traffic(rng, differ, delta, size=3_000):
    """Rows from inputs with Zipf's weights, the top one at 11%. The weighted mean gain is exactly `delta`."""
    weights = 1 / np.arange(1, size + 1)
    weights /= weights.sum()
    values = gains(rng, size, differ, delta)
    for place in rng.permutation(size):
        if abs(excess := weights @ values - delta) < 1e-12:
            break
        values[place] = np.clip(values[place] - excess / weights[place], -1, 1)
    inputs = np.searchsorted(weights.cumsum(), rng.random(ROWS)).clip(max=size - 1)
    return visited(rng, inputs), values


def visited(rng, inputs):
    return rng.permutation(inputs[thinned(inputs, rng.random(len(inputs)), rng.random(inputs.max() + 1))])


def with_repeats(rng, delta):
    inputs, values = zipf_traffic(rng, 0.06, delta)
    return errs(values[inputs], delta)


def with_copies(rng, delta):
    values = gains(rng, 1_000, 0.06, delta)[visited(rng, np.repeat(np.arange(1_000), 10))]
    return errs(values, delta)


def with_skips(rng, delta):
    """Half of the losses are skipped or fail, and none of the wins."""
    values = gains(rng, ROWS, 0.06, delta)
    unknown = (values < 0) & (rng.random(ROWS) < 0.5)
    return errs(np.where(unknown, -1 if delta else 1, values), delta)


def with_judge(repeats, favour=1):
    """On half of the disagreements, the judge names its favourite whatever the truth is."""

    def trial(rng, delta):
        inputs, true = zipf_traffic(rng, 0.14, delta) if repeats else (np.arange(ROWS), gains(rng, ROWS, 0.14, delta))
        predicted = np.where((true != 0) & (rng.random(len(true)) < 0.5), favour, true)[inputs]
        weights = judge_weights(inputs, rng.random(len(inputs)) < AUDIT, AUDIT)
        estimates = predicted + weights * (true[inputs] - predicted)
        return errs(estimates, delta, span_of(AUDIT))

    return trial


def growing_log(rng, delta):
    """The log starts at 500 rows and doubles whenever it runs out. It must pass both shuffled and as it arrived."""
    values, places = gains(rng, 8_000, 0.06, delta), rng.random(8_000)
    for rows in 500 * 2 ** np.arange(5):
        ordered = values[np.argsort(places[:rows])]
        if any(verdicts := (passes(ordered) and passes(values[:rows]), blocks(ordered))):
            break
    return verdicts[0 if delta else 1]


SCENARIOS = {
    "2% differ": plain(0.02),
    "6% differ": plain(0.06),
    "30% differ": plain(0.30),
    "a log of only 500 rows": plain(0.14, 500),
    "six critical slices": with_slices,
    "Zipf repeats": with_repeats,
    "every input ten times": with_copies,
    "half of the losses skipped": with_skips,
    "a judge that favours the candidate": with_judge(repeats=False),
    "the same judge, with Zipf repeats": with_judge(repeats=True),
    "a judge that favours the baseline": with_judge(repeats=False, favour=-1),
    "a log that doubles until it decides": growing_log,
}


def error_rates(scenario, trials, seed=0):
    """How often a candidate at the tolerance passes, and how often an equal one is blocked."""
    rng = np.random.default_rng(seed)
    false_passes = sum(scenario(rng, -MAX_DROP) for _ in range(trials))
    return false_passes / trials, sum(scenario(rng, 0.0) for _ in range(trials)) / trials


def costs(differ, delta, trials, seed=0):
    """The medians of the inputs visited and of the labels asked, up to the first verdict."""
    rng, visits, labels = np.random.default_rng(seed), [], []
    for _ in range(trials):
        values = gains(rng, 4_000, differ, delta)
        passed = log_wealth(values, -MAX_DROP) >= -np.log(PASS_ALPHA)
        decided = passed | (log_wealth(-values, MAX_DROP) >= -np.log(alpha(Policy(), "tasks")))
        visits.append(decided.argmax() + 1 if decided.any() else len(values))
        labels.append(np.count_nonzero(values[: visits[-1]]))
    return median(visits), median(labels)


def main(trials=2_000):
    print("| traffic | at the tolerance: passed | equal: blocked |\n|---|---|---|")
    for name, scenario in SCENARIOS.items():
        print("| {} | {:.1%} | {:.1%} |".format(name, *error_rates(scenario, trials)), flush=True)
    print("\n| change | differ | labels: shadow | labels: random, same test | labels: random, fixed size |")
    print("|---|---|---|---|---|")
    for differ, delta in [(0.02, 0), (0.06, 0), (0.14, 0), (0.10, 0.03), (0.12, -0.05)]:
        visits, labels = costs(differ, delta, trials // 4)
        fixed = "" if delta else f"{examples_to_rule_out(MAX_DROP, differ):,}"
        print(f"| {delta * 100:+.0f} points | {differ:.0%} | {labels:.0f} | {visits:,.0f} | {fixed} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
