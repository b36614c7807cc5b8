"""The promised error rates, on fewer trials than benchmarks/verdicts.py takes."""

import pytest
from support import gate_rates
from support import simulations as sim

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("loss", "gain"), sim.RATES)
def test_binary_intervals_cover_and_a_drop_seldom_reassures(loss, gain):
    for n in sim.SIZES[:-1]:
        covered, reassured = sim.binary_error_rates(n, loss, gain)
        assert covered >= 0.93
        assert reassured <= 0.025 or loss - gain < 0.029


@pytest.mark.parametrize("shape", sim.SHAPES)
def test_graded_intervals_cover(shape):
    for n in (50, 100):
        truth, covered, reassured = sim.graded_error_rates(n, shape, 1000)
        assert covered >= 0.93
        assert reassured <= 0.025 or truth > -0.029


def test_clustered_intervals_cover_where_plain_ones_do_not():
    with_key, without = sim.clustered_coverage(40, 10, together=1.0, trials=300)
    assert with_key >= 0.93 > without


@pytest.mark.parametrize(("tasks", "slices", "size"), [(1, 20, 60), (1, 100, 40), (12, 2, 50)])
def test_an_equal_model_is_seldom_blocked(tasks, slices, size):
    assert gate_rates.equal_model_rates(tasks, slices, size, 0.05, trials=100)[1] <= 0.10


def test_an_equal_model_is_seldom_blocked_among_77_classes():
    assert gate_rates.equal_model_rates(1, 1, 1_000, 0.03, trials=60, classes=77)[1] <= 0.10


def test_an_equal_model_with_five_critical_slices_mostly_exits_0():
    assert gate_rates.equal_model_rates(1, 5, 100, 0.03, trials=200)[0] >= 0.85


def test_the_defaults_seldom_let_a_ten_point_drop_through():
    assert all(gate_rates.exit_rates(n, 0.10, trials=500)[0] <= 0.04 for n in (20, 50, 100))


def test_a_large_drop_stops_early_and_one_within_tolerance_does_not():
    used, _, blocked = sim.early_stopping(0.18, 0.03, trials=60)
    assert (used <= 0.15, blocked) == (True, 1)
    # At the tolerance itself it may stop 1% of the time, and 4 of 100 would all but disprove that.
    assert sim.early_stopping(0.12, 0.10, trials=100)[1] < 0.04


@pytest.mark.parametrize("cause", sim.CAUSES)
def test_a_planted_cause_is_named(cause):
    assert sim.explanation_rate(cause, trials=10) >= 0.9


def test_chance_is_seldom_named():
    assert sim.explanation_rate("none", trials=30) <= 0.1
