"""What the gate says of a server's conduct."""

import json
import sys

import pytest
from support.server import Raw, Server, prompt_of

import slmgate
from slmgate.backends.messages import describe_cuts
from slmgate.errors import BackendError
from slmgate.records import Generation

RUNNER = """
import json, sys
runtime, limit, start, template = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]), sys.argv[4]
greeting = {"slmgate": 1, "runtime": {runtime: "1"}, "weights_sha256": sys.argv[5] * 64, "bos_token_id": 1}
print(json.dumps(greeting), flush=True)
for request in map(json.loads, sys.stdin):
    open("asked.log", "a").write("x")
    text = request["messages"][-1]["content"]
    tokens = [*start, *range(9, 9 + len(template + text))]
    reply = {"text": text[-3:], "prompt": template + text, "prompt_token_ids": tokens}
    print(json.dumps({"id": request["id"], "prompt_tokens": min(len(text.split()), limit), **reply}), flush=True)
"""


def levels(decision, rule):
    return [reason.level for reason in decision.reasons if reason.rule == rule]


@pytest.fixture
def runners(project, configure, jsonl):
    (project / "runner.py").write_text(RUNNER)
    jsonl("data.jsonl", [{"input": f"{'word ' * 20 * n}{n:03}", "expected": f"{n:03}"} for n in range(30)])

    def model(runtime="a", limit=9999, start="[1]", template="U:", weights="0"):
        return {
            "backend": "command",
            "source": f"{sys.executable} runner.py {runtime} {limit} {start} {template} {weights}",
        }

    def gate(old, new):
        configure(models={"old": model(**old), "new": model(**new)}, tasks={"t": {"data": "data.jsonl"}})
        return slmgate.gate("new", "old")

    return gate


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [({}, {"weights": "1"}, []), ({}, {"limit": 256}, ["warn"]), ({"limit": 256}, {}, ["inconclusive"])],
)
def test_cut_prompts_are_flagged(runners, old, new, found):
    assert levels(runners(old, new), "cut-prompt") == found


@pytest.mark.parametrize(
    ("counts", "cut"),
    [
        ([(5000, 2048)], True),
        ([(1600, 2048), (1900, 2048), (2200, 2048), (900, 1200)], True),
        ([(1500, 2048), (1520, 2048), (1530, 2048)], False),
        ([(500, 10), (900, 10), (2000, 10)], False),
    ],
)
def test_a_cut_shows_as_too_few_tokens_or_as_a_ceiling(counts, cut):
    generations = [Generation("", prompt_tokens=tokens, prompt_words=words) for words, tokens in counts]
    assert bool(describe_cuts(generations)) == cut


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ({"start": "[1,1]"}, []),
        ({"runtime": "b"}, []),
        ({"runtime": "b", "start": "[1,1]", "weights": "1"}, ["warn"]),
        ({"runtime": "b", "template": "User:"}, ["warn"]),
        ({"runtime": "b", "template": "User:", "weights": "1"}, ["note"]),
    ],
)
def test_the_doctor_runs_once_when_the_runtimes_differ(runners, project, new, found):
    assert levels(runners({}, new), "prompt") == found
    asked = (project / "asked.log").read_text()
    assert levels(runners({}, new), "prompt") == found
    assert (project / "asked.log").read_text() == asked


@pytest.fixture
def gate(configure, echoes, jsonl):
    echoes(60)
    jsonl("prod.jsonl", [{"id": f"e{i}", "output": f"q {i}"} for i in range(60)])

    def run(server, **options):
        configure(models={"served": {"source": server.url, "name": "m", "weights": "ab" * 32, "concurrency": 1}})
        return slmgate.gate("served", "prod.jsonl", data="data.jsonl", **options)

    return run


def test_a_model_whose_output_the_server_cannot_parse_is_blocked(gate):
    broken = Raw({"error": {"message": "Failed to parse input at pos 7"}}, 500)
    with Server(lambda body: prompt_of(body) if int(prompt_of(body)[2:]) % 4 else broken) as server:
        decision = gate(server)
    assert (decision.decision, decision.rows[0].candidate) == ("block", 0.75)


def test_resuming_does_not_get_past_a_change_of_model(gate):
    def reply(body):
        model = "m-20250101" if len(server.requests) < 30 else "m-20250601"
        return Raw({"model": model, "choices": [{"message": {"content": prompt_of(body)}}]})

    with Server(reply) as server:
        with pytest.raises(BackendError, match="and then as"):
            gate(server)
        assert levels(gate(server, resume=True), "changed-model") == ["inconclusive"]


def test_a_dropped_temperature_is_in_the_manifest_and_draws_a_warning(gate):
    refusal = Raw(json.dumps({"error": "`temperature` is deprecated for this model."}), 400)
    with Server(lambda body: refusal if "temperature" in body else prompt_of(body)) as server:
        decision = gate(server)
    assert decision.candidate.manifests["data"].dropped == ("temperature",)
    assert levels(decision, "dropped-setting") == ["warn"]


def test_a_baseline_whose_answers_were_withheld_lets_nothing_pass(gate):
    with Server(lambda _: Raw({"error": {"code": "content_filter"}}, 400)) as server:
        gate(server)
        assert levels(slmgate.gate("prod.jsonl", "served", data="data.jsonl"), "withheld") == ["inconclusive"]
