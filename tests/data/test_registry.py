"""Publishing versions, and what follows from them in runs and gates."""

import csv
import json
import random
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import slmgate
from slmgate.data.examples import Columns
from slmgate.data.loading import load_dataset
from slmgate.data.registry import Registry
from slmgate.data.versions import Draft
from slmgate.errors import DataError, UsageError
from slmgate.records import Example


def tickets(n, start=0):
    return [
        {"id": f"t{i}", "input": f"ticket {i}", "expected": "yes", "slices": ["lang:en" if i % 10 else "lang:de"]}
        for i in range(start, start + n)
    ]


@pytest.fixture
def add(jsonl):
    return lambda rows, name="tickets", **options: slmgate.data_add(jsonl("new.jsonl", rows), name=name, **options)


@pytest.fixture
def examples(project):
    return lambda reference="tickets": {e.id: e for e in load_dataset(reference, project).examples}


@pytest.fixture
def outputs(jsonl):
    def write(name, ids, wrong=()):
        return jsonl(name, [{"id": one, "output": "no" if one in wrong else "yes"} for one in ids]).name

    return write


def test_add_publishes_plain_lines_and_only_new_content_is_a_new_version(cli, jsonl, project):
    jsonl("a.jsonl", tickets(40))
    first = cli("data", "add", "a.jsonl", "--name", "tickets", "--json").json
    assert (first["name"], first["version"], first["n"], len(first["sha256"])) == ("tickets", 1, 40, 64)
    released = project / "slmgate-datasets/tickets/v1.jsonl"
    assert [json.loads(line)["id"] for line in released.read_text().splitlines()] == [f"t{i}" for i in range(40)]
    assert "Unchanged: tickets@1" in cli("data", "add", released, "--name", "tickets").stdout
    jsonl("a.jsonl", tickets(40, start=1))
    assert "1 added, 1 removed" in cli("data", "add", "a.jsonl", "--name", "tickets").stdout
    assert "tickets@2" in cli("data", "list").stdout
    assert cli("data", "diff", "tickets", "--json").json["added"] == ["t40"]


def test_a_windows_checkout_keeps_the_hash(add, project):
    published = add([{"input": "two\nlines", "expected": "é"}])
    for path in (project / "slmgate-datasets/tickets").iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_dataset("tickets@1", project).sha256 == published.sha256


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('"yes"', '"no"', 1),
        lambda text: text.replace(', "heldout": true', "", 1),
        lambda text: text.partition("\n")[2],
        lambda text: text + "<<<<<<< HEAD\n",
    ],
    ids=["label", "split", "row", "conflict"],
)
def test_an_edited_release_is_refused_by_name(add, project, edit):
    add(tickets(40))
    path = project / "slmgate-datasets/tickets/v1.jsonl"
    path.write_text(edit(path.read_text()))
    for reference in ("tickets", "tickets@1", "slmgate-datasets/tickets/v1.jsonl"):
        with pytest.raises(DataError, match="tickets@1 was edited"):
            load_dataset(reference, project)


def test_a_lost_version_is_not_passed_over(add, cli, project, outputs):
    add(tickets(5))
    add(tickets(6))
    (project / "slmgate-datasets/tickets/v2.jsonl").unlink()
    assert "tickets@2" in cli("run", outputs("a.jsonl", ["t0"]), "--data", "tickets", status=2).stderr
    assert [bool(d["problem"]) for d in cli("data", "verify", "--json", status=2).json["datasets"]] == [False, True]
    cli("data", "verify", "tickets@1")


def test_a_bad_file_or_name_publishes_nothing(add, project):
    with pytest.raises(DataError, match="line 3"):
        add([*tickets(2), {"id": "t0", "input": "again"}])
    for name in ("../out", "a@1", ""):
        with pytest.raises(UsageError, match="cannot name a dataset"):
            add(tickets(2), name=name)
    assert not (project / "slmgate-datasets").exists()


def test_two_publishers_cannot_take_one_version(add, project, examples):
    slow = Draft(Registry(project), "tickets")
    add(tickets(2))
    with pytest.raises(DataError, match="published by another process"):
        slow.publish([Example("late", "q", "a")], {})
    assert list(examples()) == ["t0", "t1"]


