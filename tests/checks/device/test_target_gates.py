"""`--target`, and the targets that a project lists, from the first command to a promotion."""

import shlex

import pytest
from support.targets import require, script
from support.tiny_gguf import tiny_gguf

import slmgate
from slmgate.errors import UsageError

pytestmark = pytest.mark.weights

QUICK = {"timed_requests": 1, "noise_examples": 0, "context_examples": 0, "sustained_seconds": 0}
SERVER = {"flags": "--threads 1 --no-warmup --fit off", "retries": 0}
# It echoes the question. Where the machine has a program `quirk`, that changes the answer and the time.
RUNNER = r"""
echo '{"slmgate": 1, "runtime": {"sh": "1"}, "weights_sha256": "'$(sha256sum <"$0" | cut -c-64)'"}'
seconds=1 prefix=
command -v quirk >/dev/null && eval "$(quirk)"
while read -r line; do
  id=${line#*:} text=${line#*content\":\"}
  times='"first_token_seconds": 0, "last_token_seconds": '$seconds', "completion_tokens": 11'
  echo '{"id": '${id%%,*}', "text": "'$prefix${text%%\"*}'", '$times'}'
done
"""


@pytest.fixture
def two_targets(board, phone, configure, echoes, project):
    """Writes a project with the runner `new`, which has passed its gate on this machine, and two targets."""
    echoes(60)
    script(project / "old", RUNNER + "# old")
    script(project / "new", RUNNER)

    def write(**on_phone):
        listed = {"pi": {"target": board.address}, "phone": {"target": phone.address} | on_phone}
        configure(
            models={name: {"backend": "command", "source": f"./{name}"} for name in ("old", "new")},
            tasks={"t": {"data": "data.jsonl"}},
            gate={"baseline": "old"},
            device=QUICK | {"budgets": {"min_decode_tokens_per_second": 8}, "targets": listed},
        )

    write()
    assert slmgate.gate("new", split="all").passed
    return write


def unsettled(state=None):
    requirements = slmgate.status("new").requirements
    return {one.check for one in requirements if not one.is_settled and state in (None, one.state)}


def test_one_flag_gates_a_gguf_on_a_board_and_a_second_run_copies_nothing(cli, configure, echoes, project, board):
    require("llama-server")
    tiny_gguf(project / "v7.gguf")
    configure(defaults={"llama-server": SERVER}, device=QUICK | {"budgets": {"max_memory_mb": 1}})
    work = ("--data", echoes(3), "--max-tokens", 4, "--target", board.address)
    first = cli("device", "v7.gguf", "--reference", "v7.gguf", *work, "--json", status=1)
    decision, (target,) = first.json, first.json["targets"]
    assert first.stderr.count("Copying v7.gguf") == 1
    manifests = [decision[side]["manifests"]["data"] for side in ("baseline", "candidate")]
    assert [manifest["model"]["backend"] for manifest in manifests] == ["llamacpp", "llama-server"]
    assert manifests[1]["hardware"] == manifests[1]["model"]["hardware"] == decision["resources"]["hardware"]
    assert target["budgets"][0].items() >= {"key": "max_memory_mb", "unit": "MB", "state": "missed"}.items()
    again = cli("run", "v7.gguf", *work, "--json")
    assert "Copying" not in again.stderr and again.json["runs"][0]["reused"] == 3


def test_each_listed_target_is_a_requirement_that_only_its_own_run_meets(two_targets, phone, cli, project):
    phone.tool("quirk", "echo seconds=2")
    assert {check.partition("@")[2] for check in unsettled()} == {"pi", "phone"}
    (step,) = {one.next for one in slmgate.status("new").requirements if one.check.endswith("@pi")}
    assert "fair@phone" in cli(*shlex.split(step)[1:]).stdout
    assert {check.partition("@")[2] for check in unsettled()} == {"phone"}

    decision = slmgate.device("new", "old", split="all")
    speeds = [(one.name, one.decision == "block", one.budgets[0].value) for one in decision.targets]
    assert (decision.decision, speeds) == ("block", [("phone", True, 5), ("pi", False, 10)])
    decision.save("report.md")
    report = (project / "report.md").read_text(encoding="utf-8")
    assert "phone` | 5 tokens/s | 8 tokens/s | **missed** |" in report
    assert "pi` | 10 tokens/s | 8 tokens/s | met |" in report
    assert unsettled() == unsettled("failed") == {"budgets@phone"}
    with pytest.raises(UsageError, match="budgets@phone"):
        slmgate.promote("new")

    two_targets(budgets={"min_decode_tokens_per_second": 4})
    assert slmgate.device("new", "old", target="phone", split="all").passed
    assert slmgate.status("new").ready
    two_targets(budgets={"min_decode_tokens_per_second": 4}, target="adb://")
    assert "fair@phone" in unsettled("open")


