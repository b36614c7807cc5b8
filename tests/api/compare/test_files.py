import random

import pytest
from support.scores import flips, row_of, rules, score_files

import slmgate
from slmgate.errors import ConfigError, DataError, UsageError

GOOD = [{"id": n, "score": 1} for n in range(200)]


def against_good(jsonl, rows, **options):
    return slmgate.compare(jsonl("old.jsonl", GOOD), jsonl("new.jsonl", rows), **options)


def test_it_needs_no_config_and_leaves_nothing_behind(cli, jsonl, project):
    files = score_files(jsonl, flips(160, 8, 1, ["de"]) + flips(400, 0, 20))
    assert cli("compare", *files, "--json").json["decision"] == "warn"
    cli("compare", *files, "--critical", "de", status=1)
    cli("compare", *files, "--critical", "de", "--max-drop", "0.05")
    cli("compare", *files, "--critical", "de", "--max-drop", "0.05", "--strict", status=3)
    assert "Did you mean 'de'" in cli("compare", *files, "--critical", "dee", status=2).stderr
    assert not (project / ".slmgate").exists()


def test_a_config_gives_its_policy_and_flags_win(jsonl, project):
    files = score_files(jsonl, flips(160, 8, 1, ["de"]) + flips(400, 0, 20))
    (project / "slmgate.yaml").write_text("gate: {critical: [de]}")
    assert slmgate.compare(*files).decision == "block"
    assert slmgate.compare(*files, policy={"min_slice": 200}).decision == "warn"
    with pytest.raises(ConfigError, match="no task has the slice 'de'"):
        against_good(jsonl, GOOD)


def test_a_file_without_the_slices_that_the_config_guards_warns(jsonl, project):
    jsonl("data.jsonl", [{"input": "a", "expected": "b", "slices": ["de"]}])
    (project / "slmgate.yaml").write_text("tasks: {t: {data: data.jsonl, gate: {critical: [de]}}}")
    assert rules(against_good(jsonl, GOOD, task="t")) == {"underpowered"}


def test_order_does_not_matter(jsonl):
    rng = random.Random(0)
    old, new = ([{"id": n, "score": rng.random()} for n in range(300)] for _ in "ab")
    straight = slmgate.compare(jsonl("a.jsonl", old), jsonl("b.jsonl", new))
    shuffled = slmgate.compare(jsonl("a.jsonl", old[::-1]), jsonl("b.jsonl", rng.sample(new, 300)))
    assert (row_of(straight).lo, row_of(straight).hi) == (row_of(shuffled).lo, row_of(shuffled).hi)


@pytest.mark.parametrize(
    "last",
    [
        [],
        [{"id": 199, "score": None}],
        [{"id": 199, "score": "NaN"}],
        [{"id": 199, "score": "inf"}],
        [{"id": 199}],
        [{"id": 199, "score": 0, "error": "timeout"}],
        [{"id": 199, "score": 0, "finish_reason": "error"}],
    ],
)
def test_an_example_without_a_score_is_named(jsonl, last):
    decision = against_good(jsonl, GOOD[:-1] + last)
    assert (decision.decision, row_of(decision).n, row_of(decision).worse) == ("inconclusive", 200, 0)
    assert "the candidate has no score for 1 of 200 examples: 199" in decision.reasons[0].message


def test_an_id_that_only_the_candidate_has_is_named(jsonl):
    assert "201 examples: extra" in against_good(jsonl, [*GOOD, {"id": "extra", "score": 1}]).reasons[0].message


