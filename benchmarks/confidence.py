"""How often the 95% intervals of the confidence metrics hold the true difference, in simulated populations."""

import numpy as np

from benchmarks.tools import row, table
from slmgate.records import Example
from slmgate.scorers.base import Answer, Context
from slmgate.scorers.confidence import Confidence, ConfidenceSettings
from slmgate.stats.corpus import Counts, Formula, measure

POPULATION, SAMPLES, SIZES = 30_000, 200, (100, 300, 1000)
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


if __name__ == "__main__":
    draws = np.random.default_rng(0)
    odds = draws.normal(1.2, 1.5, POPULATION)
    right = draws.random(POPULATION) < 1 / (1 + np.exp(-odds))
    old = counts(odds, right)
    table("candidate", "metric", "true difference", *(f"n = {n:,}" for n in SIZES))
    for name, change in CANDIDATES.items():
        new = counts(change(odds, draws.normal(size=POPULATION)), right)
        for metric, text in SCORER.corpus_metrics().items():
            whole = measured(formula := Formula(text), old, new, range(POPULATION))
            truth, cells = whole.candidate - whole.baseline, []
            for n in SIZES:
                samples = draws.integers(POPULATION, size=(SAMPLES, n)).tolist()
                found = [measured(formula, old, new, places).estimate() for places in samples]
                cells.append(f"{np.mean([one.lo <= truth <= one.hi for one in found]):.1%}")
            row(name, f"`{metric}`", f"{100 * truth:+.1f}", *cells)