def test_the_heldout_split_is_stable_across_versions(add, examples):
    assert 160 < add(tickets(1000)).heldout < 240
    first = examples()
    add(tickets(10), heldout=0.9)
    reworded = [{**row, "input": row["input"] + "!"} for row in tickets(500)]
    renamed = [{**row, "id": "new-" + row["id"]} for row in tickets(500, start=500)]
    add([*reworded, *renamed, *tickets(100, start=1000)])
    latest = {name.removeprefix("new-"): example.split for name, example in examples().items()}
    assert all(latest[name] == example.split for name, example in first.items())
    assert sum(latest[f"t{i}"] == "heldout" for i in range(1000, 1100)) > 80


def test_heldout_examples_stay_out_of_the_fast_suite_and_of_reports(add, examples, outputs, cli, project):
    add(tickets(200))
    heldout = {name for name, example in examples().items() if example.split == "heldout"}
    (project / "slmgate.yaml").write_text(
        "tasks: {t: {data: tickets}}\nsuites: {fast: {tasks: [t], limit: 100}, full: {tasks: [t], split: all}}\n"
    )
    gate = ("gate", outputs("b.jsonl", examples(), heldout), "--baseline", outputs("a.jsonl", examples()), "--json")
    assert cli(*gate, "--suite", "fast").json["rows"][0]["n"] == 100
    assert cli(*gate, "--suite", "full", status=1).json["changed"] == []
    assert {c["id"] for c in cli(*gate, "--suite", "full", "--show-heldout", status=1).json["changed"]} == heldout


def test_diff_hides_what_a_heldout_example_says(add, cli):
    add([{"id": "a", "input": "secret"}], heldout=1)
    add([{"id": "a", "input": "classified"}])
    assert "secret" not in cli("data", "diff", "tickets@1", "tickets@2").stdout
    assert "secret" in cli("data", "diff", "tickets@1", "tickets@2", "--show-heldout").stdout


def test_show_marks_small_slices(add, cli):
    add(tickets(330), length_buckets=[10])
    sizes = cli("data", "show", "tickets", "--json").json["slices"]
    assert {size["slice"]: (size["n"], size["under"]) for size in sizes} == {
        "overall": (330, None),
        "lang:de": (33, 50),
        "lang:en": (297, 300),
        "length:0-9": (100, 300),
        "length:10+": (230, 300),
    }
    assert "dev under 300" in cli("data", "show", "tickets").stdout


def test_relabel_raises_label_version_and_costs_no_inference(add, examples, outputs, cli, project, caplog):
    add(tickets(10), heldout=0)
    run = ("run", outputs("a.jsonl", examples(), ["t3"]), "--data", "tickets", "--json")
    assert cli(*run).json["runs"][0]["metrics"]["score"] == 0.9
    (project / "fixes.csv").write_text("ID;Expected\nt3;no\nt4;yes\nt5;\n")
    assert cli("data", "relabel", "fixes.csv", "--name", "tickets", "--json").json["changed"] == 1
    assert [(e.id, e.expected) for e in examples().values() if e.label_version == 2] == [("t3", "no")]
    (rescored,) = cli(*run).json["runs"]
    assert (rescored["metrics"]["score"], rescored["generated"], rescored["reused"]) == (1, 0, 10)
    assert add(tickets(11)).changed == 0 and examples()["t3"].expected == "no"
    assert "(`data relabel` changes them): 1 (t3)" in caplog.text
    add([row | {"expected": "maybe"} for row in tickets(11)])
    assert examples()["t3"].expected == "maybe"


@pytest.mark.parametrize(("row", "cause"), [({"id": "t99"}, "has no example 't99'"), ({}, "the row has no 'id'")])
def test_relabel_refuses_a_correction_of_nothing(add, jsonl, row, cause):
    add(tickets(3))
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        slmgate.data_relabel(jsonl("fixes.jsonl", [{**row, "expected": "no"}]), name="tickets")


