import json
import shutil
from xml.etree import ElementTree

import pytest

import slmgate
from slmgate.errors import UsageError
from slmgate.files.rows import read_rows

SCHEMA = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}


def rules(decision, level=None):
    return {reason.rule for reason in decision.reasons if reason.level == (level or decision.decision)}


def test_an_equal_model_is_proved_from_its_disagreements_and_promoted(traffic, run, finish):
    first = run("equal")
    assert (first.decision, rules(first), first.shadow.labelled) == ("inconclusive", {"needs-labels"}, 0)
    assert first.shadow.inputs < 300 and 20 < first.shadow.labels_left < 80
    with pytest.raises(UsageError, match="more labels"):
        slmgate.promote("equal.jsonl")
    decision, asked = finish("equal")
    assert (decision.decision, decision.proven) == ("pass", True)
    assert all(int(id[1:]) % 20 < 2 for id in asked) and len(asked) <= 80
    assert decision.shadow.inputs < traffic.rows
    (row,) = decision.rows
    assert (row.baseline, row.candidate) == (None, None) and -0.05 <= row.lo < 0 < row.hi
    assert slmgate.promote("equal.jsonl").decisions == [decision.id]


def test_a_worse_model_is_blocked_and_another_seed_does_not_lift_that(traffic, run, finish):
    decision, asked = finish("worse")
    assert (decision.decision, rules(decision)) == ("block", {"critical-regression"})
    assert decision.shadow.labelled == len(asked) <= 60
    assert all(
        (change.baseline.output, change.expected) == ("yes", "yes") for change in decision.changed if change.worse
    )
    assert run("worse", policy={"seed": 5}).decision == "block"
    with pytest.raises(UsageError, match="cannot be promoted"):
        slmgate.promote("worse.jsonl")


def test_a_waiting_shadow_does_not_veto_a_gate(traffic, run, jsonl):
    assert run("equal").decision == "inconclusive"
    jsonl("data.jsonl", [{"id": f"r{n}", "input": f"question {n}", "expected": "yes"} for n in range(900)])
    assert slmgate.gate("equal.jsonl", "old.jsonl", data="data.jsonl").passed
    assert slmgate.promote("equal.jsonl").model == "equal.jsonl"


def test_promote_sees_what_changed_since_the_shadow(traffic, jsonl, configure):
    traffic.model("same", lambda n: n % 20 == 0 or n == 7)
    jsonl("data.jsonl", [{"input": "q", "expected": "yes"}])

    def write(max_drop=0.05, **task):
        configure(tasks={"t": {"data": "data.jsonl", **task}}, gate={"baseline": "old.jsonl", "max_drop": max_drop})

    write()
    assert slmgate.shadow("same.jsonl", traffic="traffic.jsonl").decision == "pass"
    for change, cause in [({"max_drop": 0.01}, "policy"), ({"system": "Be brief."}, "prompt")]:
        write(**change)
        with pytest.raises(UsageError, match=cause):
            slmgate.promote("same.jsonl")
    write()
    slmgate.promote("same.jsonl")
    assert slmgate.shadow("equal.jsonl", traffic="traffic.jsonl").baseline.model == "same.jsonl"


def test_a_waived_block_can_be_promoted(traffic, finish):
    finish("worse")
    slmgate.waive("worse.jsonl", slice="overall", reason="It is cheaper.", by="Ada")
    assert not slmgate.status("worse.jsonl").ready  # The shadow stopped before it had tested the rest.
    assert finish("worse")[0].passed
    assert slmgate.promote("worse.jsonl").decision == "warn"


def test_functions_are_models_too(traffic):
    decision = slmgate.shadow(lambda messages: "yes", lambda messages: "yes ", traffic="traffic.jsonl")
    assert rules(decision) == {"constant-answer"}


def test_answers_that_the_scorer_takes_for_the_same_need_no_label(traffic, run):
    traffic.model("old", answer=lambda n: str(n))
    traffic.model("wordy", answer=lambda n: f"The answer is {n}")
    decision = run("wordy", scorer="number")
    assert (decision.decision, decision.shadow.differ) == ("pass", 0) and decision.shadow.inputs < 150
    assert run("wordy").shadow.differ > 0


def test_too_little_traffic_says_how_much_more_and_a_longer_log_goes_on(traffic, run, finish):
    traffic.write(100)
    decision, _ = finish("equal")
    assert (rules(decision), decision.shadow.state) == ({"needs-traffic"}, "traffic")
    assert 100 < decision.shadow.traffic_needed < 900
    traffic.write(900)
    assert finish("equal")[0].decision == "pass"
    slmgate.promote("equal.jsonl")


