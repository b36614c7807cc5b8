"""A server's faults, through the command line. None may end in a pass, or be stored as an answer."""

import time
from collections import Counter

import pytest
from support.server import Fault, Raw, Server, prompt_of
from support.stores import is_sound, stored_generations

N = 60
FAULTS = {
    "429": Raw("slow down", 429),
    "500": Raw("oops", 500),
    "html": Raw("<html><body>Please log in</body></html>"),
    "redirect": Raw("", 307, {"Location": "/elsewhere"}),
    "half a body": Fault.HALF_BODY,
    "null content": {"content": None},
    "no choices": Raw({"choices": []}),
    "hang": Fault.HANG,
    "disconnect": Fault.DISCONNECT,
    "huge": Raw(b" " * (17 * 2**20)),
}


@pytest.fixture
def gate(cli, configure, echoes, jsonl):
    echoes(N)
    jsonl("prod.jsonl", [{"id": f"e{i}", "output": f"q {i}"} for i in range(N)])

    def run(server, *flags, status, **keys):
        served = {"source": server.url, "name": "m", "weights": "ab" * 32, "retries": 0, "timeout": 2, **keys}
        configure(models={"served": served})
        arguments = ("gate", "served", "--baseline", "prod.jsonl", "--data", "data.jsonl", "--json")
        return cli(*arguments, *flags, status=status)

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_one_faulty_reply_is_inconclusive_and_only_it_is_asked_again(gate, project, fault):
    with Server(lambda body: FAULTS[fault] if prompt_of(body) == "q 7" else prompt_of(body)) as server:
        (reason,) = [r for r in gate(server, status=3).json["reasons"] if r["level"] == "inconclusive"]
        assert (reason["rule"], reason["examples"]) == ("missing-scores", ["e7"])
        assert len(stored_generations(project / ".slmgate")) == 2 * N - 1
        server.reply, server.requests = prompt_of, []
        assert gate(server, "--resume", status=0).json["decision"] == "pass"
        assert list(map(prompt_of, server.requests)) == ["q 7"]


@pytest.mark.parametrize("fault", ["500", "html", "null content", "hang"])
def test_a_server_that_always_fails_stops_the_run_with_one_line(gate, fault):
    with Server(lambda _: FAULTS[fault]) as server:
        said = gate(server, status=3).stderr.splitlines()[-1]
    assert said.startswith("error: The first 8 requests all failed: http://127.0.0.1")
    assert len(server.requests) < N / 2


def test_a_server_that_is_not_there(gate):
    with Server() as server:
        pass
    assert "connection refused" in gate(server, status=3).stderr


def test_a_server_that_dies_midway_keeps_what_it_gave(gate, project):
    with Server(lambda body: Fault.DIE if prompt_of(body) == "q 30" else prompt_of(body)) as server:
        assert gate(server, status=3, concurrency=1).json["rows"][0]["missing"] == 30
    assert is_sound(project / ".slmgate")
    with Server(port=server.port) as back:
        gate(back, "--resume", status=0)
    assert len(back.requests) == 30


def test_empty_answers_never_pass_even_against_a_baseline_that_is_as_bad(gate, jsonl):
    jsonl("prod.jsonl", [{"id": f"e{i}", "output": "q 0"} for i in range(N)])
    with Server(lambda _: "") as server:
        reasons = gate(server, status=3).json["reasons"]
    assert any("replies are empty" in r["message"] for r in reasons if r["rule"] == "no-signal")


def test_passing_faults_are_retried_and_retry_after_is_honoured(gate):
    asked = {}

    def reply(body):
        times = asked.setdefault(prompt_of(body), [])
        times.append(time.monotonic())
        first = {"q 1": Raw("", 429, {"Retry-After": "1"}), "q 2": Raw("", 503), "q 3": Fault.HALF_BODY}
        return first.get(prompt_of(body), prompt_of(body)) if len(times) == 1 else prompt_of(body)

    with Server(reply) as server:
        gate(server, status=0, retries=1)
    assert Counter(map(len, asked.values())) == {1: N - 3, 2: 3}
    assert asked["q 1"][1] - asked["q 1"][0] >= 1


def test_an_overflow_scores_zero_and_is_no_transport_error(gate):
    refusal = Raw({"error": {"code": "context_length_exceeded"}}, 400)
    with Server(lambda body: refusal if prompt_of(body) < "q 2" else prompt_of(body)) as server:
        decision = gate(server, status=1).json
    assert {change["candidate"]["finish_reason"] for change in decision["changed"]} == {"context_overflow"}


def test_concurrency_is_bounded_and_every_setting_is_sent(gate):
    with Server(delay=0.02) as server:
        gate(server, "--concurrency", 5, status=0)
    assert server.most_at_once == 5
    sent = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "max_tokens": 512, "presence_penalty": 0}
    assert server.requests[0].items() >= sent.items()


def test_replicas_share_the_load_and_cover_for_each_other(gate):
    with Server(delay=0.01) as first, Server(delay=0.01) as second:
        gate(first, status=0, replicas=[second.url])
        assert len(first.requests) + len(second.requests) == N
        assert min(len(first.requests), len(second.requests)) > N / 4
        second.reply = lambda _: Fault.DIE
        gate(first, status=0, replicas=[second.url], retries=2)


def test_another_model_behind_the_same_url_never_gets_the_old_outputs(gate):
    with Server() as server:
        first = gate(server, status=0).json["candidate"]
        server.reply = lambda _: "wrong"
        second = gate(server, status=1).json["candidate"]
    assert first["pinned"] == "declared"
    assert first["runs"] != second["runs"]


def test_unknown_weights_are_refused_unless_accepted(gate):
    with Server() as server:
        assert "--allow-unpinned" in gate(server, status=2, weights=None).stderr
        assert gate(server, "--allow-unpinned", status=0, weights=None).json["candidate"]["pinned"] == "unpinned"
