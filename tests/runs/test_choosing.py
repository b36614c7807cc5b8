"""Choosing by likelihood, and the metrics that come from an answer's probability."""

import math
import sys

import pytest
from support.server import Server
from support.tiny_models import tiny_model, tiny_tokenizer

import slmgate
from slmgate.backends.likelihoods import likelihood_answer
from slmgate.errors import ConfigError, DataError, UsageError
from slmgate.records import Continuation, Prompting, Request
from slmgate.runs.workspace import Workspace

OPTIONS = [
    {"id": "q1", "question": "Red?", "choices": {"text": ["x", "a rose", "sky"], "label": list("ABC")}, "answer": "B"},
    {"id": "q2", "question": "Blue?", "choices": {"text": ["sky", "mud"], "label": ["1", "2"]}, "answer": "1"},
]
LABELLED = [{"id": f"e{n}", "input": f"text {n}", "expected": ["yes", "no", "maybe"][n % 3]} for n in range(6)]
# It answers as a table says: each input's text, and the probability of that text.
RUNNER = """
import json, math, sys
table = json.load(open(sys.argv[1]))
print('{"slmgate": 1}', flush=True)
for line in sys.stdin:
    request = json.loads(line)
    text, p = table[request["messages"][-1]["content"]]
    extra = {"logprobs": [math.log(p) / 2] * 2} if p and request["logprobs"] else {}
    print(json.dumps({"id": request["id"], "text": text, **extra}), flush=True)
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def likelihood(model, prompt, text, stop=()):
    import torch

    tokens = [*tiny_tokenizer().encode(prompt + text), *stop]
    with torch.no_grad():
        rows = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    return float(rows[range(len(rows)), tokens[1:]][len(prompt) - 1 :].sum())


@pytest.fixture
def run(model, jsonl, configure):
    def chosen(rows, settings=None, **task):
        jsonl("data.jsonl", rows)
        configure(tasks={"t": {"data": "data.jsonl", **task}})
        with Workspace() as project:
            loaded = project.model(slmgate.LoadedModel(model, tiny_tokenizer(), settings=settings or {}))
            return project.run_task(loaded, project.tasks[0])

    return chosen


@pytest.mark.weights
@pytest.mark.parametrize("per_character", [False, True])
def test_the_likeliest_option_is_the_answer(run, model, per_character):
    found = run(OPTIONS, prompt="Q: {{ input }}\nA:", choose={"among": "options", "per_character": per_character})
    for row, outcome, gold in zip(OPTIONS, found.outcomes, "BA", strict=True):
        texts = row["choices"]["text"]
        sums = [likelihood(model, f"Q: {row['question']}\nA:", text) for text in texts]
        assert outcome.generations[0].likelihoods.log_likelihoods == pytest.approx(sums, rel=1e-4)
        merits = [total / (len(text) if per_character else 1) for total, text in zip(sums, texts, strict=True)]
        assert outcome.output == "ABC"[merits.index(max(merits))]
        assert outcome.scores["score"] == (outcome.output == gold)
        share = sums["ABC".index(gold)] - math.log(sum(map(math.exp, sums)))
        assert outcome.counts["gold_probability"]["log_probability"] == pytest.approx(max(share, -20), abs=1e-3)


@pytest.mark.weights
def test_a_label_that_begins_another_must_also_end_the_turn(run, model):
    (outcome,) = run([{"input": "Which?", "expected": 10}], choose=[1, 10], confidence={}).outcomes
    sums = [likelihood(model, "Which?", text, stop=[1]) for text in ("1", "10")]
    assert outcome.generations[0].likelihoods.log_likelihoods == pytest.approx(sums, rel=1e-4)
    (confidence,) = (value for key, value in outcome.counts["confidence"].items() if key.startswith("confidence."))
    assert confidence == pytest.approx(math.exp(max(sums)) / sum(map(math.exp, sums)), rel=1e-3)


@pytest.mark.weights
def test_a_plain_prompt_gets_a_space_and_a_long_one_is_never_cut(run, model):
    rows = [*LABELLED[:3], {"id": "long", "input": "word " * 20, "expected": "no"}]
    first, *_, long = run(rows, {"chat_template": "plain", "context": 64}, choose="labels").outcomes
    found = first.generations[0].likelihoods
    assert found.labels == ["maybe", "no", "yes"]
    assert found.log_likelihoods == pytest.approx([likelihood(model, "text 0", f" {x}") for x in found.labels], 1e-4)
    assert (long.generations[0].finish_reason, long.scores["score"]) == ("context_overflow", 0)


@pytest.mark.weights
def test_a_scorer_gets_the_probabilities_and_a_gate_never_rests_on_the_golds(model, jsonl, configure):
    def seen(output, example):
        assert sum(map(math.exp, example["output_choices"].values())) == pytest.approx(1)
        assert example["output_confidence"] == pytest.approx(math.exp(example["output_choices"][output]))
        return 1

    jsonl("data.jsonl", LABELLED)
    gate = {"metrics": ["*"], "floors": {"*": 1}, "max_unproven_drop": None}
    configure(tasks={"t": {"data": "data.jsonl", "choose": "labels"}}, gate=gate)
    new, old = (slmgate.LoadedModel(one, tiny_tokenizer()) for one in (tiny_model("llama", seed=1), model))
    decision = slmgate.gate(new, old, scorer=seen)
    assert {row.metric: row.critical for row in decision.rows} == {"score": True, "gold_probability": False}
    assert decision.passed
    with pytest.raises(ConfigError, match="only an early warning"):
        slmgate.gate(new, old, policy={"metrics": ["gold_probability"]})


@pytest.mark.weights
def test_a_choice_against_a_generated_answer_draws_a_warning(model, jsonl, configure):
    jsonl("data.jsonl", LABELLED)
    jsonl("old.jsonl", [{"id": row["id"], "output": row["expected"]} for row in LABELLED])
    old = {"source": "old.jsonl", "tasks": {"t": {"choose": None}}}
    configure(models={"old": old}, tasks={"t": {"data": "data.jsonl", "choose": "labels"}})
    decision = slmgate.gate(slmgate.LoadedModel(model, tiny_tokenizer()), "old")
    assert [reason.level for reason in decision.reasons if reason.rule == "choosing"] == ["warn"]
    assert [row.metric for row in decision.rows] == ["score"]


def test_a_model_whose_logits_overflow_chooses_nothing():
    request = Request([], continuations=tuple(Continuation([], "", text, text) for text in "AB"))
    assert likelihood_answer(request, [-math.inf, -math.inf], [False, False]).text == ""
    assert likelihood_answer(request, [math.nan, -1.0], [False, False]).failed


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        ({"choose": "labels"}, UsageError, "cannot give likelihoods"),
        ({"choose": ["yes", "no"]}, DataError, "'e2': its gold \"maybe\" is not among the choices"),
        ({"choose": "options"}, DataError, "needs its options"),
        ({"choose": "labels", "decoding": {"temperature": 1}}, ConfigError, "generates no text"),
        ({"confidence": {}, "gate": {"lower_is_better": ["score"]}}, ConfigError, "counts faults"),
    ],
)
def test_what_cannot_work_is_refused_before_inference(jsonl, configure, task, error, message):
    jsonl("data.jsonl", LABELLED)
    configure(tasks={"t": {"data": "data.jsonl", **task}})
    with Server() as server, pytest.raises(error, match=message):
        slmgate.run(server.url, allow_unpinned=True)
    assert not server.requests


def test_shots_show_the_text_that_is_scored(jsonl, configure):
    jsonl("data.jsonl", OPTIONS[:1])
    jsonl("shots.jsonl", OPTIONS[1:])
    configure(tasks={"t": {"data": "data.jsonl", "choose": "options", "fewshot": "shots.jsonl"}})
    with Workspace() as project:
        (task,) = project.tasks
        (request,) = project.model(str.upper).requests(task, task.examples)
    assert [message["content"] for message in request.messages] == ["Blue?", "sky", "Red?"]


@pytest.fixture
def gate(project, jsonl, configure):
    """Both models get the first 160 of 200 examples right. Each has one confidence for those, and one for the rest."""

    def decide(new, old):
        jsonl("data.jsonl", [{"input": f"q{n}", "expected": "yes"} for n in range(200)])
        (project / "runner.py").write_text(RUNNER)
        models = {}
        for name, (right, wrong) in {"new": new, "old": old}.items():
            jsonl(f"{name}.json", [{f"q{n}": ("yes", right) if n < 160 else ("no", wrong) for n in range(200)}])
            models[name] = {"backend": "command", "source": f"{sys.executable} runner.py {name}.json"}
        task = {"data": "data.jsonl", "confidence": {"threshold": 0.5}}
        task["gate"] = {"metrics": ["calibration_error", "confident_accuracy", "coverage"]}
        configure(models=models, tasks={"t": task})
        return slmgate.gate("new", "old", allow_unpinned=True)

    return decide


def test_a_model_that_is_sure_of_its_mistakes_is_blocked(gate):
    decision = gate(new=(0.95, 0.95), old=(0.95, 0.05))
    assert {row.metric: (round(row.baseline, 6), round(row.candidate, 6), row.verdict) for row in decision.rows} == {
        "score": (0.8, 0.8, "no-significant-change"),
        "brier_score": (0.0025, 0.1825, "regressed"),
        "calibration_error": (0.05, 0.15, "regressed"),
        "confident_accuracy": (1.0, 0.8, "regressed"),
        "confident_errors": (0.0, 0.2, "regressed"),
        "coverage": (0.8, 1.0, "improved"),
    }
    assert decision.decision == "block"
    rows = slmgate.export(decision.baseline.runs[0], output="old.jsonl")
    assert [rows[0]["output_confidence"], rows[-1]["output_confidence"]] == pytest.approx([0.95, 0.05])
    assert slmgate.compare("old.jsonl", "old.jsonl").rows[0].candidate == 0.8
    assert [point.value for point in slmgate.history("calibration_error").points] == pytest.approx([0.05, 0.15])
    assert len(slmgate.history("calibration_error").falls) == 1


def test_a_backend_that_gives_no_probabilities_never_passes(gate, jsonl):
    decision = gate(new=(None, None), old=(0.95, 0.05))
    assert decision.decision == "inconclusive"
    assert any("needs log-probabilities" in reason.message for reason in decision.reasons)
    with pytest.raises(UsageError, match="holds only texts"):
        slmgate.run(["yes"] * 200)


def test_a_baseline_that_was_promoted_without_confidence_gives_its_probabilities(jsonl, configure):
    jsonl("data.jsonl", LABELLED)
    configure(tasks={"t": {"data": "data.jsonl", "confidence": {}}})
    with Workspace() as project:
        (task,) = project.tasks
        promoted = project.model(str.upper).as_promoted("fingerprint", {"t": Prompting()})
        assert [request.logprobs for request in promoted.requests(task, task.examples)] == [True] * len(LABELLED)
