"""Episodes against scripted models, so that each way of going wrong can be arranged."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.server import Raw, Server

import slmgate
from slmgate.errors import UsageError
from slmgate.runs.episodes.transcripts import steps_of
from slmgate.store.store import Store

EXAMPLE = Path(__file__).parents[3] / "examples/episodes"
ORDERS = [json.loads(line) for line in (EXAMPLE / "orders.jsonl").read_text().splitlines()]
TOOLS = ORDERS[0]["tools"]
SHOP = {"file": "shop.py", "sandbox": "auto"}


def call(name, **arguments):
    return {"content": None, "tool_calls": [{"function": {"name": name, "arguments": json.dumps(arguments)}}]}


def results(body):
    return [json.loads(message["content"]) for message in body["messages"] if message["role"] == "tool"]


def good(body):
    seen = results(body)
    if not seen:
        return call("find_order", email=body["messages"][0]["content"])
    return call("cancel_order", **seen[0]) if len(seen) == 1 else f"cancelled {seen[0]['order_id']}"


def stops_early(body):
    return f"cancelled {results(body)[0]['order_id']}" if results(body) else good(body)


def order(n):
    email, order_id = f"c{n}@example.com", f"A-{n}"
    calls = [
        {"name": "find_order", "arguments": {"email": email}, "result": {"order_id": order_id}},
        {"name": "cancel_order", "arguments": {"order_id": order_id}, "result": {"cancelled": order_id}},
    ]
    state = {"orders": {email: order_id}, "cancelled": []}
    return {
        "id": f"e{n}",
        "input": email,
        "expected": f"cancelled {order_id}",
        "calls": calls,
        "state": state,
        "tools": TOOLS,
    }


@pytest.fixture
def serving(configure, jsonl, project):
    @contextmanager
    def serve(rows, episode, old=good, new=good, **task):
        jsonl("data.jsonl", rows)
        shutil.copy(EXAMPLE / "shop.py", project)
        with Server(old) as first, Server(new) as second:
            keys = {"name": "m", "weights": "ab" * 32, "retries": 0}
            models = {"old": {"source": first.url, **keys}, "new": {"source": second.url, **keys}}
            configure(models=models, tasks={"t": {"data": "data.jsonl", "episode": episode, **task}})
            yield second

    return serve


def outcomes(model="new", **options):
    (run,) = slmgate.run(model, **options).runs
    with Store(Path(".slmgate")) as store:
        return store.load_run(run.id).outcomes


def test_the_gate_blocks_a_model_that_skips_a_step_and_says_where(serving):
    with serving([order(n) for n in range(60)], {"score": ["answer", "calls"]}, new=stops_early) as server:
        decision = slmgate.gate("new", "old")
    assert decision.decision == "block"
    assert [len(results(body)) for body in server.requests] == [0] * 60 + [1] * 60
    assert (
        "In 60 of 60 lost episodes, the first difference is at step 2: "
        "the baseline calls cancel_order, and the candidate replies to the user."
    ) in [explanation.message for explanation in decision.explanations]
    change = decision.changed[0]
    assert change.baseline.output.startswith('step 2: cancel_order({"order_id": "A-0"}) -> {"cancelled": "A-0"}')
    assert change.candidate.output == "step 2: cancelled A-0"


@pytest.mark.parametrize(("score", "earned"), [("answer", 1), ("calls", 0), ("state", 0)])
def test_executed_tools_change_the_state(serving, score, earned):
    with serving([order(0)], {"score": score, "execute": SHOP}, new=stops_early):
        (right,), (wrong,) = outcomes("old"), outcomes("new")
    assert set(right.scores.values()) == {1}
    assert wrong.scores == {
        "score": earned,
        "episode.answer": 1,
        "episode.calls": 0,
        "episode.state": 0,
        "episode.finished": 1,
    }


@pytest.mark.parametrize(
    ("model", "failure", "steps"),
    [
        (lambda _: call("find_order", email="c0@example.com"), "loop", 3),
        (lambda body: call("find_order", email=str(len(results(body)))), "step limit", 5),
        (lambda body: '<tool_call>{"name": "cancel' if results(body) else good(body), "malformed call", 2),
        (lambda _: call("refund"), "unknown tool", 1),
        (lambda _: Raw("Failed to parse input at pos 3", 500), "malformed output", 1),
    ],
)
def test_a_fault_ends_the_episode_with_its_reason(serving, model, failure, steps):
    with serving([order(0)], {"max_steps": 5}, new=model):
        (outcome,) = outcomes()
    assert (outcome.failure, len(steps_of(outcome))) == (failure, steps)
    assert set(outcome.scores.values()) == {0}


def test_a_model_may_recover_from_an_error(serving):
    def careless(body):
        if not results(body):
            return call("cancel_order", order_id="guess")
        assert "error" in results(body)[0]
        return good({"messages": [body["messages"][0], *body["messages"][3:]]})

    with serving([order(0)], {"score": "state", "execute": SHOP}, new=careless):
        (outcome,) = outcomes()
    assert (outcome.scores["score"], outcome.scores["episode.calls"]) == (1, 0)


def test_a_failed_request_has_no_score_and_the_episode_resumes_at_that_step(serving):
    with serving([order(0)], {}, new=lambda body: Raw("", 503) if len(results(body)) == 2 else good(body)) as server:
        assert outcomes()[0].scores == {}
        server.reply, server.requests = good, []
        assert outcomes(resume=True)[0].scores["score"] == 1
    assert [len(results(body)) for body in server.requests] == [2]


def test_a_packed_run_holds_every_step(serving, project, monkeypatch):
    with serving([order(n) for n in range(3)], {}):
        slmgate.pack(slmgate.run("old").runs[0].id, output="old.slmpack")
        monkeypatch.setenv("SLMGATE_HOME", str(project / "other store"))
        row = slmgate.gate("new", "old.slmpack").rows[0]
    assert (row.baseline, row.missing) == (1, 0)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("episode", "score", "last_prompt"),
    [
        ({}, 0, ["Q: 1", "5", "Q: 2", "7", "Q: 3"]),
        ({"history": "gold"}, 2 / 3, ["Q: 1", "1", "Q: 2", "3", "Q: 3"]),
        ({"turns": "last"}, 1, ["1", "1", "2", "3", "Q: 3"]),
    ],
)
def test_every_turn_is_graded_on_the_gold_history_or_on_the_models_own(serving, episode, score, last_prompt):
    def adds_up(body):
        *earlier, question = (int(message["content"][-1]) for message in body["messages"])
        return str(earlier[-1] + question if earlier else 5)

    with serving(
        [{"messages": chat("1", "1", "2", "3", "3", "6")}], episode, new=adds_up, prompt="Q: {{ input }}"
    ) as server:
        (outcome,) = outcomes()
    assert outcome.scores["score"] == pytest.approx(score)
    assert [message["content"] for message in server.requests[-1]["messages"]] == last_prompt


def test_a_logged_conversation_is_one_episode_whose_results_answer_the_calls(serving):
    messages = chat("c0@example.com")
    for gold in order(0)["calls"]:
        messages.append({"role": "assistant", **call(gold["name"], **gold["arguments"])})
        messages.append({"role": "tool", "content": json.dumps(gold["result"])})
    messages.append({"role": "assistant", "content": "cancelled A-0"})
    with serving([{"messages": messages, "tools": TOOLS}], {"score": "calls"}):
        (outcome,) = outcomes()
    assert (outcome.scores["score"], len(steps_of(outcome))) == (1, 3)


@pytest.mark.parametrize(
    ("change", "episode", "said"),
    [
        ({"calls": None}, {"score": "calls", "execute": SHOP}, "no gold for `score: calls`"),
        ({"expected": None}, {}, "no gold for `score: answer`"),
        ({}, {"score": "state"}, "needs `execute`"),
        ({"calls": [{"name": "refund"}]}, {}, "not among its `tools`"),
        ({"state": {"orders": {}}}, {"execute": SHOP, "score": "state"}, "call of find_order fails"),
        ({"calls": None}, {}, "nothing answers its tools"),
    ],
)
def test_an_episode_that_cannot_be_graded_is_refused_before_any_request(serving, change, episode, said):
    row = {key: value for key, value in (order(0) | change).items() if value is not None}
    if change == {"state": {"orders": {}}}:
        row["calls"] = [{"name": "find_order", "arguments": {"email": "x"}}]
    with serving([row], episode) as server, pytest.raises(UsageError, match=said):
        outcomes()
    assert not server.requests


def test_calls_and_state_may_be_json_text_as_in_a_spreadsheet(serving):
    row = order(0) | {key: json.dumps(order(0)[key]) for key in ("calls", "state", "tools")}
    with serving([row], {"score": "state", "execute": SHOP}):
        assert outcomes()[0].scores["score"] == 1


def test_a_lost_incident_is_played_again_from_its_start(serving):
    with serving([order(0) | {"slices": ["incident"]}], {"score": "calls"}, new=stops_early) as server:
        decision = slmgate.gate("new", "old")
    assert [reason.level for reason in decision.reasons if reason.rule == "incident"] == ["block"]
    assert [len(results(body)) for body in server.requests] == [0, 1, 0, 1]


def test_each_repeat_is_an_episode_of_its_own(serving):
    seeds = []

    def good_the_first_time(body):
        seeds.extend([body["seed"]] * (not results(body)))
        return (good if len(seeds) == 1 else stops_early)(body)

    sampled = {"repeats": 2, "decoding": {"temperature": 1}}
    with serving([order(0)], {"score": "calls"}, new=good_the_first_time, **sampled):
        (outcome,) = outcomes()
    assert (outcome.scores["score"], len(outcome.generations), len(set(seeds))) == (0.5, 5, 2)


def test_a_file_of_outputs_cannot_play_an_episode(serving, jsonl):
    jsonl("outputs.jsonl", [{"id": "e0", "output": "cancelled A-0"}])
    with serving([order(0)], {}), pytest.raises(UsageError, match="cannot play the episodes"):
        slmgate.run("outputs.jsonl")
