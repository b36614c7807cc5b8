"""Error rates of the gate's statistics, for the tests (few trials) and the benchmark (many)."""

import random
import string
from functools import cache

import numpy as np
from scipy.stats import binom, norm
from support.scores import runs_of

from slmgate.checks.drop import blocks
from slmgate.config.policy import Policy
from slmgate.gating.comparison import Comparison
from slmgate.gating.early import Sample
from slmgate.gating.evidence import corrected
from slmgate.gating.groups import find_group
from slmgate.gating.rows import row_results, verdict
from slmgate.records import Example
from slmgate.stats.intervals import tango
from slmgate.stats.paired import estimate, percentiles, resampled_sums

SIZES = (50, 100, 160, 300, 1200)
RATES = ((0.01, 0), (0.03, 0), (0.04, 0.01), (0.05, 0.05), (0.08, 0.05), (0.12, 0.02), (0.28, 0.25))
REASSURING = ("no-significant-change", "improved")

_GRID = np.linspace(-1, 1, 2001)


def _shape(*parts):
    """A distribution of differences on a fine grid, from (weight, value) and (weight, centre, spread)."""
    mass = [norm.pdf(_GRID, *part[1:]) if len(part) == 3 else np.isclose(_GRID, part[1], atol=4e-4) for part in parts]
    return sum(part[0] * own / own.sum() for part, own in zip(parts, mass, strict=True))


SHAPES = {
    "small noise, 1% total losses": _shape((0.99, 0, 0.02), (0.01, -1)),
    "small noise, 3% total losses": _shape((0.97, 0, 0.02), (0.03, -1)),
    "five-step rubric": _shape((0.56, 0), (0.18, -0.25), (0.14, 0.25), (0.08, -0.5), (0.04, 0.5)),
    "token F1, 30% of answers move": _shape((0.7, 0), (0.3, -0.1, 0.25)),
    "wide noise, no drop": _shape((1, 0, 0.35)),
}


def binary_error_rates(n, loss, gain):
    """Exactly, over every count of losses and gains: the coverage, and how often the verdict reassures."""
    covered = reassured = 0.0
    for worse in np.flatnonzero(binom.pmf(range(n + 1), n, loss) > 1e-9):
        chances = binom.pmf(worse, n, loss) * binom.pmf(range(n - worse + 1), n - worse, gain / (1 - loss))
        for better in np.flatnonzero(chances > 1e-9):
            lo, hi = tango(int(worse), int(better), n)
            covered += chances[better] * (lo <= gain - loss <= hi)
            reassured += chances[better] * (verdict(n, (worse - better) / n, lo, hi, 0.02, 50) in REASSURING)
    return covered, reassured


@cache
def _resampling(n):
    """Resampling is linear in the values, so under one seed it is a matrix, and many trials are one product."""
    return np.array([resampled_sums(unit, 0) for unit in np.eye(n)])


