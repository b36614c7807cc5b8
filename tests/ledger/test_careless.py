"""Edits that must not carry a worse model past `promote`, and honest work that must not get stuck."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support.server import Server, prompt_of

import slmgate
from slmgate.errors import DataError, UsageError
from slmgate.results.base import write_report

LOOSE = {"baseline": "prod", "max_drop": 0.9}


def refused(model, said):
    with pytest.raises(UsageError, match=said):
        slmgate.promote(model)


def add_model(team, **models):
    team.write(models=team.config["models"] | models)


def set_task(team, **keys):
    team.write(tasks={"t": {"data": "data.jsonl", **keys}})


class TestAChangeThatWasUndoneLiftsNoBlock:
    def test_a_looser_policy(self, team):
        assert slmgate.gate("bad").decision == "block"
        team.write(gate=LOOSE)
        assert slmgate.gate("bad").passed
        team.write(gate={"baseline": "prod"})
        refused("bad", "failed +t: drop, score, overall")
        team.write(gate=LOOSE)
        assert slmgate.promote("bad").model == "bad"

    def test_a_policy_given_as_an_argument(self, team):
        slmgate.gate("bad")
        assert slmgate.gate("bad", policy={"max_drop": 0.9}).passed
        refused("bad", "failed +t: drop, score, overall")

    def test_a_dataset_without_the_failures(self, team, jsonl):
        slmgate.gate("bad")
        jsonl("data.jsonl", team.examples[60:])
        assert slmgate.gate("bad").reasons[0].standing  # 180 examples do not rule out the tolerated drop.
        jsonl("data.jsonl", team.examples[45:])
        team.record("bad", range(45))
        assert slmgate.gate("bad").passed
        team.record("bad", range(60))
        team.write()
        refused("bad", "failed +t: drop, score, overall")

    def test_a_looser_budget(self, team):
        team.record("good", [0, 1])
        for agreement, ruling in [(1.0, False), (0.9, True)]:
            team.write(device={"budgets": {"min_agreement": agreement}})
            assert slmgate.device("good", "prod").passed == ruling
        team.write(device={"budgets": {"min_agreement": 1.0}})
        slmgate.gate("good")
        refused("good", "failed +t: budgets, min_agreement")


def test_a_pass_lapses_when_a_scorers_file_changes(team, project):
    (project / "grade.py").write_text("def grade(output, example):\n    return True\n")
    set_task(team, scorers=[{"type": "python", "function": "grade.py:grade"}])
    assert slmgate.gate("bad").passed
    (project / "grade.py").write_text("def grade(output, example):\n    return output == example['expected']\n")
    refused("bad", "a scorer's code")


@pytest.mark.parametrize(
    ("keys", "said"), [({"episode": {}}, "episode settings"), ({"variants": ["case"]}, "variants")]
)
def test_a_pass_lapses_when_the_task_is_played_differently(team, keys, said):
    slmgate.gate("good")
    set_task(team, **keys)
    refused("good", said)


@pytest.mark.parametrize("keys", [{"scorers": ["label"]}, {"episode": {}}, {"variants": ["case"], "scorers": ["chrf"]}])
def test_a_task_that_has_not_changed_is_promoted(team, keys):
    for number, example in enumerate(team.examples):
        example["expected"] = "rare" if number == 200 else "yes" if number % 2 else "no"
    team.write(suites={"fast": {"tasks": ["t"], "limit": 20}}, gate={})
    set_task(team, **keys)

    def answer(messages):
        return "yes" if int(messages[-1]["content"].split()[-1]) % 2 else "no"

    old, new = (slmgate.FunctionModel(answer, name=name, version="1") for name in ("old", "new"))
    slmgate.gate(new, old, suite="fast")
    refused(new, "cannot be promoted")
    assert slmgate.gate(new, old).passed
    assert slmgate.promote(new).model == "new"


def test_a_scorer_that_fills_a_cache_has_not_changed(team):
    cache = {}

    def grade(output, example):
        return cache.setdefault(output, output == example["expected"])

    config = team.config | {"tasks": {"t": {"data": "data.jsonl", "scorers": [grade]}}}
    assert slmgate.gate("good", config=config).passed
    assert slmgate.promote("good", config=config).model == "good"


@pytest.mark.parametrize("edit", ["its code", "a list that it reads"])
def test_a_pass_lapses_when_a_scorer_from_python_changes(team, edit):
    accepted = ["yes", "no"]

    def config(rule):
        return team.config | {"tasks": {"t": {"data": "data.jsonl", "scorers": [rule]}}}

    rules = [lambda output, example: output in accepted, lambda output, example: output == "yes"]
    assert slmgate.gate("bad", config=config(rules[0])).passed
    assert slmgate.status("bad", config=config(rules[0])).ready
    accepted.pop() if edit == "a list that it reads" else rules.pop(0)
    with pytest.raises(UsageError, match="a scorer's code"):
        slmgate.promote("bad", config=config(rules[0]))


def test_a_shadow_of_a_log_lapses_when_its_scorer_changes(team, project, jsonl):
    jsonl("log.jsonl", [{"input": f"question {n}"} for n in range(1_000)])
    (project / "grade.py").write_text("def grade(output, example):\n    return True\n")
    team.write(
        tasks={"t": {"data": "log.jsonl", "scorers": [{"type": "python", "function": "grade.py:grade"}]}}, gate={}
    )
    old, new = (slmgate.FunctionModel(str, name=name, version="1") for name in ("old", "new"))
    assert slmgate.shadow(new, old, traffic="log.jsonl").passed and slmgate.status(new).ready
    (project / "grade.py").write_text("def grade(output, example):\n    return output == 'no'\n")
    assert not slmgate.status(new).ready


def test_variants_are_not_more_examples(team):
    def in_lower_case(messages):
        return "yes" if messages[-1]["content"].islower() else "no"

    picky = slmgate.FunctionModel(in_lower_case, version="1")
    sturdy = slmgate.FunctionModel(lambda messages: "yes", name="sturdy", version="1")
    team.write(gate={"critical": ["*"]})
    set_task(team, variants=["case"])
    assert slmgate.gate(picky, sturdy).decision == "block"
    assert slmgate.decisions().decisions[0].tasks["t"].n == 240
    set_task(team)
    assert slmgate.gate(picky, sturdy).passed
    refused(picky, "failed +t: drop, score, variant:case")


def test_declared_weights_do_not_vouch_for_another_served_name(team):
    with Server(lambda body: "yes" if body["model"] == "v7" else "no") as server:
        served = {"source": server.url, "weights": "ab" * 32}
        add_model(team, cand=served | {"name": "v7"})
        slmgate.gate("cand")
        add_model(team, cand=served | {"name": "v6"})
        refused("cand", "under another name")
        add_model(team, cand=served | {"name": "v7"})
        assert slmgate.promote("cand").pinned == "declared"


def test_the_run_of_a_promoted_server_is_the_current_baseline(team):
    with Server(lambda _: "yes") as server:
        add_model(team, cand={"source": server.url, "unpinned": True})
        slmgate.gate("cand")
        (run,) = slmgate.promote("cand").runs
    slmgate.gate("good", run)
    assert slmgate.promote("good").replaces == "cand"


def test_the_lock_keeps_the_complete_run_and_not_a_later_short_one(team):
    team.write(gate={"baseline": "prod", "max_drop": 0.1})
    complete = slmgate.gate("good")
    assert slmgate.gate("good", limit=100).proven
    assert slmgate.promote("good").runs == complete.candidate.runs


def test_waiving_the_smoke_test_leaves_the_other_tasks_open(team, jsonl):
    jsonl("smoke.jsonl", [{"id": f"s{n}", "input": f"smoke {n}", "expected": "yes"} for n in range(20)])
    team.write(tasks={"s": {"data": "smoke.jsonl", "smoke": True}, "t": {"data": "data.jsonl"}})
    with Server(lambda body: "no" if "smoke" in prompt_of(body) and body["model"] == "new" else "yes") as server:
        add_model(team, **{name: {"source": f"{server.url}#{name}", "unpinned": True} for name in ("prod", "new")})
        assert slmgate.gate("new").stopped == "smoke"
        waiver = {"rule": "smoke", "reason": "It no longer chats.", "by": "release team"}
        slmgate.waive("new", **waiver)
        refused("new", "open +t: drop, score, overall")
        assert slmgate.gate("new").stopped is None
        assert slmgate.promote("new").decision == "warn"


def test_a_block_against_the_logged_answers_stands(team, jsonl):
    jsonl("traffic.jsonl", [{"id": f"r{n}", "input": f"request {n}", "output": "yes"} for n in range(200)])
    jsonl("gold.jsonl", [{"id": f"r{n}", "expected": "yes"} for n in range(200)])
    model = slmgate.FunctionModel(
        lambda messages: "yes" if "question" in messages[-1]["content"] else "no", version="1"
    )
    assert slmgate.shadow(model, "logged", traffic="traffic.jsonl", labels="gold.jsonl").decision == "block"
    assert slmgate.gate(model).passed
    refused(model, "failed +t: drop, score, overall")
    jsonl("traffic.jsonl", [{"id": f"s{n}", "input": f"later request {n}", "output": "yes"} for n in range(30)])
    assert slmgate.shadow(model, "logged", traffic="traffic.jsonl").shadow.next
    refused(model, "failed +t: drop, score, overall")


def test_a_server_that_passed_early_can_be_the_baseline_on_every_example(team):
    team.write(gate={"baseline": "prod", "max_drop": 0.1})
    with Server(lambda _: "yes") as server:
        add_model(team, cand={"source": server.url, "weights": "ab" * 32})
        slmgate.gate("cand", early_pass=True)
        slmgate.promote("cand")
        lacking = slmgate.gate("good")
        assert lacking.decision == "inconclusive"
        assert any("pass its name as --baseline" in reason.message for reason in lacking.reasons)
        slmgate.gate("good", "cand")
        assert slmgate.promote("good").replaces == "cand"


def test_a_shortened_gate_of_format_1_allows_no_promotion(project):
    shutil.copytree(Path(__file__).parents[1] / "contract/format-1", project, dirs_exist_ok=True)
    (project / "store").rename(project / ".slmgate")
    (project / "slmgate.lock").unlink()
    (file,) = project.glob(".slmgate/decisions/*.json")
    record = json.loads(file.read_text())
    for task, gated in record["tasks"].items():
        gated |= {"run": slmgate.run("new", task=task, limit=2).runs[0].id, "n": 2}
    file.write_text(json.dumps(record))
    refused("new", "open +orders: drop, score, overall")


@pytest.mark.parametrize("column", ["model_response", "v7"])
def test_a_gold_in_the_column_output_is_not_the_model_s_answer(team, jsonl, column):
    rows = [{"id": f"e{n}", "output": "yes", column: "no" if n % 3 else "yes", "model": "v7"} for n in range(240)]
    for outputs in (jsonl("added.jsonl", rows), rows):
        with pytest.raises(DataError, match=f"every output is the gold, and the column '{column}'"):
            slmgate.gate(outputs)


def test_a_run_that_was_appended_to_an_older_one_is_refused(jsonl):
    data = jsonl("rows.jsonl", [{"input": text, "expected": "yes"} for text in ("a", "a", "b")])
    old = [{"input": text, "output": output} for text, output in (("a", "yes"), ("a", "no"), ("b", "yes"))]
    assert slmgate.run(jsonl("old.jsonl", old), data=data).runs[0].metrics["score"] == pytest.approx(2 / 3)
    with pytest.raises(DataError, match="line 4: the input of line 3 is repeated with another output"):
        slmgate.run(jsonl("both.jsonl", [*old, {"input": "b", "output": "no"}]), data=data)


def test_without_a_config_less_data_does_not_replace_what_the_baseline_was_promoted_on(team, project, jsonl):
    (project / "slmgate.yaml").unlink()
    slmgate.gate("good.jsonl", baseline="prod.jsonl", data="data.jsonl")
    slmgate.promote("good.jsonl")
    team.record("next", [239])
    assert slmgate.gate("next.jsonl", data=jsonl("few.jsonl", team.examples[:150])).passed
    refused("next.jsonl", "data: fair")
    slmgate.waive("next.jsonl", check="fair", reason="The others are retired.", by="release team")
    assert slmgate.status("next.jsonl").ready


def test_a_gate_that_does_not_test_an_earlier_failure_does_not_say_that_the_model_may_ship(team, project, jsonl):
    jsonl("other.jsonl", team.examples[60:])
    team.write(tasks={"t": {"data": "data.jsonl"}, "other": {"data": "other.jsonl"}})
    assert not slmgate.gate("bad", task="t").passed
    slmgate.gate("bad", task="other").save("report.md")
    assert "an earlier failure still bars its promotion" in (project / "report.md").read_text()


def test_no_output_overwrites_what_the_project_reads(team, project, jsonl):
    decision = slmgate.gate("good")
    slmgate.promote("good")
    run, train = decision.candidate.runs[0], jsonl("train.jsonl", team.examples[:1])
    before = {file: file.read_bytes() for file in project.glob("*") if file.is_file()}
    for write in (
        lambda: slmgate.export(run, output="data.jsonl"),
        lambda: slmgate.export(run, output=project / "prod.jsonl"),
        lambda: slmgate.pack(run, output="slmgate.baseline.slmpack"),
        lambda: slmgate.overlap(train, clean="data.jsonl"),
        lambda: write_report(Path("slmgate.yaml"), "# BLOCK"),
    ):
        with pytest.raises(UsageError, match="Name another file"):
            write()
    assert before == {file: file.read_bytes() for file in before}


def test_git_ignores_the_store(team):
    slmgate.gate("good")
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert ".slmgate" not in subprocess.check_output(["git", "add", "--all", "--dry-run"], text=True)
