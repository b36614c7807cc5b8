import json

import numpy as np
import pytest

import slmgate
from slmgate.errors import DataError
from slmgate.scorers.judge.agreement import accord, corrected_pass_rate


def rows(*groups):
    """Each group is a count, then the human label and the verdicts."""
    labels = [
        dict(zip(("human", "judge", "judge_swapped"), group, strict=False)) for n, *group in groups for _ in range(n)
    ]
    return [{"id": number, **row} for number, row in enumerate(labels)]


@pytest.mark.parametrize(("name", "published"), [("GPT-4", (95, 96, 95)), ("ChatGPT", (80, 83, 71))])
def test_llmbar_gives_the_published_figures(shared, jsonl, cli, name, published):
    items = json.loads((shared / "data" / "llmbar" / f"natural-{name}.json").read_text())
    winners = [[item["results"][0][f"swap = {swap}"]["winner"] for swap in (False, True)] for item in items]
    jsonl("labels.jsonl", rows(*((1, item["label"], *both) for item, both in zip(items, winners, strict=True))))
    found = cli("judge", "calibrate", "labels.jsonl", "--json").json
    assert (found["right"], found["swapped"]["right"], found["consistent"]["count"]) == published
    assert (found["n"], found["agreement"], found["order_consistency"]) == (100, published[0] / 100, published[2] / 100)
    assert (found["position_bias"]["lo"] > 0.5) == (name == "ChatGPT")


def test_kappa_of_a_table_worked_by_hand(jsonl, cli, project):
    """Agreement is 0.7 and chance 0.5. People and judge spell their labels differently."""
    jsonl("labels.jsonl", rows((20, "Yes", True), (5, "yes.", 0), (10, "ｎｏ", 1.0), (15, "NO ", "fail"), (2, "", 1)))
    found = cli("judge", "calibrate", "labels.jsonl", "--json").json
    assert (found["n"], found["agreement"], found["kappa"], found["order_consistency"]) == (50, 0.7, 0.4, None)
    assert found["confusion"] == {"pass": {"pass": 20, "fail": 5}, "fail": {"pass": 10, "fail": 15}}
    assert found["unlabelled"] == 2
    assert "35 of 50, 70.0%" in cli("judge", "calibrate", "labels.jsonl").stdout
    assert [path.name for path in project.iterdir()] == ["labels.jsonl"]


def test_an_unreadable_verdict_counts_against_the_judge(jsonl):
    found = slmgate.judge_calibrate(jsonl("l.jsonl", rows((4, "A", "A", "A"), (4, "B", 2, 2), (2, "A", None, "?"))))
    assert (found.agreement, found.order_consistency, found.unreadable) == (0.8, 0.8, 2)


def test_grades_are_compared_as_they_are(jsonl):
    found = slmgate.judge_calibrate(jsonl("l.jsonl", rows((3, 1, "1"), (3, 2, 2), (2, 5, 4))))
    assert (found.mode, found.agreement, list(found.confusion)) == (None, 0.75, ["1", "2", "5"])


def test_kappa_is_undefined_with_one_label(jsonl):
    assert slmgate.judge_calibrate(jsonl("l.jsonl", rows((5, "pass", "pass")))).kappa is None


def test_bias_to_length(jsonl):
    pairs = [
        {**row, "output_a": "short", "output_b": "much longer"} for row in rows((9, *"ABB"), (1, *"BAA"), (9, *"BBB"))
    ]
    bias = slmgate.judge_calibrate(jsonl("pairs.jsonl", pairs)).length_bias
    assert (bias.count, bias.n) == (9, 10)
    singles = [{**row, "output": "x" * row["id"]} for row in rows((14, "fail", "fail"), (6, "fail", "pass"))]
    bias = slmgate.judge_calibrate(jsonl("singles.jsonl", singles)).length_bias
    assert (bias.count, bias.n) == (6, 6)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{"id": 1, "label": "A", "judge": "A"}], "column `human`"),
        ([{"id": 1, "human": "A"}], "--judge"),
        (rows((1, "A", "A")) * 2, "line 2: the id '0' is on line 1 too"),
        (rows((1, "ok", "A"), (1, "poor", "B")), "same labels"),
    ],
)
def test_files_that_cannot_calibrate(jsonl, labels, message):
    with pytest.raises(DataError, match=message):
        slmgate.judge_calibrate(jsonl("labels.jsonl", labels))


def test_the_intervals_cover_the_truth():
    """A judge that is right 90% of the time, on answers of which half pass: its kappa is 0.8."""
    random, kappas, rates = np.random.default_rng(1), 0, 0
    cells = [("pass", "pass"), ("pass", "fail"), ("fail", "pass"), ("fail", "fail")]
    for _ in range(400):
        found = accord(cells[index] for index in random.choice(4, 100, p=[0.45, 0.05, 0.05, 0.45]))
        kappas += found.kappa_lo <= 0.8 <= found.kappa_hi
        _, lo, hi = corrected_pass_rate(random.binomial(200, 0.7 * 0.9 + 0.3 * 0.1), 200, found.confusion)
        rates += lo <= 0.7 <= hi
    assert 0.92 <= kappas / 400 <= 0.99
    assert 0.92 <= rates / 400 <= 0.99
