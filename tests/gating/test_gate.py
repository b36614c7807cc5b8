import json
import shutil

import pytest
from support.scores import row_of, rules
from support.server import Raw, Server, prompt_of

import slmgate
from slmgate.errors import ConfigError, UsageError
from slmgate.runs.model import Model


def served(server, **more):
    return {"source": server.url, "name": "m", "unpinned": True, "retries": 0, **more}


def with_model(team, **models):
    team.write(models=team.config["models"] | models)


def test_the_command_exits_by_its_decision(team, cli):
    blocked = cli("gate", "bad", "--task", "t", "--critical", "lang:de", "--json", status=1).json
    assert {reason["slice"] for reason in blocked["reasons"] if reason["level"] == "block"} == {"overall", "lang:de"}
    assert blocked["policy"]["critical"] == ["lang:de"]
    assert (blocked["baseline"]["model"], blocked["baseline"]["pinned"]) == ("prod", "verified")
    first = blocked["changed"][0]
    assert (first["id"], first["baseline"]["output"], first["candidate"]["score"]) == ("e0", "yes", 0)
    assert [difference["key"] for difference in blocked["differences"]] == ["model.weights_sha256"]
    assert "PASS" in cli("gate", "good").stdout
    assert "same-run" in cli("gate", "prod", "--fail-on", "warn", status=1).stdout


@pytest.mark.parametrize(
    ("gate", "said"),
    [
        ({"critical": ["lang:dee"]}, "Did you mean 'lang:de'"),
        ({"floors": {"schema_valid": 0.9}}, "gate.floors: no task has the metric"),
        ({"floors": {"score": 99.5}}, "gate.floors"),
        ({"metrics": ["field.x"]}, "gate.metrics"),
        ({"slices": {"tier:*": {"max_drop": 0.1}}}, "gate.slices"),
        ({"ranges": {"score": [5, 1]}}, "lowest value to its highest"),
    ],
)
def test_a_rule_that_cannot_fire_is_refused_before_any_inference(team, gate, said):
    with Server() as server:
        team.write(models={"m": served(server)}, gate=gate)
        with pytest.raises(ConfigError, match=said):
            slmgate.gate("m", "m")
        assert server.requests == []


def test_the_config_may_guard_another_task_but_a_flag_or_a_task_may_not(team, jsonl):
    jsonl("other.jsonl", [{"input": "a", "expected": "b", "slices": ["tier:paid"]}])
    tasks = team.config["tasks"] | {"other": {"data": "other.jsonl"}}
    team.write(tasks=tasks, gate={"baseline": "prod", "critical": ["tier:*"]})
    assert slmgate.gate("good", task="t").decision == "pass"
    with pytest.raises(ConfigError, match="--critical"):
        slmgate.gate("good", task="t", critical=["tier:*"])
    for own in ({"gate": {"critical": ["tier:*"]}}, {"cluster": "doc"}):
        team.write(tasks=tasks | {"t": {"data": "data.jsonl", **own}})
        with pytest.raises(ConfigError, match=r"tasks\.t\."):
            slmgate.gate("good", task="t")


def test_a_tasks_own_policy_wins(team):
    team.write(tasks={"t": {"data": "data.jsonl", "gate": {"max_drop": 0.7}}})
    decision = slmgate.gate("bad")
    assert (decision.decision, decision.policy["tasks"]) == ("warn", {"t": {"max_drop": 0.7}})


def test_a_smoke_failure_stops_the_suite(team, jsonl):
    jsonl("basics.jsonl", [{"input": f"basic {n}", "expected": "yes"} for n in range(20)])
    with Server(lambda _: "yes") as old, Server(lambda _: "???") as new:
        tasks = team.config["tasks"] | {"z": {"data": "basics.jsonl", "smoke": True}}
        team.write(models={"old": served(old), "new": served(new)}, tasks=tasks)
        decision = slmgate.gate("new", "old")
        assert (rules(decision), decision.stopped, len(old.requests), len(new.requests)) == ({"smoke"}, "smoke", 20, 20)
        assert "unverified" in rules(decision, "note")


