"""The device lane's figures and rules, on servers whose truth is known."""

import json
import time

import pytest
from support.browser import chromium
from support.server import Raw, Server, prompt_of

N = 60
QUICK = {"timed_requests": 2, "noise_examples": 10, "context_examples": 0, "sustained_seconds": 0}


def ticket(body, **changes):
    number = int(prompt_of(body).split()[-1])
    return json.dumps({"order": number, "currency": "EUR"} | changes)


def answer(text, prompt_tokens):
    choice = {"message": {"content": text}, "finish_reason": "stop"}
    return Raw({"choices": [choice], "usage": {"prompt_tokens": prompt_tokens}})


@pytest.fixture
def lane(cli, configure, jsonl):
    rows = [
        {
            "id": f"e{n}",
            "input": f"{'urgent' if n % 4 == 0 else 'ticket'} {n}",
            "slices": [f"lang:{'de' if n < 20 else 'en'}"],
        }
        | {"expected": {"order": n, "currency": "EUR"}}
        for n in range(N)
    ]
    jsonl("data.jsonl", rows)

    def run(server, *flags, status=0, task=None, **device):
        with Server(ticket) as reference:
            models = {name: {"source": s.url, "unpinned": True} for name, s in (("full", reference), ("ships", server))}
            tasks = {"t": {"data": "data.jsonl", "decoding": {"max_tokens": 20}, **(task or {})}}
            configure(models=models, tasks=tasks, device=QUICK | device)
            return cli("device", "ships", "--reference", "full", *flags or ["--json"], status=status)

    return run


def reasons(decision, rule):
    return [(reason["level"], reason["message"]) for reason in decision["reasons"] if reason["rule"] == rule]


def test_agreement_by_slice_and_field_with_where_it_parts_and_gathers(lane):
    with Server(lambda body: ticket(body, currency="USD") if "urgent" in prompt_of(body) else ticket(body)) as server:
        decision = lane(server, status=1, budgets={"min_agreement": 0.9, "min_field_agreement": 0.8}).json
    rates = {(one["slice"], one["field"]): (one["n"], one["rate"]) for one in decision["agreement"]}
    assert rates["overall", None] == rates["overall", "currency"] == (N, 0.75)
    assert (rates["overall", "order"], rates["lang:de", None]) == ((N, 1), (20, 0.75))
    assert decision["noise_floor"].items() >= {"n": 10, "rate": 1}.items()
    first = decision["first_differences"][0]
    assert (first["id"], first["position"], first["baseline"], first["candidate"]) == ("e0", 26, 'EUR"}', 'USD"}')
    (group,) = [one["message"] for one in decision["explanations"] if one["kind"] == "disagreement"]
    assert group.startswith("15 of 15 outputs that differ have the word 'urgent'")
    assert [level for level, _ in reasons(decision, "agreement")] == ["block", "block"]


def test_the_noise_floor_is_generated_afresh_one_at_a_time(lane):
    def reply(body):
        if len(server.requests) <= N + 2:  # The quality run, after the doctor's two prompts.
            server.most_at_once = 0
            return ticket(body)
        return ticket(body).replace(" ", "  ")

    with Server(reply) as server:
        assert lane(server).json["noise_floor"]["rate"] == 0
    assert server.most_at_once == 1


def test_a_bound_on_what_was_not_measured_is_inconclusive(lane):
    budgets = {"max_memory_mb": 1e6, "max_kl": 9, "min_sustained_ratio": 0, "max_first_token_seconds": 99}
    with Server(ticket) as server:
        decision = lane(server, status=3, budgets=budgets).json
        sampled = lane(server, status=3, task={"decoding": {"temperature": 1}}, budgets={"min_agreement": 0}).json
    assert decision["resources"]["peak_memory_bytes"] is None
    assert [level for level, _ in reasons(decision, "budget") + reasons(decision, "agreement")] == ["inconclusive"] * 3
    assert "greedy" in reasons(sampled, "agreement")[0][1]


def test_set_delays_are_never_undercut_and_break_their_budgets(lane):
    budgets = {"max_first_token_seconds": 0.04, "min_decode_tokens_per_second": 200}
    with Server(ticket, delay=0.05, token_delay=0.05) as server:
        decision = lane(server, status=1, budgets=budgets).json
    assert decision["resources"]["first_token_warm"]["p50"] >= 0.05
    assert len(reasons(decision, "budget")) == 2


