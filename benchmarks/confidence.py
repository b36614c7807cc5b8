"""How often the 95% intervals of the confidence metrics hold the true difference, in simulated populations."""

import numpy as np

from benchmarks.tools import row, table
from slmgate.records import Example
from slmgate.scorers.base import Answer, Context
from slmgate.scorers.confidence import Confidence, ConfidenceSettings
from slmgate.stats.corpus import Counts, Formula, measure

POPULATION, SAMPLES, SIZES = 30_000, 400, (100, 300, 1000)
SCORER = Confidence(ConfidenceSettings(type="confidence", threshold=0.8, bins=10), Context())
# What each candidate does to the log-odds of a calibrated baseline. Both sides give the same answers.
CANDIDATES = {
    "slightly noisy": lambda odds, noise: odds + 0.2 * noise,
    "overconfident": lambda odds, noise: odds + 0.5 + 0.2 * noise,
    "very overconfident": lambda odds, noise: 2 * odds + 1,
    "underconfident": lambda odds, noise: odds - 1.5,
}


def counts(odds, right):
    answers = (Answer("", logprobs=[logprob]) for logprob in (-np.log1p(np.exp(-odds))).tolist())
    return [SCORER.derive(Example(""), answer, float(one)).counts for answer, one in zip(answers, right, strict=True)]


def measured(formula, old, new, places):
    return measure(formula, Counts.of([old[i] for i in places], [new[i] for i in places]), by_class=False)[0]


def coverage(candidate, metric, sizes, samples=SAMPLES):
    """The true difference, and for each size the share of samples whose interval holds it."""
    draws = np.random.default_rng(0)
    odds = draws.normal(1.2, 1.5, POPULATION)
    right = draws.random(POPULATION) < 1 / (1 + np.exp(-odds))
    old, new = counts(odds, right), counts(CANDIDATES[candidate](odds, draws.normal(size=POPULATION)), right)
    whole = measured(formula := Formula(SCORER.corpus_metrics()[metric]), old, new, range(POPULATION))
    truth, shares = whole.candidate - whole.baseline, []
    for n in sizes:
        drawn = draws.integers(POPULATION, size=(samples, n)).tolist()
        found = [measured(formula, old, new, places).estimate() for places in drawn]
        shares.append(np.mean([one.lo <= truth <= one.hi for one in found]))
    return truth, shares


if __name__ == "__main__":
    table("candidate", "metric", "true difference", *(f"n = {n:,}" for n in SIZES))
    for name in CANDIDATES:
        for metric in SCORER.corpus_metrics():
            truth, shares = coverage(name, metric, SIZES)
            row(name, f"`{metric}`", f"{100 * truth:+.1f}", *(f"{share:.1%}" for share in shares))