@pytest.mark.parametrize(("smoke", "order"), [(False, ["prod", "good"]), (True, ["prod", "good", "prod"])])
def test_one_model_is_loaded_at_a_time_and_seldom(team, monkeypatch, smoke, order):
    tasks = {name: {"data": "data.jsonl", "prompt": name + "{{ input }}"} for name in "abc"}
    team.write(tasks=tasks | {"a": tasks["a"] | {"smoke": smoke}})
    loaded, loads, generate, close = set(), [], Model.generate, Model.close

    def spy_generate(model, *arguments, **options):
        assert loaded <= {model.name}
        loads.extend({model.name} - loaded)
        loaded.add(model.name)
        return generate(model, *arguments, **options)

    monkeypatch.setattr(Model, "generate", spy_generate)
    monkeypatch.setattr(Model, "close", lambda model: (loaded.discard(model.name), close(model)))
    slmgate.gate("good")
    assert (loads, loaded) == (order, set())


@pytest.mark.parametrize(
    ("again", "ruling", "rule"),
    [("no", "block", "incident"), ("yes", "warn", "incident"), (Raw("", 500), "inconclusive", "missing-scores")],
)
def test_a_failed_incident_is_asked_again_alone(team, again, ruling, rule):
    team.examples[0]["slices"] = ["incident"]
    answers = iter(["no", again])
    with Server(lambda body: next(answers) if prompt_of(body) == "question 0" else "yes") as server:
        with_model(team, new=served(server))
        decision = slmgate.gate("new")
        assert (decision.decision, decision.reasons[0].rule, len(server.requests)) == (ruling, rule, 241)


def test_server_errors_and_empty_replies_are_inconclusive(team):
    with Server(lambda body: Raw("", 500) if prompt_of(body) == "question 200" else "yes") as server:
        with_model(team, new=served(server))
        assert rules(slmgate.gate("new")) == {"missing-scores"}
        server.reply = lambda _: ""
        messages = [reason.message for reason in slmgate.gate("new").reasons if reason.rule == "no-signal"]
        assert messages == ["t: 240 of the candidate's 240 replies are empty. Check the server."]


def test_repeats_are_averaged_and_sampling_is_called_out(team):
    team.write(tasks={"t": {"data": "data.jsonl", "repeats": 2, "decoding": {"temperature": 0.7}}})
    seen = set()

    def wrong_once(body):
        first = prompt_of(body) not in seen
        seen.add(prompt_of(body))
        return "no" if first else "yes"

    with Server(wrong_once) as server:
        greedy = {"source": "prod.jsonl", "tasks": {"t": {"decoding": {"temperature": 0}}}}
        with_model(team, new=served(server), prod=greedy)
        decision = slmgate.gate("new")
    assert (row_of(decision).n, row_of(decision).candidate) == (240, 0.5)
    assert "sampling" in rules(decision, "warn")


@pytest.mark.parametrize(("leaked", "ruling"), [(0, "pass"), (2, "warn"), (3, "block")])
def test_training_data_is_checked(team, project, jsonl, monkeypatch, leaked, ruling):
    for n, example in enumerate(team.examples):
        example["input"] = " ".join(f"w{n}x{k}" for k in range(15))
    team.examples[-1]["slices"] = ["incident"]
    jsonl("train.jsonl", [{"text": e["input"]} for e in [*team.examples[:leaked], team.examples[-1]]])
    with_model(team, good={"source": "good.jsonl", "training_data": ["train.jsonl"]})
    (project / "deep").mkdir()
    monkeypatch.chdir(project / "deep")
    decision = slmgate.gate("good")
    assert (decision.decision, rules(decision)) == (ruling, {"contamination"} if leaked else set())


def test_cut_outputs_are_counted_and_warn_when_they_explain_the_difference(team):
    team.record("bad", range(60), finish_reason="length")
    decision = slmgate.gate("bad")
    assert (decision.candidate.cut_off, "token-limit" in rules(decision, "warn")) == (60, True)
    team.record("good", [239], finish_reason="length")
    assert rules(slmgate.gate("good"), "warn", "note") == {"token-limit"} != rules(slmgate.gate("good"))