def test_one_incident_blocks_however_small_the_suite(add, examples, outputs, jsonl, cli):
    add(tickets(400))
    jsonl("failed.jsonl", [{"id": "outage", "input": "refund twice?", "expected": "yes"}])
    assert cli("data", "incident", "failed.jsonl", "--name", "tickets", "--json").json["incidents"] == 1
    add(tickets(410))
    good, bad = outputs("a.jsonl", examples()), outputs("b.jsonl", examples(), ["outage"])
    decision = cli("gate", bad, "--baseline", good, "--data", "tickets", "--limit", 60, "--json", status=1).json
    assert [reason["rule"] for reason in decision["reasons"] if reason["level"] == "block"] == ["incident"]


def test_a_gates_losses_become_incidents(add, examples, outputs, cli, project):
    add(tickets(100), heldout=0)
    models = outputs("b.jsonl", examples(), ["t1", "t2"]), "--baseline", outputs("a.jsonl", examples(), ["t3"])
    (project / "gate.json").write_text(cli("gate", *models, "--data", "tickets", "--json").stdout)
    cli("data", "incident", "gate.json", "--name", "tickets")
    assert [name for name, example in examples().items() if "incident" in example.slices] == ["t1", "t2"]
    cli("gate", *models, "--data", "tickets", status=1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input": "new"}, "needs its right answer"),
        ({"id": "t1", "input": "new", "expected": "yes"}, "belongs to another input"),
        ({"input": "ticket 1", "expected": "no"}, "with another label"),
    ],
)
def test_an_unclear_incident_is_refused(add, jsonl, row, cause):
    add(tickets(3))
    with pytest.raises(DataError, match=cause):
        slmgate.data_incident(jsonl("failed.jsonl", [row]), name="tickets")


def test_a_sample_is_seeded_stratified_and_free_of_duplicates(jsonl, add):
    log = [{"id": "same", "input": f"Ask {i % 150}", "lang": "en" if i % 150 > 3 else "de"} for i in range(300)]
    log += [{"input": " ask  7", "lang": "en"}, {"input": None}, {"event": "restart"}]
    add([{"input": "ask 0"}])

    def draw(rows, output, seed):
        columns = Columns(slices=("lang",))
        path = jsonl("log.jsonl", rows)
        sheet = slmgate.data_sample(path, output=output, per_slice=10, seed=seed, columns=columns, exclude=["tickets"])
        assert (sheet.slices, sheet.duplicates, sheet.excluded) == ({"lang:de": 3, "lang:en": 10}, 151, 1)
        return path.with_name(output).read_text().lower().replace(" ", "")

    assert draw(log, "a.csv", 0) == draw(log[299::-1] + log[300:], "b.csv", 0) != draw(log, "c.csv", 1)
    with pytest.raises(UsageError, match="may hold labels"):
        draw(log, "a.csv", 0)


def test_a_sheet_is_labelled_and_added_with_its_inputs_intact(jsonl, cli, add, examples, project):
    chat = [{"role": "user", "content": "hi"}]
    texts = ["=SUM(A1)", "'quoted'", "a,\nb", "  padded "]
    jsonl(
        "log.jsonl",
        [*({"input": text} for text in texts), {"messages": [*chat, {"role": "assistant", "content": "x"}]}],
    )
    cli("data", "sample", "log.jsonl", "-o", "sheet.csv")
    with (project / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(row["input"].startswith("=") or row["expected"] for row in rows)
    with (project / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *({**row, "expected": "yes"}.values() for row in rows)])
    add(tickets(1))
    cli("data", "add", "sheet.csv", "--name", "tickets", "--append")
    inputs = [example.input for example in examples().values()]
    assert sorted(inputs, key=str) == sorted(["ticket 0", *texts, chat], key=str)


