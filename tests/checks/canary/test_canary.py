"""The real lm-evaluation-harness on the real small model, with task files that point at local data."""

import json
import subprocess
import sys

import pytest
from support.server import Server

import slmgate

pytestmark = pytest.mark.weights

FACTS = [
    ("What is the capital of France?", ["Paris", "Rome", "Oslo"]),
    ("Which animal barks?", ["a dog", "a cat", "a fish"]),
    ("What colour is grass?", ["green", "purple", "black"]),
    ("How many legs has a spider?", ["eight", "four", "two"]),
    ("Which planet is the largest?", ["Jupiter", "Earth", "Mars"]),
    ("What do bees make?", ["honey", "milk", "wool"]),
    ("Which metal is liquid?", ["mercury", "iron", "gold"]),
    ("What is frozen water?", ["ice", "steam", "water"]),
]
DATA = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}, "test_split": "test"}
TASKS = {
    "facts": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(autouse=True)
def tasks(project, jsonl, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(project / "cache"))
    jsonl("facts.jsonl", [{"question": question, "choices": choices} for question, choices in FACTS])
    (project / "tasks").mkdir()
    for name, keys in TASKS.items():
        (project / f"tasks/{name}.yaml").write_text(json.dumps({"task": name, **DATA, **keys}))


def knowing(share, facts=FACTS):
    answers = {question: choices[0] for question, choices in facts[: round(share * len(facts))]}
    return Server(lambda body: answers.get(body["messages"][-1]["content"], "no idea"))


def test_it_scores_as_the_harness_does_and_runs_on_a_gguf(cli, project, small_model, gguf):
    flags = ("--task", "facts", "--task-folder", "tasks", "--fewshot", 1, "--json")
    decision = cli("canary", gguf("F16"), "--baseline", small_model, *flags).json
    direct = ["--model_args", f"pretrained={small_model},dtype=float32", "--device", "cpu", "--tasks", "facts"]
    direct += ["--include_path", "tasks", "--num_fewshot", "1", "--apply_chat_template", "--log_samples", "-o", "out"]
    quiet = ["env", "HF_HUB_DISABLE_TELEMETRY=1", "HF_UPDATE_DOWNLOAD_COUNTS=0"]
    subprocess.run([*quiet, sys.executable, "-m", "lm_eval", "run", *direct], check=True, capture_output=True)
    samples = [json.loads(line) for line in next(project.glob("out/*/samples_*")).read_text().splitlines()]
    for side, tolerance in (("baseline", 1e-3), ("candidate", 0.2)):
        for ours, theirs in zip(slmgate.export(decision[side]["runs"][0]), samples, strict=True):
            likelihoods = [float(reply[0]) for reply in theirs["filtered_resps"]]
            assert json.loads(ours["output"])["log_likelihoods"] == pytest.approx(likelihoods, abs=tolerance)
            assert ours["scores"] == {"score": theirs["acc"], "acc_norm": theirs["acc_norm"]}
    again = cli("canary", gguf("F16"), "--baseline", small_model, *flags)
    assert (again.json["rows"], again.stderr) == (decision["rows"], "")


@pytest.mark.parametrize(("block", "ruling"), [(False, "warn"), (True, "block")])
def test_a_suites_canary_warns_unless_it_is_set_to_block(configure, block, ruling, jsonl):
    jsonl("t.jsonl", [{"input": "?", "expected": "no idea"}])
    facts = FACTS + [(f"What is twice {n}?", [str(2 * n)]) for n in range(8)]
    jsonl("facts.jsonl", [{"question": question, "choices": choices} for question, choices in facts])
    with knowing(1, facts) as old, knowing(0) as new:
        canary = {"tasks": ["written"], "task_folder": "tasks", "block": block}
        configure(tasks={"t": {"data": "t.jsonl"}}, suites={"full": {"tasks": ["t"], "canary": canary}})
        decision = slmgate.gate(new.url, old.url, suite="full", allow_unpinned=True, policy={"max_unproven_drop": None})
    assert decision.decision == next(reason.level for reason in decision.reasons if reason.rule == "canary") == ruling
    assert [(row.baseline, row.candidate) for row in decision.rows if row.canary] == [(1, 0)]


def test_a_backend_without_likelihoods_says_so_before_it_is_asked(cli):
    with knowing(1) as server:
        arguments = ("canary", server.url, "--baseline", server.url, "--allow-unpinned", "--task-folder", "tasks")
        assert "needs log-likelihoods" in cli(*arguments, "--task", "facts", status=2).stderr
    assert server.requests == []
