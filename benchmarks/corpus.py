"""How often the 95% interval of a corpus metric covers the truth, and how long a large comparison takes.

Each population has 20,000 simulated examples with the answers of two models, scored by the real scorer. Its own
difference is the truth, and samples are drawn from it. `python -m benchmarks.corpus TRIALS SIZE` runs a smaller one.
"""

import json
import random
import sys
import time
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slmgate.config.policy import Policy
from slmgate.gating.comparison import Comparison
from slmgate.gating.rows import row_results
from slmgate.records import CORPUS_METRICS, Example, Identity, Manifest, Outcome, Prompting, Run, Selection
from slmgate.scorers.base import Answer, Context
from slmgate.scorers.loading import load_scorer
from slmgate.stats.corpus import Counts, Formula, measure

SIZE = 20_000
TRIALS = 400


def zipf(draws, classes, skew):
    return draws.choices(range(classes), [(rank + 1) ** -skew for rank in range(classes)])[0]


def labels(classes, skew, harm):
    """`harm(gold)` is the chance that the candidate loses an answer. It also answers one in ten afresh."""

    def draw(draws):
        def answer():
            return gold if draws.random() < 0.9 - 0.3 * gold / classes else zipf(draws, classes, skew)

        gold = zipf(draws, classes, skew)
        old = answer()
        new = 0 if draws.random() < harm(gold) else answer() if draws.random() < 0.1 else old
        return f"c{gold}", f"c{old}", f"c{new}"

    return draw


def spans(harm):
    def draw(draws):
        gold = [[f"w{n}", f"T{zipf(draws, 8, 1.5)}"] for n in range(draws.choice([0, 1, 1, 2, 3, 8]))]
        old = [span for span in gold if draws.random() < 0.9] + [["x", "T0"]] * (draws.random() < 0.15)
        new = [] if draws.random() < harm else [span for span in old if draws.random() < 0.97]
        return gold, json.dumps(old), json.dumps(new)

    return draw


def sentences(harm):
    def draw(draws):
        def word():
            return "".join(draws.choices("etaoinshrdlu", k=draws.randint(2, 7)))

        gold = [word() for _ in range(int(draws.lognormvariate(1.5, 0.7)) + 1)]
        old = [one if draws.random() < 0.7 else word() for one in gold]
        new = [] if draws.random() < harm else [one if draws.random() < 0.95 else word() for one in old]
        return " ".join(gold), " ".join(old), " ".join(new)

    return draw


CASES = {
    "5 even classes, equal models": ("label", "macro_f1", labels(5, 0, lambda _: 0)),
    "20 skewed classes, a little worse": ("label", "macro_f1", labels(20, 1.5, lambda _: 0.05)),
    "20 skewed classes, a rare one lost": ("label", "macro_f1", labels(20, 1.5, lambda gold: gold == 12)),
    "5 skewed classes, the rarest lost": ("label", "macro_f1", labels(5, 2, lambda gold: gold == 4)),
    "77 classes, the rarer half harmed": ("label", "macro_f1", labels(77, 1, lambda gold: 0.4 * (gold > 38))),
    "8 skewed types, a little worse": ("spans", "span_f1", spans(0)),
    "8 skewed types, 2% of answers empty": ("spans", "span_f1", spans(0.02)),
    "sentences, a little worse": ("chrf", "chrf", sentences(0)),
    "sentences, 2% of answers empty": ("chrf", "chrf", sentences(0.02)),
}


class Population(NamedTuple):
    formula: Formula
    examples: list[Example]
    old: list
    new: list


@lru_cache(maxsize=1)
def population(case, size):
    kind, metric, draw = CASES[case]
    draws = random.Random(0)
    rows = [draw(draws) for _ in range(size)]
    examples = [Example(str(n), "?", row[0], (f"part:{n % 5}", f"lang:{n % 4}")) for n, row in enumerate(rows)]
    scorer = load_scorer(kind, Context(examples=examples))
    old, new = ([scorer.score(e, Answer(row[side])) for e, row in zip(examples, rows, strict=True)] for side in (1, 2))
    return Population(Formula(scorer.corpus_metrics()[metric]), examples, old, new)


def coverage(case, n, trials=TRIALS, size=SIZE):
    """The share of intervals that hold the truth, and their mean width."""
    formula, _, old, new = population(case, size)

    def measured(places):
        sides = ([side[place].counts for place in places] for side in (old, new))
        return measure(formula, Counts.of(*sides), by_class=False)[0]

    whole = measured(range(size))
    truth, rng = whole.candidate - whole.baseline, np.random.default_rng(0)
    samples = (rng.integers(size, size=n) for _ in range(trials))
    intervals = [measured(places).estimate() for places in samples]
    return np.mean([one.lo <= truth <= one.hi for one in intervals]), np.mean([one.hi - one.lo for one in intervals])


def seconds_to_compare(case, size=SIZE):
    """CPU seconds for every row of the whole population, which has nine slices."""
    kind = CASES[case][0]
    _, examples, *sides = population(case, size)
    manifest = Manifest(
        model=Identity(backend="recorded", pinned="declared"),
        prompting=Prompting(),
        dataset_sha256="",
        selection=Selection("all", None, size, ""),
        scorers=[{"type": kind, CORPUS_METRICS: load_scorer(kind, Context()).corpus_metrics()}],
    )
    runs = []
    for scores in sides:
        scored = zip(examples, scores, strict=True)
        outcomes = [Outcome(e, scores={"score": s.value, **s.details}, counts={kind: s.counts}) for e, s in scored]
        runs.append(Run(id="", model="", task="", outcomes=outcomes, manifest=manifest))
    started = time.process_time()
    row_results([Comparison(*runs, Policy())])
    return time.process_time() - started


def main(trials=TRIALS, size=SIZE):
    print(f"| population | metric | n = 100 | 300 | 1,000 | CPU seconds for {size:,} |")
    print("|---|---|---|---|---|---|")
    for case, (_, metric, _) in CASES.items():
        found = [coverage(case, n, trials, size) for n in (100, 300, 1000)]
        cells = " | ".join(f"{share:.1%} (±{50 * width:.1f})" for share, width in found)
        print(f"| {case} | `{metric}` | {cells} | {seconds_to_compare(case, size):.1f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
