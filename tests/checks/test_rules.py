import itertools

import pytest
from support.scores import decided, flips, row_of, rules, runs_of

from slmgate.config.policy import Policy, Tolerance
from slmgate.errors import DataError
from slmgate.gating.decide import ruling as ruling_of
from slmgate.gating.rows import paired_row, rank
from slmgate.records import Example
from slmgate.results.decision import Reason


@pytest.mark.parametrize(
    ("rows", "verdict", "ruling", "fired"),
    [
        (flips(49), "underpowered", "warn", {"underpowered"}),
        (flips(200, 0, 9), "improved", "pass", set()),
        (flips(160, 8, 1), "regressed", "block", {"critical-regression"}),
        (flips(1000, 20), "minor-regression", "warn", {"regression"}),
        (flips(1000, 21), "regressed", "block", {"critical-regression"}),
        (flips(100, 3, 2), "possible-regression", "warn", {"regression"}),
        (flips(188), "possible-regression", "pass", set()),
        (flips(189), "no-significant-change", "pass", set()),
        (flips(49, 12), "underpowered", "block", {"collapse"}),
        (flips(21, 7, 1), "underpowered", "inconclusive", {"underpowered", "unproven"}),
        (flips(200, both=0), "no-significant-change", "inconclusive", {"no-signal"}),
    ],
)
def test_verdicts_and_what_follows(rows, verdict, ruling, fired):
    decision = decided(rows)
    assert (row_of(decision).verdict, decision.decision, rules(decision)) == (verdict, ruling, fired)


def test_a_critical_slice_in_two_spellings_warns():
    rows = flips(200, 0, 0, ["lang:de"]) + flips(5, 0, 0, ["lang:DE"])
    assert (rules(decided(rows, critical=("lang:de",))), rules(decided(rows))) == ({"slice-spelling"}, set())


def test_one_critical_slice_blocks_a_model_that_is_better_overall():
    rows = flips(160, 8, 1, ["lang:de"]) + [row for n in range(5) for row in flips(208, 0, 0, [f"lang:{n}"])]
    rows = rows[:-30] + flips(30, 0, 30, ["lang:4"])
    decision = decided(rows, critical=("lang:*",))
    german = row_of(decision, "lang:de")
    assert (row_of(decision).n, row_of(decision).verdict) == (1200, "improved")
    assert [(r.rule, r.slice) for r in decision.reasons if r.level == "block"] == [("critical-regression", "lang:de")]
    assert (round(german.p, 4), german.mcnemar_p, german.marginal) == (0.0098, pytest.approx(20 / 512), False)
    assert {change.id for change in decision.changed if "lang:de" in change.slices} == {f"e{n}" for n in range(9)}
    assert decided(rows).decision == "warn"


def test_a_row_that_does_not_survive_holm_is_marginal_and_open():
    rows = flips(160, 8, 1, ["de"]) + [row for n in range(19) for row in flips(60, 1, 2, [f"s{n}"])]
    corrected = decided(rows, critical=("*",))
    assert (corrected.decision, row_of(corrected, "de").marginal) == ("inconclusive", True)
    assert decided(rows, critical=("*",), max_false_block=1).decision == "block"


def test_a_clear_graded_drop_survives_holm_over_very_many_rows():
    rows = [(0.9, 0.2, ["bad"])] * 60 + [(0.5, 0.6, [f"s{n}"]) for n in range(1100)]
    assert not row_of(decided(rows, critical=("*",)), "bad").marginal


def test_other_rows_get_a_false_discovery_correction():
    quiet = [row for n in range(19) for row in flips(60, 1, 1, [f"s{n}"])]
    assert row_of(decided(flips(160, 8, 1, ["de"]) + quiet), "de").marginal
    assert not row_of(decided(flips(160, 30, 1, ["de"]) + quiet), "de").marginal


def test_a_slice_has_its_own_bounds():
    rows = flips(160, 8, 1, ["a:1"]) + flips(30, 0, 0, ["a:2"]) + flips(800, 0, 20)
    slices = {"a:1": Tolerance(max_drop=0.05), "a:*": Tolerance(max_drop=0.0, min_slice=20)}
    decision = decided(rows, critical=("a:*",), slices=slices)
    assert [row_of(decision, name).verdict for name in ("a:1", "a:2")] == ["minor-regression", "possible-regression"]