def graded_error_rates(n, shape, trials):
    """The true difference, the coverage, and how often the verdict reassures."""
    rng, truth = np.random.default_rng(n), float(SHAPES[shape] @ _GRID)
    covered = reassured = 0
    for _ in range(trials // 500):
        samples = rng.choice(_GRID, (500, n), p=SHAPES[shape])
        padded = np.sort(np.hstack([samples, np.tile([-1, 1], (500, 1))]))
        found = [percentiles(means) for means in padded @ _resampling(n + 2) / (n + 2)]
        assert np.allclose(found[0][:2], estimate(samples[0], "padded")[:2])
        for sample, (lo, hi, *_) in zip(samples, found, strict=True):
            covered += lo <= truth <= hi
            reassured += verdict(n, -sample.mean(), lo, hi, 0.02, 50) in REASSURING
    return truth, covered / trials, reassured / trials


def clustered_coverage(clusters, size, together, trials):
    """A 5-point drop, of which the share `together` takes whole clusters. The coverage with and without the key."""
    rng, members = np.random.default_rng(0), np.repeat(np.arange(clusters), size)
    truth = -(1 - (1 - 0.05 * together) * (1 - 0.05 * (1 - together)))
    covered = np.zeros(2)
    for _ in range(trials):
        lost = (rng.random(clusters) < 0.05 * together)[members] | (rng.random(len(members)) < 0.05 * (1 - together))
        found = [estimate(-lost.astype(float), "tango", clusters=key) for key in (members, None)]
        covered += [interval.lo <= truth <= interval.hi for interval in found]
    return covered / trials


def _sliced_pair(rng, slices, size, loss, gain):
    draws = rng.random(slices * size).tolist()
    rows = [(draw < 1 - gain, draw >= loss, (f"s{place % slices}",)) for place, draw in enumerate(draws)]
    return Comparison(*runs_of(rows), Policy(critical=("*",)))


def _blocks(pair):
    return any(map(blocks, corrected(row_results([pair]))))


def block_rate(slices, size, loss, gain, trials):
    rng = np.random.default_rng(0)
    return np.mean([_blocks(_sliced_pair(rng, slices, size, loss, gain)) for _ in range(trials)])


def _first_block(pair):
    """After how many examples the sequential test blocks, or None."""
    sample, seen = Sample("t", [one.example for one in pair.baseline.outcomes], [], pair.policy), 0
    while clusters := sample.wanted(32, may_pass=False):
        places = sample.members(clusters)
        sample.observe(
            clusters, *([run.outcomes[place] for place in places] for run in (pair.baseline, pair.candidate))
        )
        seen += len(places)
    return seen if sample.watch().blocked else None


def early_stopping(loss, gain, trials):
    """On 1,200 examples in six critical slices, seen in rounds as a gate does.

    The median share of examples used, how often it stopped early, and how often it blocked in all.
    """
    rng = np.random.default_rng(0)
    used, early, blocked = [], 0, 0
    for _ in range(trials):
        pair = _sliced_pair(rng, 6, 200, loss, gain)
        stop = _first_block(pair)
        used.append((stop or 1200) / 1200)
        early += bool(stop)
        blocked += bool(stop) or _blocks(pair)
    return np.median(used), early / trials, blocked / trials


_WORDS = ["".join(random.Random(seed).choices(string.ascii_lowercase, k=3 + seed % 6)) for seed in range(300)]

CAUSES = {
    "a long field": (lambda e: len(e.expected["order_id"]) > 12, "an order_id longer than"),
    "a field's value": (lambda e: e.expected["currency"] == "CHF", "a currency of 'CHF'"),
    "a large amount": (lambda e: e.expected["total"] > 800, "a total above"),
    "a long input": (lambda e: len(e.input) > 260, "an input longer than"),
    "a word": (lambda e: "refund" in e.input, "the word 'refund'"),
    "a script": (lambda e: not e.input.isascii(), "Cyrillic"),
    "digits": (lambda e: any(map(str.isdigit, e.input)), "digits"),
}


def ticket(rng, number):
    words = rng.choices(_WORDS, k=rng.randint(5, 45))
    words += ["refund"] * (rng.random() < 0.2) + [str(rng.randint(1, 9999))] * (rng.random() < 0.2)
    words += ["".join(rng.choices("абвгдежзик", k=5))] * (rng.random() < 0.2)
    expected = {
        "order_id": "".join(rng.choices(string.ascii_uppercase, k=rng.randint(5, 14))),
        "currency": rng.choice(["USD", "EUR", "GBP", "CHF", "JPY"]),
        "total": rng.randint(1, 1000),
    }
    return Example(f"t{number}", " ".join(words), expected, (rng.choice(["tier:free", "tier:paid"]),))


def explanation_rate(cause, trials):
    """Of 400 tickets, a planted fifth is lost 35% of the time and the rest 1%; with no cause, all are 8%.

    How often the cause is named or, with none, anything is.
    """
    rng, named = random.Random(0), 0
    holds, words = CAUSES.get(cause, (None, ""))
    for _ in range(trials):
        examples = [ticket(rng, number) for number in range(400)]
        lost = [rng.random() < (0.08 if holds is None else 0.35 if holds(e) else 0.01) for e in examples]
        group = find_group(examples, lost)
        named += bool(group) and words in group.description
    return named / trials
