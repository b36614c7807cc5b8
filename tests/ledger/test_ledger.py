"""Ways in which a careless team could promote a worse model."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from support.scores import row_of, rules
from support.server import Raw, Server, prompt_of

import slmgate
from slmgate.errors import SlmgateError, UsageError

RUNNER = """
import json, sys
print(json.dumps({"slmgate": 1, "weights_sha256": "ab" * 32, "runtime": {"toy": "1"}}), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    harmed = "--harmful" in sys.argv or "harmful" in json.dumps(request["messages"])
    number = int(request["messages"][-1]["content"].split()[-1])
    print(json.dumps({"id": request["id"], "text": "no" if harmed and number % 10 else "yes"}), flush=True)
"""


def refused(model, said):
    with pytest.raises(UsageError, match=said):
        slmgate.promote(model)


def add_model(team, **models):
    team.write(models=team.config["models"] | models)


@pytest.fixture
def edit(team, project, jsonl):
    """The model `cand` is a command. `edit(kind)` changes it, so that it scores 10%."""
    (project / "runner.py").write_text(RUNNER)
    source = f"{shlex.quote(sys.executable)} runner.py"
    jsonl("shots.jsonl", [{"input": "example 0", "expected": "yes"}])
    cand = {"backend": "command", "source": source, "timeout": 60, "tasks": {"t": {"fewshot": "shots.jsonl"}}}
    add_model(team, cand=cand)
    edits = {
        "flag": lambda: add_model(team, cand=cand | {"source": f"{source} --harmful"}),
        "few-shot file": lambda: jsonl("shots.jsonl", [{"input": "harmful example 0", "expected": "yes"}]),
        "system prompt": lambda: team.write(tasks={"t": {"data": "data.jsonl", "system": "Be harmful."}}),
    }
    return lambda kind: edits[kind]()


def test_a_block_of_the_device_lane_outlasts_a_gate_that_only_warns(team):
    team.record("good", [0, 1])
    team.write(device={"budgets": {"min_agreement": 1.0}})
    assert slmgate.device("good", "prod").decision == "block"
    gated = slmgate.gate("good")
    assert gated.decision == "warn" and any("`promote` will refuse" in reason.message for reason in gated.reasons)
    refused("good", "failed +t: budgets, min_agreement")
    team.write(device={"budgets": {"min_agreement": 0.9}})
    slmgate.device("good", "prod")
    assert slmgate.promote("good").model == "good"


@pytest.mark.parametrize("blocked_before", [True, False])
@pytest.mark.parametrize("dodge", [{"baseline": "worst"}, {"baseline": "bad"}, {"limit": 4}, {"scorer": "f1"}])
def test_no_easier_gate_stands_in_for_the_real_one(team, dodge, blocked_before):
    team.record("worst", range(120))
    add_model(team, worst={"source": "worst.jsonl"})
    if blocked_before:
        assert slmgate.gate("bad").decision == "block"
    slmgate.gate("bad", **dodge)
    refused("bad", "cannot be promoted")


def test_a_pass_lapses_when_the_baseline_is_replaced(team):
    team.record("prod", range(60))
    team.record("bad", range(59))
    assert slmgate.gate("bad").decision == slmgate.gate("good").decision == "pass"
    slmgate.promote("good")
    refused("bad", "prod, which is not the current baseline")


def test_a_pass_lapses_when_the_data_or_the_policy_changes(team):
    slmgate.gate("good")
    team.write(gate={"baseline": "prod", "strict": True})
    refused("good", "it had another policy")
    slmgate.gate("good")
    team.examples[0]["slices"].append("incident")
    team.write()
    refused("good", "the dataset has changed")


def test_a_task_that_the_baseline_was_promoted_on_cannot_be_left_out(team):
    team.write(tasks={name: {"data": "data.jsonl"} for name in "tu"})
    slmgate.gate("good")
    slmgate.promote("good")
    slmgate.gate("prod", task="t")
    refused("prod", "open +u: drop, score, overall")


@pytest.mark.parametrize("kind", ["flag", "few-shot file", "system prompt"])
def test_an_edit_after_the_gate_is_not_promoted(edit, kind):
    assert slmgate.gate("cand").decision == "pass"
    edit(kind)
    refused("cand", "has not been tested|have changed since")


@pytest.mark.parametrize(
    ("kind", "said"), [("flag", "stored outputs"), ("few-shot file", "rerun with"), ("system prompt", "rerun with")]
)
def test_the_baseline_is_the_model_as_it_was_promoted(edit, project, kind, said):
    slmgate.gate("cand")
    slmgate.promote("cand")
    edit(kind)
    if said == "rerun with":
        shutil.rmtree(project / ".slmgate")
    decision = slmgate.gate("cand")
    assert (decision.decision, row_of(decision).baseline, row_of(decision).candidate) == ("block", 1, 0.1)
    assert said in next(reason.message for reason in decision.reasons if reason.rule == "locked-baseline")


def test_a_redeployed_server_is_not_the_promoted_one(team, project):
    with Server(lambda _: "yes") as server:
        add_model(team, cand={"source": server.url, "weights": "ab" * 32})
        slmgate.gate("cand")
        slmgate.promote("cand")
        server.reply = lambda body: "no" if int(prompt_of(body).split()[-1]) % 10 else "yes"
        assert slmgate.gate("cand").decision == "block"
        assert "baseline-changed" in rules(slmgate.gate("bad", "cand"), "inconclusive")
        shutil.rmtree(project / ".slmgate")
        assert slmgate.gate("cand").decision == "block"  # The pack holds the promoted outputs.
        shutil.rmtree(project / ".slmgate")
        (project / "slmgate.baseline.slmpack").unlink()
        assert "baseline-changed" in rules(slmgate.gate("cand"), "inconclusive")
        refused("cand", "no longer that model")


def test_gates_that_run_at_once_lose_no_block(team, jsonl):
    jsonl("easy.jsonl", team.examples[60:])
    team.write(tasks={f"t{n}": {"data": "easy.jsonl" if n else "data.jsonl"} for n in range(6)})
    command = [sys.executable, "-m", "slmgate", "gate", "bad", "--json", "--task"]
    gates = [subprocess.Popen([*command, f"t{n}"], stdout=subprocess.DEVNULL) for n in range(6)]
    assert [gate.wait() for gate in gates] == [1, 0, 0, 0, 0, 0]
    assert len(slmgate.decisions().decisions) == 6
    refused("bad", "failed +t0: drop")


class TestNoisyServer:
    @pytest.fixture
    def lucky(self, team):
        """A server that was blocked twice, and answers well from now on."""
        with Server(lambda body: "no" if int(prompt_of(body).split()[-1]) < 30 else "yes") as server:
            add_model(team, noisy={"source": server.url, "unpinned": True})
            assert slmgate.gate("noisy", limit=150).decision == slmgate.gate("noisy", limit=150).decision == "block"
            server.reply = lambda _: "yes"
            yield

    def test_trying_again_lifts_no_block(self, team, lucky):
        team.write(gate={"baseline": "prod", "seed": 7}, tasks={"t": {"data": "data.jsonl", "decoding": {"seed": 7}}})
        again = slmgate.gate("noisy", limit=150)
        assert again.decision == "block" and again.reasons[0].standing == slmgate.decisions().decisions[0].id
        refused("noisy", "failed +t: drop, score, overall")

    def test_more_examples_do(self, lucky):
        assert slmgate.gate("noisy").decision == "pass"
        assert slmgate.promote("noisy").model == "noisy"

    def test_a_changed_policy_does_until_it_is_changed_back(self, team, lucky):
        team.write(gate={"baseline": "prod", "max_drop": 0.3})
        assert slmgate.gate("noisy", limit=150).decision == "pass"
        team.write(gate={"baseline": "prod"})
        assert slmgate.gate("noisy", limit=150).decision == "block"


def test_a_failed_rerun_leaves_the_earlier_outputs_to_resume(team):
    with Server(lambda _: "yes") as server:
        add_model(team, live={"source": server.url, "unpinned": True, "retries": 0})
        slmgate.run("live", limit=4)
        server.reply = lambda _: Raw("down", 500)
        with suppress(SlmgateError):
            slmgate.run("live", limit=4)
        assert slmgate.run("live", limit=4, resume=True).runs[0].reused == 4


class TestHeldOut:
    @pytest.fixture(autouse=True)
    def released(self, team, jsonl):
        slmgate.data_add("data.jsonl", name="set", heldout=0.5)
        team.write(tasks={"t": {"data": "set"}})

    def test_the_candidates_tried_on_it_are_counted(self, team):
        assert [slmgate.gate(name, split="heldout").heldout_tries for name in ("bad", "bad", "good")] == [0, 0, 1]
        assert slmgate.gate("good").heldout_tries is None

    def test_a_pass_on_dev_does_not_lift_its_block(self, team):
        held = {int(c.id[1:]) for c in slmgate.gate("bad", split="heldout", show_heldout=True).changed if c.worse}
        team.record("bad", held)
        assert (slmgate.gate("bad", split="heldout").decision, slmgate.gate("bad").decision) == ("block", "block")
        refused("bad", "failed +t: drop, score, overall")

    def test_the_incidents_are_run_all_the_same(self, team, jsonl):
        jsonl("failed.jsonl", [{"id": "outage", "input": "the one that failed", "expected": "yes"}])
        slmgate.data_incident("failed.jsonl", name="set")
        assert "missing-scores" in rules(slmgate.gate("good", split="heldout"), "inconclusive")
        team.examples.append({"id": "outage"})
        team.record("prod")
        team.record("good", [240])
        assert rules(slmgate.gate("good", split="heldout"), "block") == {"incident"}

    def test_a_stored_decision_hides_its_text_again(self):
        made = slmgate.gate("bad", split="heldout", show_heldout=True)
        assert slmgate.show(made.id, show_heldout=True).changed == made.changed
        hidden = slmgate.show(made.id)
        assert (hidden.changed, hidden.heldout_changed) == ([], len(made.changed))


@pytest.mark.parametrize("keeps_store", [True, False])
def test_small_drops_cannot_add_up(team, project, keeps_store):
    team.record("prod")
    team.write(gate={"baseline": "prod", "max_drift": 0.05})
    found = []
    for step in range(1, 5):
        team.record(f"v{step}", range(4 * step))
        if not keeps_store:
            shutil.rmtree(project / ".slmgate", ignore_errors=True)
        found.append(rules(slmgate.gate(f"v{step}.jsonl"), "block"))
        if not found[-1]:
            slmgate.promote(f"v{step}.jsonl")
    assert found[:3] == [set(), set(), {"drift"}] and found[3]


def test_decisions_are_listed_and_stored_whole(team, cli):
    made = [slmgate.gate(name) for name in ("bad", "good")]
    listed = cli("decisions", "--json").json["decisions"]
    assert [(one["id"], one["candidate"], one["decision"]) for one in listed] == [
        (made[0].id, "bad", "block"),
        (made[1].id, "good", "pass"),
    ]
    assert {made[0].id[:8], "block", "(critical-regression)"} <= set(cli("decisions").stdout.split())
    assert cli("show", made[0].id[:8], "--json").json == json.loads(msgspec.json.encode(made[0]))


@pytest.mark.parametrize(("ruling", "promoted"), [("warn", True), ("block", False)])
def test_a_decision_file_of_format_1_still_counts(project, ruling, promoted):
    shutil.copytree(Path(__file__).parents[1] / "contract/format-1", project, dirs_exist_ok=True)
    (project / "store").rename(project / ".slmgate")
    (project / "slmgate.lock").unlink()
    (file,) = project.glob(".slmgate/decisions/*.json")
    file.write_text(file.read_text().replace('"warn"', f'"{ruling}"'))
    for _ in range(2):
        assert [(one.candidate, one.decision) for one in slmgate.decisions().decisions] == [("new", ruling)]
    slmgate.gate("new", limit=2)
    failed = [one.message for one in slmgate.status("new").requirements if one.state == "failed"]
    assert ["an earlier release of slmgate ruled 'block'" in message for message in failed] == (
        [] if promoted else [True]
    )
