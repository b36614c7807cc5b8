"""Data, scorers, the policy and the config as Python values."""

import random

import pytest

import slmgate
from slmgate.errors import DataError, UsageError


def shout(messages):
    return messages[-1]["content"].upper()


def dataset_hash(data, **options):
    return slmgate.run(shout, data=data, **options).runs[0].manifest.dataset_sha256


@pytest.mark.slow
def test_rows_in_every_form_are_the_dataset_that_their_file_is(rows, jsonl):
    import datasets
    import numpy
    import pandas
    import polars
    import pyarrow

    rows = [row | {"note": None if i else "first"} for i, row in enumerate(rows[:10])]
    forms = [
        rows,
        (row for row in rows),
        [row | {"slices": numpy.array(row["slices"])} for row in rows],
        pandas.DataFrame(rows),
        pandas.DataFrame(rows).convert_dtypes().set_index("id"),
        polars.DataFrame(rows),
        polars.LazyFrame(rows),
        pyarrow.Table.from_pylist(rows),
        datasets.Dataset.from_list(rows).with_format("numpy"),
    ]
    assert {dataset_hash(form) for form in forms} == {dataset_hash(jsonl("data.jsonl", rows))}


@pytest.mark.slow
def test_class_numbers_are_read_as_their_names(project):
    import datasets

    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["A", "B"]}).class_encode_column("label")
    assert slmgate.run(shout, data=data).runs[0].metrics["score"] == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "holds no examples"),
        (["a question"], "row 1: a row must be a mapping"),
        ([{"input": "a"}, {"input": "b", "photo": object()}], "row 2: a value of type object"),
        ([{"id": 1, "input": "a"}, {"id": 1, "input": "b"}], "row 2: the id '1' is already used"),
        ({"train": [], "test": []}, "one split"),
        (7, "must be a path"),
    ],
)
def test_bad_rows_are_named(project, data, cause):
    with pytest.raises(DataError, match=cause):
        slmgate.run(shout, data=data)


@pytest.mark.parametrize(
    "options",
    [
        {"limit": -1},
        {"limit": 0},
        {"limit": 2.5},
        {"max_tokens": "8"},
        {"concurrency": True},
        {"split": "test"},
        {"policy": ["lang:de"]},
        {"policy": {"critcal": ["lang:de"]}},
        {"policy": {"critical": ["lang:fr"]}},
        {"policy": {"max_drop": 2}},
        {"scorer": 3},
        {"scorer": lambda output: 1},
        {"config": {"taks": {}}},
        {"task": {"sytem": "Answer."}},
        {"limt": 3},
    ],
)
def test_a_wrong_option_is_a_usage_error(rows, options):
    with pytest.raises(UsageError):
        slmgate.gate(shout, shout, data=rows, **options)


@pytest.mark.parametrize("model", [None, 3, b"x", lambda: "", lambda messages, more: ""])
def test_a_wrong_model_is_a_usage_error(rows, model):
    with pytest.raises(UsageError):
        slmgate.run(model, data=rows)


def test_several_scorers_and_a_function_with_details(rows):
    def brief(output, example):
        return {"score": len(output) < 7, "loud": output.isupper(), "reason": "too long"}

    (run,) = slmgate.run(shout, data=rows, scorer=["exact", {"function": brief, "details": ["loud"]}]).runs
    assert run.metrics == {"score": 1, "exact": 1, "brief": 0.05, "loud": 1}


def test_two_scorers_with_one_name_give_different_runs(rows):
    outputs = [row["expected"] for row in rows]
    first, second = (slmgate.run(outputs, data=rows, scorer=s).runs[0] for s in (lambda o, e: 1, lambda o, e: 0))
    assert first.id != second.id


def test_a_config_holds_python_values(rows):
    config = {
        "models": {"prod": shout, "new": {"source": shout, "tasks": {"words": {"prompt": "Say {{ input }}"}}}},
        "tasks": {"words": {"data": rows, "scorers": [lambda output, example: output == example["expected"]]}},
        "gate": {"baseline": "prod"},
    }
    decision = slmgate.gate("new", config=config)
    assert (decision.decision, decision.baseline.model, decision.rows[0].task) == ("block", "prod", "words")


def test_a_task_is_a_mapping(project):
    task = {"name": "echo", "system": "Be loud.", "columns": {"input": "q", "expected": "a", "slices": ["topic"]}}
    (run,) = slmgate.run(shout, task=task, data=[{"q": "hi", "a": "HI", "topic": "greeting"}]).runs
    assert (run.task, run.manifest.prompting.system, run.slices[1].slice) == ("echo", "Be loud.", "topic:greeting")


def test_the_policy_wins_over_a_tasks_own(rows):
    config = {"tasks": {"words": {"data": rows, "gate": {"max_drop": 0.5, "critical": ["lang:de"]}}}}
    worse = [row["expected"] if i % 5 else "" for i, row in enumerate(rows)]
    decision = slmgate.gate(worse, shout, config=config, policy={"max_drop": 0.01})
    assert decision.decision == "block"
    assert {row.slice: row.max_drop for row in decision.rows if row.critical} == {"overall": 0.01, "lang:de": 0.01}


@pytest.mark.parametrize("gold", [lambda n: {"order": n}, lambda n: f"intent {n // 5}"])
def test_a_list_of_outputs_in_another_order_is_refused(project, gold):
    data = [{"id": f"e{n}", "input": f"q{n}", "expected": gold(n)} for n in range(200)]
    good = [gold(n) if n % 4 else "wrong" for n in range(200)]
    shuffled = random.Random(0).sample(good, 200)
    with pytest.raises(DataError, match="another order"):
        slmgate.gate(good[:100] + ["wrong"] * 100, shuffled, data=data)
    by_id = {row["id"]: output for row, output in zip(data, shuffled, strict=True)}
    assert slmgate.gate(good, by_id, data=data).passed


def test_a_list_of_guesses_among_few_labels_is_scored(project):
    data = [{"input": f"q{n}", "expected": "ABCD"[n % 4]} for n in range(200)]
    guesses = random.Random(0).choices("ABCD", k=200)
    assert slmgate.run(guesses, data=data).runs[0].metrics["score"] == pytest.approx(0.25, abs=0.1)