def test_a_longer_log_is_no_second_chance_and_an_unfair_start_proves_nothing(traffic, finish, project):
    """The first 60 rows are one kind of input and the rest another, as in a sorted log."""
    traffic.model("old")
    traffic.model("bad_at_first", lambda n: n < 60 and n % 4 == 0)
    traffic.model("bad_later", lambda n: n >= 200 and n % 4 == 0)
    at_once = finish("bad_at_first", policy={"block_any_slice": None})[0]
    shutil.rmtree(project / ".slmgate")
    for rows, model in [(60, "bad_at_first"), (200, "bad_later")]:
        traffic.write(rows)
        finish(model, policy={"min_slice": 61})
    traffic.write()
    assert finish("bad_at_first")[0].shadow.inputs > at_once.shadow.inputs
    assert finish("bad_later")[0].decision == "block"


def test_a_critical_slice_blocks_alone_and_only_its_rows_are_run_further(traffic, finish):
    traffic.write(lang=lambda n: "de" if n % 10 == 0 else "en")
    traffic.model("old")
    traffic.model("new", lambda n: n % 30 == 0)
    decision, _ = finish("new", policy={"critical": ["lang:de"]})
    assert [reason.slice for reason in decision.reasons if reason.level == "block"] == ["lang:de"]
    assert {one.name: one.differ for one in decision.shadow.slices}["lang:en"] == 0


def test_a_critical_slice_that_the_log_lacks_is_not_proved(traffic, run):
    traffic.model("same", lambda n: n % 20 == 0 or n == 7)
    assert run("same").decision == "pass"
    assert rules(run("same", policy={"critical": ["lang:de"]})) == {"underpowered"}
    with pytest.raises(UsageError, match="no slice 'lang:de'"):
        run("same", critical=["lang:de"])


def test_a_repeated_input_keeps_its_weight_and_is_labelled_once(traffic, finish):
    traffic.write(input=lambda n: "popular" if n % 5 == 0 else f"question {n}")
    traffic.model("old")
    traffic.model("new", lambda n: n % 5 == 0)
    decision, asked = finish("new")
    assert (decision.decision, asked) == ("block", ["r0"])
    assert decision.rows[0].delta == pytest.approx(-0.2, abs=0.08)


@pytest.mark.parametrize("asks", [lambda n: f"question {n % 60}", lambda n: f"question {min(n, 20)}"])
def test_copies_of_a_few_inputs_prove_nothing(traffic, run, asks):
    traffic.write(input=asks)
    traffic.model("old")
    traffic.model("new", answer=lambda n: "yes ")
    assert rules(run("new")) == {"needs-traffic"}


def test_the_rows_of_a_cluster_count_as_one(traffic, run, configure):
    traffic.write(user=lambda n: n % 100)
    traffic.model("same", lambda n: n % 20 == 0 or n == 7)
    configure(tasks={"chat": {"data": "traffic.jsonl", "cluster": "user"}})
    assert run("same").shadow.visited == 100


def test_failed_outputs_count_against_the_candidate_and_never_block_it(traffic, run):
    traffic.model("old")
    traffic.model("flaky", answer=lambda n: None if n % 10 == 0 else "yes")
    decision = run("flaky")
    assert (decision.decision, decision.shadow.next, decision.rows[0].missing) == ("inconclusive", [], 90)


def test_two_models_that_give_no_answer_do_not_pass(traffic, run):
    traffic.model("old", answer=lambda n: "I cannot say")
    traffic.model("new", answer=lambda n: "No idea")
    assert rules(run("new", scorer="number")) == {"not-evaluated"}


