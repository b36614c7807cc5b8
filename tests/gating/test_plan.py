import pytest
from support import simulations as sim
from support.scores import flips, score_files

import slmgate
from slmgate.errors import UsageError


@pytest.mark.slow
def test_the_chances_are_those_of_the_real_gate(project):
    plan = slmgate.plan(sizes=[100] * 4, drop=0.05, churn=0.1)
    assert 1 - plan.chance_of_missing == pytest.approx(sim.block_rate(4, 100, 0.1, 0.05, trials=400), abs=0.06)
    assert plan.chance_of_false_block == pytest.approx(sim.block_rate(4, 100, 0.05, 0.05, trials=400), abs=0.04)


def test_the_labels_that_it_asks_for_do_detect_the_drop(project):
    (small,) = slmgate.plan(sizes=[60]).slices
    (grown,) = slmgate.plan(sizes=[60 + small.labels_to_detect]).slices
    assert small.smallest_detectable_drop > 0.1
    assert (grown.labels_to_detect, grown.chance_of_missing) == (0, pytest.approx(0.2, abs=0.04))
    assert grown.smallest_detectable_drop == pytest.approx(0.05, abs=0.005)


def test_the_advice_for_an_equal_model_is_the_plans_number(jsonl):
    files = score_files(jsonl, flips(100, 3, 3))
    (row,) = slmgate.plan(*files).slices
    assert row.churn == 0.06
    assert f"about {row.labels_to_rule_out} more labels" in slmgate.compare(*files).reasons[0].message


def test_a_suite_is_planned_before_anything_runs(team, cli, project):
    plan = cli("plan", "--task", "t", "--critical", "lang:de", "--json").json
    sizes = [(row["slice"], row["n"], row["critical"]) for row in plan["slices"]]
    assert sizes == [("overall", 240, True), ("lang:de", 120, True), ("lang:en", 120, False)]
    assert plan["assumed_rates"] and "An equally good model is blocked" in cli("plan").stdout


@pytest.mark.parametrize("wrong", [{"drop": 5}, {"sizes": [0]}, {"baseline": "old.jsonl"}, {"churn": -1}])
def test_wrong_arguments(project, wrong):
    with pytest.raises(UsageError):
        slmgate.plan(**wrong)
