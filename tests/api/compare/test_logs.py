import json
from pathlib import Path

import pytest
from support.scores import row_of, rules

import slmgate
from slmgate.errors import DataError

INSPECT = Path(__file__).parent / "inspect"
STAMP = "2026-01-02T03-04-05.678"


def samples(strict, flexible):
    return [
        {"doc_id": n, "doc": {"q": n}, "doc_hash": f"h{n}", "target": "1", "filtered_resps": ["1"]}
        | {"filter": name, "metrics": ["exact_match"], "exact_match": float(n < right)}
        for name, right in (("strict", strict), ("flexible", flexible))
        for n in range(100)
    ]


@pytest.fixture
def harness(jsonl, project):
    def write(folder, **tasks):
        results = {"results": {}, "configs": {task: {} for task in tasks}, "model_name": folder}
        for task, rows in tasks.items():
            path = jsonl(f"{folder}/samples_{task}_{STAMP}.jsonl", rows)
        results["config"] = {"model_args": "api_key=sk-secret"}
        (project / folder / f"results_{STAMP}.json").write_text(json.dumps(results, indent=2))
        return path

    return write


def test_filters_are_never_averaged(harness):
    old, new = harness("old", gsm8k_cot=samples(80, 90)), harness("new", gsm8k_cot=samples(60, 95))
    decision = slmgate.compare(old, new)
    assert [(row.task, row.metric, row.n, row.delta) for row in decision.rows] == [
        ("gsm8k_cot", "score", 100, -0.2),
        ("gsm8k_cot", "exact_match,flexible", 100, 0.05),
    ]
    assert (decision.decision, decision.baseline.model, "sk-secret" in repr(decision)) == ("block", "old", False)
    assert row_of(slmgate.compare(old, new, score_key="exact_match,flexible")).delta == 0.05


def test_old_logs_have_no_filter_and_hide_under_json(jsonl):
    def old_form(rows):
        return [{key: value for key, value in row.items() if key not in ("filter", "metrics")} for row in rows]

    files = jsonl("a.json", old_form(samples(80, 90))), jsonl("b.json", old_form(samples(60, 95)))
    assert [row.delta for row in slmgate.compare(*files).rows] == [-0.2, 0.05]


def test_a_position_that_holds_another_document_is_refused(harness):
    moved = [{**row, "doc_hash": "other"} if row["doc_id"] == 3 else row for row in samples(80, 90)]
    with pytest.raises(DataError, match="doc_hash: 3"):
        slmgate.compare(harness("old", a=samples(80, 90)), harness("new", a=moved))


def test_a_folder_holds_all_tasks_and_a_lost_one_is_inconclusive(harness):
    harness("old", a=samples(80, 90), b=samples(80, 90))
    lone = harness("new", a=samples(80, 90))
    decision = slmgate.compare("old", "new")
    assert (decision.decision, decision.reasons[0].message) == ("inconclusive", "b: the candidate has no run of it.")
    assert slmgate.compare("old", "new", task="a").decision == "pass"
    lone.unlink()
    with pytest.raises(DataError, match="--log_samples"):
        slmgate.compare("old", "new")


def test_an_unbounded_metric_is_not_taken_for_the_score(harness):
    rows = [{**row, "metrics": ["perplexity", "exact_match"], "perplexity": -3.5} for row in samples(80, 90)[:100]]
    assert row_of(slmgate.compare(harness("old", a=rows), harness("new", a=rows))).baseline == 0.8


@pytest.mark.parametrize("kind", ["samples", "results"])
def test_real_lm_eval_logs(shared, project, kind):
    decision = slmgate.compare(*sorted((shared / "data/logs/lm-eval-0.4.9").glob(f"{kind}_*")))
    row = row_of(decision)
    assert (row.task, row.n, row.worse, row.better, decision.baseline.model) == ("gsm8k", 3, 0, 1, "gemma3:12b-u1")


def test_inspect_epochs_are_reduced_before_pairing(project):
    decision = slmgate.compare(INSPECT / "old.eval", INSPECT / "new.eval", slice_keys=["metadata.size"])
    assert (row_of(decision).task, row_of(decision).n, row_of(decision).delta) == ("sums", 6, -0.25)
    assert row_of(decision, "size:large", "shape.digits").delta == -0.5
    assert [(change.id, change.candidate.score) for change in decision.changed] == [("4", 0.5), ("5", 0)]


@pytest.mark.parametrize(("name", "missing"), [("errored.json", 1), ("killed.eval", 3)])
def test_an_inspect_run_with_gaps_is_inconclusive_even_against_itself(project, name, missing):
    for baseline in ("old.eval", name):
        decision = slmgate.compare(INSPECT / baseline, INSPECT / name)
        assert rules(decision, "inconclusive") == {"missing-scores", "unproven"}
        assert (row_of(decision).n, row_of(decision).missing, row_of(decision).worse) == (6, missing, 0)


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: data[:3000] + bytes(500) + data[3500:]])
def test_a_damaged_inspect_log_is_refused(project, damage):
    (project / "bad.eval").write_bytes(damage((INSPECT / "new.eval").read_bytes()))
    with pytest.raises(DataError, match=r"bad\.eval cannot be read"):
        slmgate.compare(INSPECT / "old.eval", "bad.eval")