@pytest.mark.parametrize(("spelling", "every"), [("YES", 1000), ("YES", 2), ("correct", 23)])
def test_labels_in_another_spelling_do_not_turn_losses_into_ties(traffic, finish, project, spelling, every):
    traffic.model("worse", lambda n: n % 8 == 1)
    decision, _ = finish("worse", gold=lambda id: spelling if int(id[1:]) // 8 % every else "yes")
    assert "not-evaluated" in rules(decision, "inconclusive")
    decision.save("report.md")
    assert "Nothing about the score" in (project / "report.md").read_text()


def test_the_logs_own_answers_are_the_baseline(traffic, finish, jsonl):
    turns = lambda n: [{"role": "user", "content": f"question {n}"}, {"role": "assistant", "content": "yes"}]  # noqa: E731
    jsonl("chats.jsonl", [{"id": f"r{n}", "messages": turns(n)} for n in range(900)])
    traffic.write(output=lambda n: "yes")
    for log, baseline in [("chats.jsonl", None), ("traffic.jsonl", "traffic.jsonl")]:
        decision, _ = finish("worse", baseline=baseline, traffic=log)
        assert (decision.decision, decision.baseline.model) == ("block", "logged")


def test_fields_transitions_groups_and_floors_need_no_label(traffic, run, configure, project):
    traffic.write(input=lambda n: f"question {n}" + " about a refund" * (n % 8 == 0))
    (project / "schema.json").write_text(json.dumps(SCHEMA))
    configure(tasks={"t": {"data": "traffic.jsonl", "schema": "schema.json", "scorers": ["fields"]}})
    traffic.model("old", answer=lambda n: json.dumps({"a": n, "b": "x"}))
    traffic.model("new", answer=lambda n: json.dumps({"b": "y" if n % 8 == 0 else "x", "a": n}))
    traffic.model("broken", answer=lambda n: json.dumps({"a": "?" if n % 8 == 0 else n, "b": "x"}))
    shadow = run("new").shadow
    assert [field.name for field in shadow.fields] == ["b"]
    assert (shadow.transitions[0].baseline, shadow.transitions[0].candidate) == ("b: x", "b: y")
    assert shadow.group.startswith(f"{shadow.differ} of the {shadow.differ} disagreements")
    assert rules(run("broken")) == {"floor"}


def test_a_gated_field_blocks_where_both_answers_are_wrong(traffic, finish, configure, jsonl):
    jsonl("data.jsonl", [{"input": "q", "expected": {"a": 1, "b": 1}}])
    configure(tasks={"t": {"data": "data.jsonl"}}, gate={"metrics": ["field.a"], "floors": {"score": 0.5}})
    traffic.model("old", answer=lambda n: json.dumps({"a": n, "b": int(n % 4 > 0)}))
    traffic.model("new", answer=lambda n: json.dumps({"a": n if n % 4 else -1, "b": int(n % 4 > 0)}))
    decision, _ = finish("new", gold=lambda id: {"a": int(id[1:]), "b": 1})
    assert [reason.metric for reason in decision.reasons if reason.level == "block"] == ["field.a"]
    assert rules(decision, "warn") == {"unchecked"}


def test_confirmed_losses_become_incidents(traffic, run, finish, jsonl):
    slmgate.data_add(jsonl("data.jsonl", [{"id": "r1", "input": "other", "expected": "yes"}]), name="kept")
    losses = [change for change in finish("worse")[0].changed if change.worse]
    run("worse", incidents="kept")
    incidents = [
        row.values for row in read_rows("slmgate-datasets/kept/v2.jsonl") if "incident" in row.values.get("slices", ())
    ]
    assert {(row["input"], row["expected"]) for row in incidents} >= {(change.input, "yes") for change in losses}


def test_the_command_exits_3_and_fills_every_report(traffic, cli, project):
    reports = ["--html", "r.html", "--markdown", "r.md", "--junit", "r.xml"]
    done = cli(
        "shadow", "equal.jsonl", "--baseline", "old.jsonl", "--traffic", "traffic.jsonl", "--json", *reports, status=3
    )
    assert done.json["shadow"].keys() >= {"inputs", "differ", "labelled", "next"}
    for name in ("r.html", "r.md", "r.xml"):
        assert "disagreements labelled by a person" in (project / name).read_text()
    assert ElementTree.parse(project / "r.xml").getroot().get("errors") == "1"


def test_q8_against_fp16_on_mmlu_with_the_gold_hidden(shared, jsonl, finish):
    for name in ("fp16", "q8_0"):
        rows = [row.values for row in read_rows(shared / "data/quantized-mmlu" / f"mmlu_{name}.jsonl")]
        jsonl(f"{name}.jsonl", [{"id": row["example_id"], "output": row["output"]} for row in rows])
    jsonl("traffic.jsonl", [{"id": row["example_id"], "input": row["example_id"]} for row in rows])
    gold = {row["example_id"]: row["gold"] for row in rows}
    decision, asked = finish("q8_0", gold.get, baseline="fp16.jsonl", scorer="choice", policy={"max_drop": 0.02})
    assert decision.decision == "pass" and len(asked) <= 10