def test_held_out_examples_count_but_stay_out_of_sight(team, cli):
    for example in team.examples[:60]:
        example["input"] += " secret"
    team.write()
    cli("data", "add", "data.jsonl", "--name", "set", "--heldout", "0.5")
    team.write(tasks={"t": {"data": "set@1"}})
    hidden, shown = (slmgate.gate("bad", split="heldout", show_heldout=show) for show in (False, True))
    assert (hidden.decision, hidden.changed, hidden.heldout_changed) == ("block", [], len(shown.changed))
    assert "secret" not in repr(hidden) and "secret" in repr(shown.changed)


def test_a_critical_slice_that_the_sample_leaves_empty_warns(team):
    decision = slmgate.gate("good", limit=1, critical=["lang:*"])
    assert sum("has no example" in reason.message for reason in decision.reasons) == 1


def test_early_stop_blocks_on_a_part_and_never_passes_on_one(team):
    stopped, passed = (slmgate.gate(name, early_stop=True) for name in ("bad", "good"))
    assert (rules(stopped), stopped.stopped, row_of(stopped).missing) == ({"critical-regression"}, "early", 0)
    assert row_of(stopped).n < 160
    assert (passed.decision, passed.stopped, row_of(passed).n) == ("pass", None, 240)


def test_a_stored_baseline_is_rescored_and_compare_refuses_to(team, project):
    first = slmgate.gate("good")
    (project / "prod.jsonl").unlink()
    team.examples[239]["expected"] = "no"
    team.write()
    second = slmgate.gate("good", first.baseline.runs[0])
    assert (row_of(second).baseline, row_of(second).worse) == (1, 1)
    assert slmgate.compare(second.baseline.runs[0], second.candidate.runs[0]).rows == second.rows
    with pytest.raises(UsageError, match="different dataset versions"):
        slmgate.compare(first.baseline.runs[0], second.candidate.runs[0])
    with pytest.raises(UsageError, match="different scorers"):
        slmgate.compare(second.baseline.runs[0], slmgate.gate("good", "bad", scorer="f1").candidate.runs[0])


def test_a_judge_without_calibration_cannot_gate_even_through_compare(team, project):
    with Server(lambda _: "yes") as server:
        judge = {"type": "judge", "model": "judge", "rubric": "Is it polite?"}
        with_model(team, judge=served(server))
        team.write(tasks={"t": {"data": "data.jsonl", "scorers": [judge]}})
        decision = slmgate.gate("good", limit=4)
    assert "uncalibrated-judge" in rules(decision, "inconclusive")
    (project / "slmgate.yaml").unlink()
    assert "uncalibrated-judge" in rules(slmgate.compare(*decision.baseline.runs, *decision.candidate.runs))


