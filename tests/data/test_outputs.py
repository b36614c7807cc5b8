"""Other tools' outputs and results, and outputs that answer another question."""

import json

import pytest

import slmgate
from slmgate.backends.base import BackendSettings
from slmgate.errors import DataError
from slmgate.files.digests import file_sha256
from slmgate.limits import MAX_OUTPUT_BYTES
from slmgate.runs.replay import Recorded, as_generation
from slmgate.settings import Place

DATA = [
    {"id": "1", "input": "What is 2 + 2?", "expected": "4"},
    {"id": "2", "input": "What is 2 + 20?", "expected": "22"},
]


@pytest.fixture
def run(jsonl):
    def run(outputs, data=DATA):
        jsonl("d.jsonl", data)
        return slmgate.run(jsonl("o.jsonl", outputs).name, data="d.jsonl").runs[0]

    return run


def batch(name, body, status=200):
    return {"id": "batch_req", "custom_id": name, "response": {"status_code": status, "body": body}, "error": None}


def promptfoo(index, output, passed, prompt=0, **more):
    result = {"id": f"random-{output}", "testIdx": index, "promptIdx": prompt, "success": passed, "score": passed / 2}
    failure = {} if passed else {"error": "Expected another output", "failureReason": 1}
    return result | {"vars": {"q": DATA[index % 2]["input"]}, "response": {"output": output}} | failure | more


@pytest.mark.parametrize(
    "outputs",
    [
        [batch("1", {"choices": [{"message": {"content": "4"}}]}), batch("2", {"error": {"message": "busy"}}, 500)],
        [batch("1", {"output": [{"type": "reasoning"}, {"type": "message", "content": [{"text": "4"}]}]})],
        [{"question_id": n, "choices": [{"turns": [text, "later"]}]} for n, text in ((1, "4"), (2, "$ERROR$"))],
    ],
    ids=["batch", "responses", "mt-bench"],
)
def test_another_tools_outputs_are_scored_and_its_failures_are_not(run, outputs):
    summary = run(outputs)
    assert (summary.metrics["score"], summary.errors) == (1, 1)


def test_promptfoo_outputs_are_found_by_their_question(run):
    unnamed = [{"input": row["input"], "expected": row["expected"]} for row in DATA]
    summary = run([{"results": {"results": [promptfoo(0, "4", True), promptfoo(1, "23", False)]}}], unnamed)
    assert (summary.metrics["score"], summary.errors) == (0.5, 0)


def test_an_answer_may_be_the_text_of_its_option(run):
    data = [{"id": "1", "question": "A fruit?", "choices": ["leek", "a plum"], "answer": "a plum"}]
    assert run([{"id": "1", "output": "A plum."}], data).metrics["score"] == 1


def test_promptfoo_results_pair_by_test_and_a_failed_assertion_scores_zero(project):
    def write(name, results):
        (project / name).write_text(json.dumps({"evalId": name, "results": {"results": results}}, indent=1))
        return name

    old = write("old.json", [promptfoo(0, "4", True), promptfoo(1, "22", True), promptfoo(2, "4", True)])
    new = write(
        "new.json", [promptfoo(1, "5", False), promptfoo(0, "4", True), promptfoo(2, None, False, failureReason=2)]
    )
    decision = slmgate.compare(old, new)
    assert [(change.id, change.worse) for change in decision.changed] == [("1", True)]
    assert [reason.examples for reason in decision.reasons if reason.rule == "missing-scores"] == [("2",)]
    both = write("both.json", [promptfoo(0, "4", True), promptfoo(0, "5", False, prompt=1)])
    assert {row.task for row in slmgate.compare(both, both).rows} == {"prompt-0", "prompt-1"}
    with pytest.raises(DataError, match="the same id for different examples"):
        slmgate.compare(old, write("other.json", [promptfoo(0, "4", True, vars={"q": "other"})]))


