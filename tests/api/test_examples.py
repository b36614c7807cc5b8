"""Every public name has a docstring with its arguments, and the example in it runs."""

import doctest
import inspect
import json
import re
from pathlib import Path

import pytest
import yaml
from support.tiny_models import saved, tiny_model, tiny_tokenizer

import slmgate
from slmgate.errors import UsageError

VERBS = [name for name in slmgate.__all__ if name.islower()]
WITH_WEIGHTS = {"build", "canary", "device", "doctor", "measure", "sweep", "LoadedModel", "GateCallback"}
NAMES = [*VERBS, "FunctionModel", "LoadedModel", "GateCallback", "Project"]
MARKS = dict.fromkeys(WITH_WEIGHTS, pytest.mark.weights) | {"log_to_mlflow": pytest.mark.slow}


def old(messages):
    return messages[-1]["content"].upper()


def new(messages):
    return "" if int(messages[-1]["content"].split()[1]) % 4 == 1 else old(messages)


@pytest.fixture
def files(rows, jsonl, configure):
    """The project in which the examples run."""
    jsonl("data.jsonl", rows)
    for name, model in {"prod": old, "next": new, "fixed": lambda messages: old(messages) + " "}.items():
        jsonl(f"{name}.jsonl", [{"id": row["id"], "output": model([{"content": row["input"]}])} for row in rows])
    jsonl("train.jsonl", rows[3:4])
    jsonl("traffic.jsonl", [{"id": row["id"], "input": row["input"]} for row in rows])
    jsonl("incident.jsonl", [{"input": "a new word", "expected": "A NEW WORD"}])
    jsonl("corrections.jsonl", [{"id": "e0", "expected": "WORD ZERO"}])
    jsonl("gsm8k-test.jsonl", [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(3)])
    jsonl("verdicts.jsonl", [{"human": human, "judge": judge} for human, judge in ((1, 1), (1, 1), (0, 0), (0, 1))])
    models = {name: {"source": f"{name}.jsonl"} for name in ("prod", "next", "fixed")}
    configure(models=models, tasks={"words": {"data": "data.jsonl"}}, gate={"baseline": "prod"})


def prepare(name, request):
    """Makes what only this example needs, and gives its further variables."""
    fixture = request.getfixturevalue
    if name == "demo":  # The demo keeps an edited config. Its own models run in test_first_steps.py.
        models = {"prod": {"source": "../prod.jsonl"}, "small": {"source": "../next.jsonl"}}
        config = {"models": models, "tasks": {"t": {"data": "../data.jsonl"}}, "suites": {"full": {"tasks": ["t"]}}}
        Path("slmgate-demo").mkdir()
        Path("slmgate-demo/slmgate.yaml").write_text(yaml.safe_dump(config))
    elif name == "log_to_mlflow":
        fixture("mlflow")
    elif name == "sweep":
        Path("model.F16.gguf").symlink_to(fixture("gguf")("F16"))
        fixture("configure")(tasks={"words": {"data": "data.jsonl"}}, device={"sustained_seconds": 0})
    elif name == "canary":
        fixture("monkeypatch").setenv("HF_DATASETS_CACHE", str(Path("cache").absolute()))
        task = {"task": "facts", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "train.jsonl"}}}
        task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "input", "doc_to_target": 0}
        task |= {"doc_to_choice": ["yes", "no"], "metric_list": [{"metric": "acc"}]}
        Path("harness").mkdir()
        Path("harness/facts.yaml").write_text(json.dumps(task))
    if name not in WITH_WEIGHTS:
        return {}
    from support.training import make_trainer

    saved(network := tiny_model("llama"), Path("checkpoint"))
    trainer = make_trainer(max_steps=3, logging_strategy="no") if name == "GateCallback" else None
    return {"network": network, "tokenizer": tiny_tokenizer(), "trainer": trainer}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in NAMES])
def test_the_example_runs(name, rows, files, request):
    known = {"slmgate": slmgate, "Path": Path, "rows": rows, "old": old, "new": new} | prepare(name, request)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(slmgate, name)), known, name, None, 0)
    failures = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=failures.append)
    assert result.attempted, "The docstring has no example."
    assert not result.failed, "".join(failures)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "GateCallback"])
def test_the_docstring_describes_each_argument(name):
    public = getattr(slmgate, name)
    described = re.findall(r"^    (\w+): ", inspect.getdoc(public).partition("Args:")[2], re.MULTILINE)
    assert set(inspect.signature(public).parameters) <= set(described)


@pytest.mark.parametrize("name", VERBS)
def test_a_misspelt_argument_is_a_usage_error(name, project):
    with pytest.raises(UsageError):
        getattr(slmgate, name)(confg="slmgate.yaml")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: slmgate.gate("next", limit=-1), "`limit` must be a whole number of at least 1, not -1"),
        (lambda: slmgate.gate("next", critical=[1]), r"`critical` must be text or a list of texts, not \[1\]"),
        (lambda: slmgate.gate("next", early_stop="no"), "`early_stop` must be True or False"),
        (lambda: slmgate.plan(drop="5%"), "`drop` must be a number"),
        (lambda: slmgate.list_runs(last=-1), "`last` must be at least 1"),
        (lambda: slmgate.data_add([{"input": "a"}], name="words"), "`file` must be text or a path"),
        (lambda: slmgate.data_add("data.jsonl", name="words", columns={}), "`columns` must be a Columns"),
        (lambda: slmgate.compare("a", "b", polcy={}), "Did you mean 'policy'"),
        (lambda: slmgate.run(), "at least one model"),
    ],
)
def test_a_wrong_argument_is_named(files, call, cause):
    with pytest.raises(UsageError, match=cause):
        call()


def test_one_value_stands_for_a_list_of_one(files):
    assert slmgate.plan(critical="lang:de") == slmgate.plan(critical=["lang:de"])
    assert slmgate.plan(sizes=100) == slmgate.plan(sizes=[100])
    assert slmgate.overlap("train.jsonl", against="data.jsonl").flagged