def test_a_planted_slow_down_breaks_the_sustained_budget(lane, project):
    streams = []

    def reply(body):
        streams.extend([time.monotonic()] * bool(body["stream"]))
        return ticket(body)

    with Server(reply, token_delay=lambda: 0.01 if time.monotonic() - streams[0] < 2 else 0.1) as server:
        done = lane(server, "--html", "r.html", status=1, sustained_seconds=4, budgets={"min_sustained_ratio": 0.8})
    assert "below `min_sustained_ratio: 0.8`" in " ".join(done.stdout.split())
    with chromium() as browser:
        page = browser.new_page()
        page.goto((project / "r.html").as_uri())
        assert page.locator("#resources polyline").first.is_visible()
        assert "noise floor" in page.inner_text("#agreement")
        starts = "bars => bars.map(bar => bar.offsetLeft)"
        assert set(page.locator("#agreement .fill").evaluate_all(starts)) == {0}


@pytest.mark.parametrize(
    ("holds", "beyond", "status", "levels", "cuts"),
    [
        (200, "refuse", 0, [], False),
        (200, "cut", 0, ["warn"], True),
        (80, "cut", 1, ["block"], True),
        (80, "refuse", 1, ["block"], False),
    ],
)
def test_the_context_limit_and_a_server_that_cuts_in_silence(lane, holds, beyond, status, levels, cuts):
    def reply(body):
        tokens = len(prompt_of(body).split())
        if tokens > holds and beyond == "refuse":
            return Raw("context_length_exceeded", 400)
        return answer(ticket(body), min(tokens, holds))

    with Server(reply) as server:
        decision = lane(server, status=status, context=200, context_examples=8).json
    assert [level for level, _ in reasons(decision, "context")] == levels
    assert decision["context"].items() >= {"limit": 200, "n": 8, "cuts_silently": cuts}.items()
    assert 170 < decision["context"]["prompt_tokens"] <= 180
    sizes = {row["slice"]: row["n"] for row in decision["rows"] if row["metric"] == "score"}
    assert (sizes["overall"], sizes["context:limit"]) == (N, 8)


def test_answers_that_break_at_the_limit_block(lane):
    with Server(lambda body: ticket(body, order=-1) if len(prompt_of(body)) > 500 else ticket(body)) as server:
        decision = lane(server, status=1, context=200, context_examples=8).json
    assert [(r["rule"], r["slice"]) for r in decision["reasons"] if r["level"] == "block"] == [
        ("collapse", "context:limit")
    ]


def test_a_limit_at_which_both_fail_is_said_to_show_nothing(lane):
    """The reference reads the last word, which this prompt makes wrong once there is padding."""
    prompt = "{{ input }}{% if input | length > 500 %} -1{% endif %}"
    with Server(lambda body: answer(ticket(body), len(prompt_of(body).split()))) as server:
        decision = lane(server, task={"prompt": prompt}, context=200, context_examples=8).json
    assert any(level == "note" and "a drop cannot be detected" in text for level, text in reasons(decision, "context"))


def test_a_server_that_fails_its_timing_is_inconclusive_and_keeps_its_quality(lane):
    with Server(lambda body: Raw("no streams", 400) if body["stream"] else ticket(body)) as server:
        decision = lane(server, status=3).json
    assert decision["rows"][0]["candidate"] == 1
    assert "no streams" in reasons(decision, "budget")[0][1]


def test_a_run_and_its_figures_are_carried_home(lane, cli, configure, project):
    tasks, device = {"t": {"data": "data.jsonl"}}, QUICK | {"budgets": {"max_first_token_seconds": 99}}
    with Server(ticket) as server:
        configure(models={"phone": {"source": server.url, "weights": "ab" * 32}}, tasks=tasks, device=device)
        there = {"SLMGATE_HOME": str(project / "there")}
        cli("pack", cli("run", "phone", "--json", env=there).json["runs"][0]["id"], "-o", "phone.slmpack", env=there)
        figures = cli("measure", "phone", "--json", env=there).json
    with Server(ticket) as reference:
        configure(models={"full": {"source": reference.url, "unpinned": True}}, tasks=tasks, device=device)
        home = ("device", "phone.slmpack", "--reference", "full", "--json")
        assert "stored outputs" in reasons(cli(*home, status=3).json, "budget")[0][1]
        (project / "phone.json").write_text(json.dumps(figures))
        decision = cli(*home, "--resources", "phone.json").json
        assert (decision["resources"], decision["agreement"][0]["rate"]) == (figures, 1)
        (project / "phone.json").write_text(json.dumps(figures | {"identity_sha256": "0"}))
        assert "other weights" in cli(*home, "--resources", "phone.json", status=2).stderr


def test_the_first_example_is_shown_once(lane):
    with Server(ticket) as server:
        assert lane(server).stderr.count("The first example") == 1
