import json

import pytest

import slmgate


@pytest.mark.parametrize("flags", [(), ("--metric", "field.currency"), ("--slice", "lang:de"), ("--example", "e5")])
def test_history_names_the_seventh(cli, runs, flags):
    history = cli("history", *flags, "--json").json
    assert [point["run"] for point in history["points"]] == runs
    assert [fall["model"] for fall in history["falls"]] == ["v7"]
    assert "It first fell at #7 (v7)" in cli("history", *flags).stdout


def test_chance_is_no_fall(runs):
    assert slmgate.history("field.order").falls == slmgate.history(slice="lang:en").falls == []


def test_bisect_names_the_seventh_with_few_runs(cli, checkpoints):
    found = cli("bisect", *checkpoints, "--json").json
    assert (found["result"], found["last_good"], found["first_bad"]) == ("found", "v6", "v7")
    assert len(slmgate.list_runs().runs) <= 6
    assert "The first bad one is v7 (7 of 10)" in cli("bisect", *checkpoints, "--metric", "field.currency").stdout
    assert slmgate.bisect(*checkpoints[:6]).result == "all-good"


def test_bisect_does_not_guess_past_a_checkpoint_that_cannot_be_judged(cli, checkpoints, jsonl):
    jsonl("v6.jsonl", [{"id": "e0", "output": json.dumps({"order": 0, "currency": "EUR"})}])
    assert cli("bisect", *checkpoints, "--json", status=3).json["suspects"] == ["v6", "v7"]


def test_a_new_scorer_applies_to_old_outputs_and_a_new_dataset_is_marked(runs, project, configure):
    data = project / "data.jsonl"
    data.write_text(data.read_text().partition("\n")[2])
    slmgate.run("v10")
    assert [point.dataset_changed for point in slmgate.history().points] == [False] * 10 + [True]
    configure(tasks={"t": {"data": "data.jsonl", "scorers": [{"type": "fields", "fields": {"currency": "ignore"}}]}})
    rescored = slmgate.history(rescore=True)
    assert min(point.value for point in rescored.points) > 0.9
    assert rescored.falls == []


def test_a_misspelt_name_gets_a_suggestion(cli, runs):
    assert "Did you mean 'field.currency'" in cli("history", "--metric", "field.curency", status=2).stderr


def test_runs_are_listed_and_filtered(cli, runs):
    assert [run["model"] for run in cli("runs", "--model", "v1*", "--json").json["runs"]] == ["v1", "v10"]
    assert [run.id for run in slmgate.list_runs(last=2).runs] == runs[-2:]
    assert slmgate.list_runs(since="2999-01-01").runs == []
    assert runs[0][:8] in cli("runs").stdout


def test_sql_reads_the_views(cli, runs):
    query = """SELECT model, avg(value) AS currency FROM runs JOIN scores ON run = id JOIN slices USING (run, example)
        WHERE metric = 'field.currency' AND slice = 'lang:de' AND model IN ('v6', 'v7') GROUP BY model"""
    assert cli("sql", query, "--json").json["rows"] == [
        {"model": "v6", "currency": 1},
        {"model": "v7", "currency": 0.5},
    ]
    assert [slmgate.sql(f"SELECT count(output) AS n FROM {view}").rows for view in ("outcomes", "generations")] == [
        [{"n": 2000}]
    ] * 2


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM stored_runs",
        "ATTACH 'new.db' AS new",
        "VACUUM INTO 'new.db'",
        "PRAGMA user_version = 9",
        "SELECT body FROM stored_examples",
    ],
)
def test_sql_cannot_write_or_go_round_the_views(cli, checkpoints, project, query):
    slmgate.run("v1")
    cli("sql", query, status=2)
    assert len(slmgate.list_runs().runs) == 1
    assert not (project / "new.db").exists()