@pytest.mark.parametrize(
    ("recorded", "errors"),
    [
        ("what is  2+2?\r\n", 0),
        ("Answer briefly.\nQ: What is 2 + 2?\nA:", 0),
        ([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Solve: What is 2 + 2?"}], 0),
        (json.dumps([{"role": "user", "content": "What is\n2 + 2?"}]), 0),
        ("", 0),
        ("What is 2 + 20?", 1),
        ("Q: What is 2 + 2.5?", 1),
        ([{"role": "user", "content": "Capital of Peru?"}], 1),
    ],
)
def test_an_output_for_another_question_has_no_score(run, recorded, errors):
    summary = run([{"id": "1", "input": recorded, "output": "4"}, {"id": "2", "output": "22"}])
    assert summary.errors == errors
    assert not errors or "o.jsonl, line 1, is for another input" in summary.first_error


def test_outputs_for_other_questions_do_not_pass_once_they_are_stored(run, jsonl, monkeypatch):
    data = [{"id": str(n), "input": f"question {n}", "expected": "yes"} for n in range(60)]
    shifted = [{"id": str(n), "input": f"question {n + 1}", "output": "yes"} for n in range(60)]
    with monkeypatch.context() as earlier:
        earlier.setattr(Recorded, "other_questions", lambda *_: {})
        stored = run(shifted, data)
    assert (stored.errors, stored.generated) == (0, 60)
    jsonl("base.jsonl", [{"id": str(n), "output": "yes"} for n in range(60)])
    for candidate in ("o.jsonl", stored.id):
        assert slmgate.gate(candidate, baseline="base.jsonl", data="d.jsonl").decision == "inconclusive"


def test_a_score_with_missing_outputs_is_shown_as_a_range(run, cli):
    data = [{"id": n, "input": f"q{n}", "expected": "ok"} for n in range(10)]
    summary = run([{"id": n, "output": "ok" if n else "no"} for n in range(9)], data)
    assert summary.slices[0].possible == (0.8, 0.9)
    assert "80.0 to 90.0" in cli("show", summary.id).stdout


def test_line_ends_do_not_change_which_model_a_file_is(run, project):
    first = run([{"id": "1", "output": "4"}, {"id": "2", "output": "22"}])
    (project / "o.jsonl").write_bytes((project / "o.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    assert slmgate.run("o.jsonl", data="d.jsonl").runs[0].id == first.id


def test_outputs_without_ids_are_found_by_their_question(run):
    summary = run([{"prompt": row["input"], "predict": "4"} for row in DATA[::-1]])
    assert (summary.metrics["score"], summary.errors) == (0.5, 0)


def test_a_dataset_is_no_file_of_outputs(run):
    with pytest.raises(DataError, match="no row has an `output`"):
        run(DATA)


def test_a_functions_output_has_limits():
    deep = []
    for _ in range(200):
        deep = [deep]
    assert "nested more than 100" in as_generation(deep).error
    assert "longer than" in as_generation("語" * (MAX_OUTPUT_BYTES // 2)).error


def test_a_lock_that_holds_the_hash_of_crlf_bytes_still_matches(project):
    (project / "o.csv").write_bytes(b"id,output\r\n1,4\r\n")
    exact = file_sha256(project / "o.csv")
    recorded = Recorded(BackendSettings(source="o.csv"), Place())
    assert recorded.identity().weights_sha256 != exact
    (project / "slmgate.lock").write_text(json.dumps({"weights_sha256": exact}))
    assert recorded.identity().weights_sha256 == exact


def test_a_store_that_knows_a_file_by_its_crlf_bytes_still_matches(run, project, monkeypatch):
    run([{"id": "1", "output": "4"}, {"id": "2", "output": "22"}])
    (project / "o.csv").write_bytes(b"id,output\r\n1,4\r\n2,22\r\n")
    with monkeypatch.context() as as_released:
        as_released.setattr(Recorded, "identity", Recorded.earlier_identity)
        stored = slmgate.run("o.csv", data="d.jsonl").runs[0].id
    assert slmgate.run("o.csv", data="d.jsonl").runs[0].id == stored