def test_brackets_in_a_slice_name_are_no_pattern():
    assert row_of(decided(flips(60, slices=["len:[0,9]"]), critical=("len:[0,9]",)), "len:[0,9]").critical


def test_thin_evidence_tells_the_labels_it_lacks_and_strict_makes_it_inconclusive():
    assert "about 89 more labels" in decided(flips(100)).reasons[0].message
    assert "needs 29 more labels" in decided(flips(21), max_unproven_drop=None).reasons[0].message
    assert rules(decided(flips(100), strict=True), "inconclusive") == {"unproven"}
    assert decided(flips(189), strict=True).decision == "pass"


def with_metric(rows, name):
    return [({"score": 1, name: old}, {"score": 1, name: new}, slices) for old, new, slices in rows]


def test_a_detail_warns_unless_it_is_gated():
    rows = with_metric(flips(200, 20), "field.total")
    assert rules(decided(rows)) == {"regression"}
    assert rules(decided(rows, metrics=("field.*",))) == {"critical-regression"}
    assert decided(rows).explanations[0].message == "field.total got worse on 20 and better on 0 of 200."


def test_less_can_be_better():
    policy = {"metrics": ("toxic",), "lower_is_better": ("toxic",)}
    worse = decided(with_metric(flips(160, 1, 8, both=0), "toxic"), **policy)
    row = row_of(worse, metric="toxic")
    assert (worse.decision, row.delta, row.worse, round(row.lo, 4)) == ("block", 0.04375, 8, 0.009)
    assert sum(change.worse for change in worse.changed) == 8
    assert decided(with_metric(flips(160, 8, 1, both=0), "toxic"), **policy).decision == "pass"


@pytest.mark.parametrize(
    ("rows", "floors", "said"),
    [
        (with_metric(flips(200, 2), "json_valid"), {}, None),
        (with_metric(flips(200, 3), "json_valid"), {}, None),
        (with_metric(flips(200, 9), "json_valid"), {}, "to 95.50%, below its floor of 99.00%"),
        (with_metric(flips(200, 9, 9), "schema_valid"), {}, None),
        (with_metric(flips(200, 3), "json_valid"), {"json_valid": 0.99}, "The baseline has 100.00%"),
        (with_metric(flips(200, 3, 3), "schema_valid"), {"schema_valid": 0.99}, "The baseline fails too"),
        (with_metric(flips(200, 3), "json_valid"), {"json_valid": 0.9}, None),
        (with_metric(flips(200, 3), "field.a"), {"field.*": 0.99}, "field.a is 98.50%"),
    ],
)
def test_floors(rows, floors, said):
    messages = [reason.message for reason in decided(rows, floors=floors).reasons if reason.rule == "floor"]
    assert said in messages[0] if said else not messages


@pytest.mark.parametrize(("worse", "ruling"), [(4, "pass"), (5, "block")])
def test_a_smoke_task_answers_only_to_its_own_rule(worse, ruling):
    assert decided(flips(20, worse), role="smoke", floors={"score": 0.99}).decision == ruling


def test_a_canary_only_warns():
    decision = decided(flips(200, 80), role="canary")
    assert (rules(decision), row_of(decision).canary, row_of(decision).critical) == ({"canary"}, True, False)


def test_an_uncalibrated_judge_can_neither_pass_nor_block():
    for rows in (flips(200), flips(200, 80, slices=["incident"])):
        decision = decided(rows, uncalibrated={"score": "it has no calibration"}, floors={"score": 0.9})
        assert rules(decision, "block", "inconclusive") == {"uncalibrated-judge"}


@pytest.mark.parametrize(
    ("old", "new", "ruling"), [(1, 0, "block"), (0, 0, "warn"), (0, 1, "pass"), (0.9, 0.1, "block"), (0.9, 0.8, "warn")]
)
def test_one_incident_is_enough(old, new, ruling):
    decision = decided([(old, new, ["incident"])])
    assert ruling_of(reason for reason in decision.reasons if reason.rule == "incident") == ruling


