import numpy as np
import pytest

from benchmarks import confidence
from benchmarks.corpus import coverage
from slmgate.stats.corpus import Counts, Formula, measure


@pytest.mark.parametrize(
    ("case", "size"),
    [
        ("20 skewed classes, a rare one lost", 3000),
        ("5 skewed classes, the rarest lost", 3000),
        ("8 skewed types, 2% of answers empty", 1500),
        ("sentences, 2% of answers empty", 500),
    ],
)
@pytest.mark.slow
def test_intervals_cover_the_truth(case, size):
    assert coverage(case, 100, trials=150, size=size)[0] >= 0.93


@pytest.mark.slow
def test_the_noise_in_a_calibrated_baseline_does_not_hide_a_loss_of_calibration():
    assert confidence.coverage("overconfident", "calibration_error", [100], samples=150)[1][0] >= 0.93


def rates(old, new, clusters=None):
    sides = ([{"hits": hit, "gold": 1} for hit in side] for side in (old, new))
    return measure(Formula("hits / gold"), Counts.of(*sides), clusters, by_class=False)[0]


def test_a_plain_rate_gets_about_the_usual_interval():
    found = rates([1] * 990 + [0] * 10, [0] * 50 + [1] * 950)
    assert (found.baseline, found.candidate, found.worse, found.better) == (0.99, 0.95, 50, 10)
    assert found.estimate()[:2] == pytest.approx((-0.055, -0.025), abs=0.001)


def test_copies_in_one_cluster_add_no_evidence():
    old, new = np.ones(40), np.arange(40) > 3
    copied = rates(old.repeat(5), new.repeat(5), np.arange(200) // 5)
    assert copied._replace(n=40) == pytest.approx(rates(old, new))


@pytest.mark.parametrize(
    "text", ["", "1", "a +", "a.b", "open(a)", "a if a else b", "mean(a)", "sum(a) / b", "'a' * a"]
)
def test_a_formula_is_arithmetic_and_nothing_else(text):
    with pytest.raises(ValueError, match=r"\w"):
        Formula(text)