def parquet(path, rows):
    path.parent.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def test_gsm8k_comes_from_the_hubs_cache_with_its_task(cli, project, jsonl, examples):
    commit, repository = "c0ffee" + "0" * 34, project / "hub/datasets--openai--gsm8k"
    rows = [{"question": f"What is {i} + 1?", "answer": f"Add.\n#### {i + 1}"} for i in range(50)]
    parquet(repository / f"snapshots/{commit}/main/test-00000-of-00001.parquet", rows)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(project / "hub")}
    published = cli("data", "fetch", "gsm8k", "--n", 10, "--seed", 3, "--json", env=offline).json
    assert (published["heldout"], published["origin"]["revision"]) == (0, commit)
    indexes = random.Random(3).sample(range(50), 10)
    assert list(examples("gsm8k")) == [f"gsm8k-{index}" for index in indexes]
    jsonl("out.jsonl", [{"id": f"gsm8k-{index}", "output": f"So it is {index + 1}."} for index in indexes])
    (run,) = cli("run", "out.jsonl", "--task", "gsm8k", "--json").json["runs"]
    assert (run["metrics"]["score"], run["manifest"]["prompting"]["decoding"]["max_tokens"]) == (1, 512)
    assert "--from" in cli("data", "fetch", "mmlu", env=offline, status=3).stderr


def test_mmlu_is_the_same_from_parquet_and_from_csv(project, jsonl):
    rows = [
        {"question": f"Q, {i}", "subject": "law", "choices": ["1", "2", "x; y", "NA"], "answer": 2} for i in range(6)
    ]
    parquet(project / "hub/all/test-00000-of-00001.parquet", rows)
    (project / "law_test.csv").write_text("".join(f'"Q, {i}",1,2,x; y,NA,C\n' for i in range(6)))
    first, second = (slmgate.data_fetch("mmlu", n=6, copy=copy) for copy in ("hub", "."))
    assert (first.sha256, second.new) == (second.sha256, False)
    assert [size.slice for size in slmgate.data_show("mmlu").slices] == ["overall", "subject:law"]
    jsonl("out.jsonl", [{"id": f"mmlu-{i}", "output": "C" if i % 2 else "B"} for i in range(6)])
    assert slmgate.run("out.jsonl", data="mmlu").runs[0].metrics["score"] == 0.5
    with pytest.raises(UsageError, match="cannot be drawn from the 6"):
        slmgate.data_fetch("mmlu", n=7, copy="hub")


def test_banking77_imports_with_one_command(cli, shared):
    file = shared / "data/banking77/test.csv"
    assert (
        cli("data", "add", file, "--name", "b", "--input", "text", "--expected", "category", "--json").json["n"] == 3080
    )


def test_a_new_project_has_no_folder_that_python_would_import_and_an_old_one_still_opens(add, project):
    add(tickets(3))
    assert not [path for path in project.iterdir() if path.is_dir() and path.name.isidentifier()]
    (project / "slmgate-datasets").rename(project / "datasets")
    add(tickets(4))
    assert len(load_dataset("datasets/tickets/v2.jsonl", project).examples) == 4
    assert not (project / "slmgate-datasets").exists()


@pytest.mark.parametrize(("moves", "versions"), [(0, [1]), (1, [1, 2])])
def test_a_kill_while_publishing_leaves_whole_versions_and_no_draft(add, jsonl, project, moves, versions):
    add(tickets(3))
    jsonl("more.jsonl", tickets(4))
    script = (
        "import os, shutil, slmgate\n"
        f"steps = iter([shutil.move] * {moves} + [lambda *_: os._exit(9)])\n"
        "shutil.move = lambda *paths: next(steps)(*paths)\n"
        "slmgate.data_add('more.jsonl', name='tickets')"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert [(one.version, one.problem) for one in slmgate.data_verify().datasets] == [(v, None) for v in versions]
    assert len(list((project / "slmgate-datasets/tickets").iterdir())) == 2 * len(versions)
    assert slmgate.data_add("more.jsonl", name="tickets").version == 2


def test_a_labelled_sheet_is_published_as_it_was_typed(jsonl, project):
    typed = ["+49 30 123456", '{"b": 1.0,  "a": 2}', "    return x", "\tx\n  y", "'=1", "- yes"]
    jsonl("log.jsonl", [{"input": f"-{n}x", "output": text} for n, text in enumerate(typed)])
    slmgate.data_sample("log.jsonl", output="sheet.csv")
    with (project / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with (project / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *({**row, "expected": row["logged_output"]}.values() for row in rows)])
    slmgate.data_add("sheet.csv", name="d")
    published = {example.input: example.expected for example in load_dataset("d", project).examples}
    assert published == {f"-{n}x": text for n, text in enumerate(typed)}