class TestPromotion:
    def test_only_a_model_that_passed_as_it_is_now(self, team, project):
        slmgate.gate("bad")
        slmgate.gate("bad", limit=2)
        slmgate.gate("bad", "bad")
        slmgate.gate("good")
        team.record("good", [5])
        for name, said in (("bad", "failed +t: drop"), ("good", "has not been tested")):
            with pytest.raises(UsageError, match=said):
                slmgate.promote(name)
        assert not (project / "slmgate.lock").exists()

    def test_the_flag_wins_then_the_lock_then_the_config(self, team, cli, project):
        assert slmgate.gate("good").baseline.model == "prod"
        assert "good" in cli("promote", "good").stdout
        assert str(project) not in (project / "slmgate.lock").read_text()
        shutil.rmtree(project / ".slmgate")
        assert slmgate.gate("bad").baseline.model == "good"
        assert slmgate.gate("bad", "prod").baseline.model == "prod"

    @pytest.fixture
    def promoted(self, team):
        slmgate.gate("good")
        return slmgate.promote("good").weights_sha256

    def test_a_name_that_moved_on_does_not_take_the_baseline_along(self, team, project, promoted):
        shutil.rmtree(project / ".slmgate")
        with_model(team, good={"source": "bad.jsonl"})
        decision = slmgate.gate("good")
        assert (decision.decision, decision.baseline.weights_sha256) == ("block", promoted)

    def test_overwritten_weights_leave_the_stored_outputs_or_an_error(self, team, project, promoted):
        team.record("good", range(60))
        decision = slmgate.gate("good")
        assert (decision.decision, decision.baseline.weights_sha256) == ("block", promoted)
        assert "locked-baseline" in rules(decision, "note")
        shutil.rmtree(project / ".slmgate")
        assert slmgate.gate("good").baseline.weights_sha256 == promoted
        shutil.rmtree(project / ".slmgate")
        (project / "slmgate.baseline.slmpack").unlink()
        with pytest.raises(ConfigError, match="has changed"):
            slmgate.gate("good")

    def test_an_unpinned_server_stands_by_its_stored_outputs(self, team, project):
        with Server(lambda _: "yes") as server:
            with_model(team, live=served(server))
            slmgate.gate("live")
            assert slmgate.promote("live").settings is None
            server.reply = lambda _: "no"
            assert row_of(slmgate.gate("live")).delta == -1

    def test_a_damaged_lock_is_an_error(self, project, promoted):
        lock = project / "slmgate.lock"
        whole = json.loads(lock.read_text())
        for text, said in [
            (json.dumps(whole | {"format": 4}), "Upgrade slmgate"),
            (json.dumps(whole | {"runs": 1}), r"slmgate\.lock cannot be read"),
            ("<<<<<<< HEAD\n{}\n=======\n{}\n>>>>>>> other", "git checkout --ours slmgate.lock"),
        ]:
            lock.write_text(text)
            with pytest.raises(ConfigError, match=said):
                slmgate.gate("bad")


def test_exports_and_packs_compare_as_their_runs_do(team, cli, project):
    team.examples[0]["input"] = "=1+1\r\n"
    team.write()
    decision = slmgate.gate("bad")
    (old,), (new,) = decision.baseline.runs, decision.candidate.runs
    slmgate.export(old, output="old.jsonl")
    slmgate.export(new, output="new.csv")
    cli("pack", old, "--output", "old.slmpack")
    for sides in (("old.jsonl", new), (old, "new.csv"), ("old.slmpack", new)):
        assert slmgate.compare(*sides).rows == decision.rows


def test_a_range_for_files_does_not_shrink_our_own_scores(team):
    team.write(gate={"baseline": "prod", "ranges": {"score": [0, 100]}})
    assert row_of(slmgate.gate("bad")).candidate == 0.75


FAULTS = "def wrong(output, example):\n    return {'score': output != 'yes', 'fault.rude': output == 'no'}\n"


def test_a_ranking_follows_what_the_scorer_says_of_its_direction(team, project):
    (project / "mine.py").write_text(FAULTS)
    scorer = {"type": "python", "function": "mine.py:wrong", "details": ["fault.rude"], "lower_is_better": ["score"]}
    team.write(tasks={"t": {"data": "data.jsonl", "scorers": [scorer]}})
    assert [place.model for place in slmgate.run("bad", "good", "prod").ranking] == ["good", "prod", "bad"]


def test_no_answer_is_a_fault_under_a_pattern_and_earns_no_smoke_score(team, project):
    (project / "mine.py").write_text(FAULTS)
    team.record("bad", range(240), finish_reason="context_overflow")
    scorer = {"type": "python", "function": "mine.py:wrong", "details": ["fault.rude"]}
    tasks = {"t": {"data": "data.jsonl", "scorers": [scorer]}, "z": {"data": "data.jsonl", "smoke": True}}
    team.write(tasks=tasks, gate={"baseline": "prod", "lower_is_better": ["score", "fault.*"]})
    metrics = {run.task: run.metrics for run in slmgate.run("bad").runs}
    assert metrics == {"z": {"score": 0}, "t": {"score": 1, "fault.rude": 1}}
    assert rules(slmgate.gate("bad")) == {"smoke"}