def test_a_failed_request_stays_in_the_denominator_and_is_no_wrong_answer():
    decision = decided(flips(190) + [(1, None, ())] * 10)
    row = row_of(decision)
    assert (row.n, row.missing, row.candidate, row.worse, decision.changed) == (200, 10, 1, 0, [])
    assert row.lo < -0.05
    assert rules(decision) == {"missing-scores"}
    assert decision.reasons[0].examples == tuple(f"e{n}" for n in range(190, 200))
    assert "e190" in decision.reasons[0].message and "timed out" in decision.reasons[0].message


@pytest.mark.parametrize("worse", [5, 6, 8, 9, 12])
@pytest.mark.parametrize("gaps", [[(0, None)] * 3, [(None, 1), (None, None), (1, None)], [(None, 0)] * 3])
def test_missing_scores_block_exactly_when_any_scores_would(worse, gaps):
    known = flips(150, worse)
    fillings = itertools.product(*(itertools.product(*([s] if s is not None else [0, 1] for s in gap)) for gap in gaps))
    always = all(decided(known + [(*pair, ()) for pair in filling]).decision == "block" for filling in fillings)
    assert decided(known + [(*gap, ()) for gap in gaps]).decision == ("block" if always else "inconclusive")


def test_a_floor_gives_missing_scores_the_benefit_of_the_doubt():
    assert decided(flips(180) + [(1, None, ())] * 20, floors={"score": 0.95}).decision == "inconclusive"


def test_no_scores_at_all_measure_nothing():
    decision = decided([(1, None, ())] * 60)
    assert (decision.decision, row_of(decision).delta, row_of(decision).lo) == ("inconclusive", None, None)


def test_a_metric_that_one_side_lacks():
    rows = [({"score": 1, "f1": 1}, 1, ())] * 200
    assert rules(decided(rows), "note") == {"left-out"}
    assert rules(decided(rows, metrics=("f1",))) == {"missing-scores"}


def test_a_detail_counts_only_where_it_applies():
    assert row_of(decided(with_metric(flips(60), "field.a") + flips(200)), metric="field.a").n == 60


def test_scores_beyond_zero_to_one_need_a_scale():
    rows = [(5, 4, ())] * 100
    with pytest.raises(DataError, match="'e0' is 5, outside 0 to 1"):
        decided(rows)
    assert row_of(decided(rows, ranges={"score": (1, 5)})).delta == -0.25


def test_rounding_noise_is_no_change():
    assert decided([(0.1 + 0.2, 0.3, ())] * 300).changed == []


def test_a_cluster_key_is_respected():
    examples = [Example(f"e{n}", extra={"doc": n // 10}) for n in range(300)]
    assert decided(flips(300, 10), examples).decision == "block"
    assert decided(flips(300, 10), examples, cluster="doc").decision == "inconclusive"


def test_losses_inside_a_slice_are_not_blamed_on_its_words():
    examples = [
        Example(f"e{n}", "bitte danke" if n < 100 else "please thanks", slices=("de" if n < 100 else "en",))
        for n in range(400)
    ]
    assert decided(flips(400, 30), examples).explanations == []


def test_the_group_is_told_with_its_counts():
    examples = [Example(f"e{n}", "x", {"order_id": str(n).zfill(14 if n < 31 or n > 380 else 12)}) for n in range(400)]
    assert [told.message for told in decided(flips(400, 33), examples).explanations] == [
        "31 of 33 losses have an order_id longer than 12 characters, "
        "against 19 of the 367 examples that did not get worse."
    ]


def test_precedence():
    findings, seen = [], []
    for level in ("note", "warn", "inconclusive", "block", "warn"):
        findings.append(Reason(level=level, rule="budget", message=""))
        seen.append(decided(flips(200), findings=findings).decision)
    assert seen == ["pass", "warn", "inconclusive", "block", "block"]


def test_runs_are_ranked_against_the_best():
    best, second = runs_of(flips(160, 8, 1))
    ranks = list(rank([second, best], Policy()))
    assert [(place.model, place.rank) for place in ranks] == [("old", 1), ("new", 2)]
    assert ranks[0].against_best is None and ranks[0].lo < ranks[0].score < ranks[0].hi
    assert round(ranks[1].against_best.lo, 4) == -0.0903
    assert paired_row(best, second, "f1", "overall", Policy()).n == 0