def test_an_exact_repeat_counts_once(jsonl):
    decision = against_good(jsonl, [*GOOD, GOOD[7]])
    assert (decision.decision, row_of(decision).n, rules(decision, "note")) == ("pass", 200, {"repeated-id"})


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([], "holds no results"),
        ([*GOOD, {"id": 7, "score": 0}], "line 201: the id '7' is repeated"),
        ([{"id": "x", "score": 1}], "no id in common"),
        ([{"name": 1, "score": 1}], "--id-key"),
        ([{"id": 1, "grade": 1}], "--score-key"),
        ([{"id": 1, "score": "good"}], "line 1: the score 'good' is not a number"),
        ([{"id": 1, "score": [1]}], "must be a number"),
        ([{"id": 1, "score": 85}], "--range"),
        ([{"id": 1, "score": -0.1}], "outside 0 to 1"),
        ([{"id": 1, "score": 1, "slices": ["overall"]}], "reserved"),
    ],
)
def test_what_cannot_be_compared_is_refused(jsonl, rows, said):
    with pytest.raises(DataError, match=said):
        against_good(jsonl, rows)


def test_a_bare_nan_never_passes(cli, jsonl, project):
    files = score_files(jsonl, [*flips(199), (1, float("nan"), ())])
    assert cli("compare", *files, status=None).returncode in (2, 3)


def test_one_id_for_two_examples_is_refused(jsonl):
    files = [jsonl(f"{gold}.jsonl", [{"id": 1, "score": 1, "expected": gold}]) for gold in "ab"]
    with pytest.raises(DataError, match="another expected answer: 1"):
        slmgate.compare(*files)


def test_a_side_that_is_nothing(project):
    with pytest.raises(UsageError, match="neither a file nor"):
        slmgate.compare("absent.json", "0123456789")


def test_a_file_against_itself_warns(jsonl):
    assert rules(slmgate.compare(jsonl("a.jsonl", GOOD), "a.jsonl")) == {"same-run"}


def test_options_name_nested_keys(cli, jsonl):
    for name, rating in (("old", 5), ("new", 4)):
        jsonl(name, [{"q": {"n": n, "doc": n // 2, "lang": "de"}, "out": {"rating": rating}} for n in range(200)])
    keys = ["--id-key", "q.n", "--score-key", "out.rating", "--slice-key", "q.lang", "--cluster-key", "q.doc"]
    rows = cli("compare", "old", "new", *keys, "--range", 1, 5, "--json", status=1).json["rows"]
    assert [(row["slice"], row["delta"]) for row in rows] == [("overall", -0.25), ("lang:de", -0.25)]
    assert "no row has the slice key" in cli("compare", "old", "new", *keys, "--slice-key", "x", status=2).stderr


def test_a_score_key_that_one_side_lacks_is_not_replaced_by_its_score(jsonl):
    with pytest.raises(DataError, match="no row has a 'f1'"):
        against_good(jsonl, [{**row, "f1": 1} for row in GOOD], score_key="f1")


def test_a_further_column_can_be_gated(jsonl):
    files = [jsonl(f"{rate}.jsonl", [{**row, "toxic": rate} for row in GOOD]) for rate in (0.1, 0.2)]
    assert slmgate.compare(*files, policy={"metrics": ["toxic"], "lower_is_better": ["toxic"]}).decision == "block"


def test_a_spreadsheet_gives_the_same_as_json(jsonl, project):
    rows = [{"id": "007", "score": 0.5, "slices": ["a", "b"]}, {"id": "8", "score": True}, {"id": "9", "score": 0.25}]
    (project / "new.csv").write_text('\ufeffID;Score;Slices\r\n007;0,5;"a, b"\r\n8;TRUE;\r\n9;25%;\r\n', "utf-8")
    decision = slmgate.compare(jsonl("old.jsonl", rows), "new.csv")
    assert [(row.slice, row.n, row.delta) for row in decision.rows] == [("overall", 3, 0), ("a", 1, 0), ("b", 1, 0)]


def test_the_quantization_studys_own_figures(shared, project):
    folder = shared / "data" / "quantized-mmlu"
    row = row_of(slmgate.compare(folder / "mmlu_fp16.jsonl", folder / "mmlu_q4_K_M.jsonl"))
    assert (row.n, round(row.baseline, 4), round(row.candidate, 4)) == (499, 0.5852, 0.5691)
    assert round(row.mcnemar_p, 3) == 0.302