def test_answers_that_break_on_one_target_block_until_they_are_waived(two_targets, phone):
    phone.tool("quirk", "echo prefix=x")
    decision = slmgate.device("new", "old", split="all")
    assert decision.decision == "block" and [one.agreement for one in decision.targets] == [0, 1]
    assert slmgate.gate("new", split="all").passed
    assert unsettled("failed") == {"drop@phone"}
    slmgate.waive("new", check="drop@phone", reason="No phone ships yet.", by="team")
    assert slmgate.promote("new").decision == "warn"


def test_a_target_that_is_away_does_not_stop_the_others_or_pass(two_targets):
    two_targets(target="adb://away")
    decision = slmgate.device("new", "old", split="all")
    assert decision.decision == "inconclusive"
    assert "cannot be reached" in decision.targets[0].error
    assert {check.partition("@")[2] for check in unsettled()} == {"phone"}


def test_a_gate_on_a_target_counts_only_for_that_hardware(phone, configure, echoes, project):
    echoes(60)
    models = {name: {"backend": "command", "source": script(project / name, RUNNER + f"# {name}")} for name in "ab"}
    configure(models=models, tasks={"t": {"data": "data.jsonl"}}, gate={"baseline": "a"})
    assert slmgate.gate("b", target=phone.address, split="all").baseline.manifests["t"].hardware.product == "Pixel 8"
    assert slmgate.status("b", target=phone.address).ready and not slmgate.status("b").ready
    phone.tool("getprop", "echo Other")
    assert f"--target {phone.address}" in slmgate.status("b", target=phone.address).requirements[0].next


def test_a_trace_ends_on_the_target(phone, configure, echoes, project):
    phone.tool("quirk", "echo prefix=x")
    models = {name: {"backend": "command", "source": script(project / name, RUNNER + f"# {name}")} for name in "ab"}
    configure(models=models)
    assert slmgate.trace("a", "b", data=echoes(60), target=phone.address).first_bad == f"b on {phone.address}"


def test_a_target_is_never_ignored_in_silence(phone, jsonl, echoes):
    outputs = jsonl("outputs.jsonl", [{"id": "e0", "output": "q 0"}])
    work = {"data": echoes(1), "target": phone.address}
    with pytest.raises(UsageError, match="No model can run on adb://"):
        slmgate.run(outputs, **work)
    with pytest.raises(UsageError, match="cannot run on adb://"):
        slmgate.device(outputs, outputs, **work)


def test_a_sweep_chooses_within_the_targets_memory(phone, configure, echoes, project):
    """The phone kills a server whose model is larger than the 4-bit build."""
    require("llama-server")
    tiny_gguf(project / "tiny.gguf")
    fits = """for word; do case $word in *.gguf) [ $(stat -c %s "$word") -lt 60000 ] || kill -9 $$;; esac; done"""
    phone.tool("small-server", f'{fits}\nexec llama-server "$@"')
    listed = {"phone": {"target": phone.address, "binary": "small-server", "budgets": {"max_load_seconds": 300}}}
    configure(defaults={"llama-server": SERVER}, device=QUICK | {"targets": listed}, gate={"max_unproven_drop": None})
    work = {"data": echoes(3), "max_tokens": 2, "scorer": lambda output, example: float(bool(output))}
    found = slmgate.sweep("tiny.gguf", quantizations=["Q8_0", "Q4_0"], **work)
    large, small = found.rungs
    assert large.decision == "block" and "memory runs out" in large.reasons[0].message
    assert (found.smallest, small.resources.target, small.targets[0].budgets[0].state) == ("Q4_0", "phone", "met")
    assert found.reference_resources.decode_tokens_per_second is None
