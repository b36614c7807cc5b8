import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from slmgate.stats.intervals import tango, wilson
from slmgate.stats.paired import design_effect, estimate, resampled_sums
from slmgate.stats.power import examples_to_rule_out
from slmgate.stats.significance import benjamini_hochberg, holm, log_enrichment_p, mcnemar, sign_test

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
counts = st.tuples(*[st.integers(0, 400)] * 3).filter(sum).map(lambda c: (c[0], c[1], sum(c)))
graded = st.lists(st.integers(-100, 100), min_size=1, max_size=300).map(lambda values: np.array(values) / 100)
p_values = st.lists(st.floats(0, 1), min_size=1, max_size=30)


@pytest.mark.parametrize(
    ("worse", "better", "n", "interval", "places"),
    [(8, 1, 160, (-0.0903, -0.0090), 4), (0, 0, 50, (-0.0713, 0.0713), 4), (7, 1, 21, (-0.517, -0.026), 3)],
)
def test_known_tango_intervals(worse, better, n, interval, places):
    assert tuple(round(bound, places) for bound in tango(worse, better, n)) == interval


def test_identical_outputs_need_189_examples_to_rule_out_two_points():
    assert examples_to_rule_out(0.02, churn=0) == 189
    assert examples_to_rule_out(0, churn=0) is None


@seeded
@given(counts)
def test_tango_holds_the_estimate_has_width_and_mirrors(case):
    worse, better, n = case
    lo, hi = tango(worse, better, n)
    assert -1 <= lo <= (better - worse) / n <= hi <= 1
    assert hi > lo
    assert tango(better, worse, n) == pytest.approx((-hi, -lo))


@seeded
@given(counts)
def test_tango_narrows_with_more_of_the_same(case):
    (lo, hi), (lo4, hi4) = tango(*case), tango(*(4 * count for count in case))
    assert hi4 - lo4 < hi - lo


@seeded
@given(counts)
def test_exact_tests_and_wilson_agree_with_scipy(case):
    worse, better, n = case
    assert wilson(worse, n) == pytest.approx(tuple(stats.binomtest(worse, n).proportion_ci(method="wilson")))
    assert sign_test(worse, better) == pytest.approx(stats.binom.sf(worse - 1, worse + better, 0.5))
    if worse + better:
        assert mcnemar(worse, better) == pytest.approx(stats.binomtest(worse, worse + better).pvalue)


def test_the_sign_test_holds_for_very_many_changes():
    assert sign_test(100_500, 100_000) == pytest.approx(stats.binom.sf(100_499, 200_500, 0.5))


@pytest.mark.parametrize("case", [(31, 80, 33, 400), (5, 5, 5, 9), (20, 100, 60, 400)])
def test_enrichment_is_fishers_test(case):
    hits, size, marked, total = case
    assert log_enrichment_p(*case) == pytest.approx(stats.hypergeom.logsf(hits - 1, total, marked, size))


@seeded
@given(p_values)
def test_corrections(p):
    assert benjamini_hochberg(p) == pytest.approx(stats.false_discovery_control(p))
    assert np.all(holm(p) >= benjamini_hochberg(p) - 1e-12)
    assert min(holm(p)) == pytest.approx(min(1, min(p) * len(p)))


def test_holm_steps_down():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@seeded
@given(graded, st.sampled_from(["padded", "bootstrap", "tango"]))
def test_an_estimate_ignores_order_and_agrees_with_its_p_value(differences, method):
    differences = np.sign(differences) if method == "tango" else differences
    found = estimate(differences, method)
    assert found == estimate(differences[::-1], method)
    assert (found.hi < 0) == (found.p_drop < 0.025)
    assert (found.lo > 0) == (found.p_gain < 0.025)
    assert found.hi > found.lo or method == "bootstrap"


def test_only_the_plain_bootstrap_can_have_no_width():
    assert estimate(np.zeros(50), "bootstrap")[:2] == (0, 0)
    assert estimate(np.zeros(50), "padded").lo < -0.02


@pytest.mark.parametrize("n", [60, 700])
def test_resampling_agrees_with_scipy(n):
    values = np.random.default_rng(n).exponential(size=n)
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=0)
    ours = np.quantile(resampled_sums(values, seed=0) / n, [0.025, 0.975])
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.15 * theirs.standard_error)
    assert not np.array_equal(resampled_sums(values, 0), resampled_sums(values, 1))


def test_the_normal_interval_takes_over_smoothly():
    values = np.random.default_rng(0).normal(-0.01, 0.2, 2000)
    assert estimate(values, "padded")[:2] == pytest.approx(estimate(values[:-1], "padded")[:2], abs=6e-4)


@pytest.mark.parametrize("method", ["tango", "padded", "bootstrap"])
def test_losses_in_one_cluster_prove_less_than_losses_in_many(method):
    clusters = np.repeat(np.arange(40), 20)
    together, apart = -(clusters == 0).astype(float), -(np.arange(800) % 40 == 0).astype(float)
    assert estimate(together, method).hi < 0 <= estimate(together, method, clusters=clusters).hi
    assert estimate(apart, method, clusters=clusters).hi < 0


def test_the_design_effect_lies_between_one_and_the_cluster_size():
    assert design_effect(np.linspace(-1, 1, 30), np.arange(30)) == 1
    assert design_effect(np.zeros(30), np.arange(30) // 10) == 10
    assert design_effect(np.linspace(-1, 1, 30), np.zeros(30, int)) == 30
