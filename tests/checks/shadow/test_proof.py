import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import shadow as simulation
from slmgate.checks.shadow.proof import judge_weights, thinned
from slmgate.stats.sequential import Bet, log_wealth

GAINS = st.lists(st.sampled_from([-1.0, -0.5, 0.0, 0.0, 0.0, 1.0]), min_size=1, max_size=200)


@given(GAINS, st.floats(-0.5, 0.5))
def test_looking_at_runs_of_equal_values_misses_no_peak(values, mean):
    assert Bet(values).p(mean) == pytest.approx(np.exp(-log_wealth(values, mean).max(initial=0)))


@given(GAINS, st.randoms())
def test_a_worst_case_never_proves_more_than_the_truth(values, random):
    worst = [random.choice([value, -1.0]) for value in values]
    assert Bet(worst).p(-0.02) >= Bet(values).p(-0.02) - 1e-12


def test_thinning_counts_the_typical_input_once_and_keeps_the_shares():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(5), [10, 10, 10, 40, 100])
    assert np.bincount(units[thinned(units, rng.random(len(units)), rng.random(5))]).tolist() == [1, 1, 1, 4, 10]


def test_after_its_audit_an_input_uses_the_persons_label():
    weights = judge_weights(np.array([0, 0, 0, 1]), np.array([False, True, False, False]), 0.25)
    assert weights.tolist() == [0, 4, 1, 0]


@pytest.mark.parametrize("name", ["6% differ", "every input ten times", "a judge that favours the candidate"])
def test_the_error_rates_hold(name):
    false_pass, false_block = simulation.error_rates(simulation.SCENARIOS[name], trials=200)
    assert false_pass <= 0.025 and false_block <= 0.10


def test_few_labels_decide():
    assert simulation.costs(0.06, 0.0, trials=60)[1] <= 80
    assert simulation.costs(0.12, -0.05, trials=60)[1] <= 120
