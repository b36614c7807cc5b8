"""Functions and outputs as models."""

import asyncio
import dataclasses
import functools
import importlib
import sys

import pytest

import slmgate
from slmgate.errors import DataError, UsageError
from slmgate.runs.function import FunctionModel


def shout(messages):
    return messages[-1]["content"].upper()


def bad_in_german(messages):
    return "" if int(messages[-1]["content"].split()[1]) % 4 == 1 else shout(messages)


def only_run(model, rows, **options):
    (run,) = slmgate.run(model, data=rows, **options).runs
    return run


def test_a_function_that_is_worse_in_one_slice_is_blocked(rows):
    def grade(output, example):
        return output == example["expected"]

    decision = slmgate.gate(bad_in_german, shout, data=rows, scorer=grade, policy={"critical": ["lang:de"]})
    assert decision.decision == "block"
    assert {(row.slice, row.critical, row.delta) for row in decision.rows if row.slice.startswith("lang")} == {
        ("lang:de", True, -0.5),
        ("lang:en", False, 0),
    }
    assert (decision.candidate.model, decision.candidate.pinned) == ("bad_in_german", "unpinned")


def test_lambdas_share_neither_a_name_nor_outputs_nor_a_block(rows):
    decision = slmgate.gate(lambda m: "", lambda m: shout(m), data=rows, resume=True)
    assert (decision.decision, decision.candidate.model, decision.baseline.model) == ("block", "lambda", "lambda (2)")
    assert slmgate.gate(lambda m: shout(m), shout, data=rows, resume=True).decision == "pass"
    assert slmgate.gate(lambda m: "", shout, data=rows, resume=True).decision == "block"
    with pytest.raises(UsageError):
        slmgate.promote(lambda m: shout(m))


def test_outputs_are_reused_only_under_the_same_version(rows):
    assert [only_run(shout, rows, resume=True).generated for _ in range(2)] == [200, 200]
    assert [only_run(FunctionModel(shout, version=v), rows).generated for v in (1, 1, 2)] == [200, 0, 200]


class Pipeline:
    def __init__(self, ending):
        self.settings = {"ending": ending}

    def __call__(self, messages):
        return shout(messages) + self.settings["ending"]


def ending_with(ending):
    return lambda messages: shout(messages) + ending


def from_settings(ending):
    settings = dataclasses.make_dataclass("Settings", ["ending"])(ending)
    return lambda messages: shout(messages) + settings.ending


def from_source(ending):
    return eval(f"lambda messages: shout(messages) + {ending!r}")


def from_global(ending):
    return eval("lambda messages: messages[-1]['content'].upper() + ENDING", {"ENDING": ending})


@pytest.mark.parametrize(
    "make",
    [
        ending_with,
        from_source,
        from_global,
        Pipeline,
        from_settings,
        lambda ending: Pipeline(ending).__call__,
        lambda ending: functools.partial(lambda messages, end: shout(messages) + end, end=ending),
        lambda ending: lambda messages, end=ending: shout(messages) + end,
    ],
)
def test_different_functions_with_one_name_and_version_share_no_outputs(rows, make):
    runs = [only_run(FunctionModel(make(ending), version="1"), rows[:5]) for ending in ("", "x", "")]
    assert [(run.metrics["score"], run.generated) for run in runs] == [(1, 5), (0, 5), (1, 0)]


def test_two_functions_that_cannot_be_told_apart_are_refused(rows):
    def asking(pipeline):
        return FunctionModel(lambda messages: pipeline(messages), version="1")

    with pytest.raises(UsageError, match="Give each its own"):
        slmgate.gate(asking(Pipeline("x")), asking(Pipeline("")), data=rows)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit"), (lambda: None, "None"), (object, "type object")],
)
def test_a_failure_is_a_missing_score_with_its_cause(rows, answer, cause):
    async def awaited(messages):
        return answer()

    for model in (lambda messages: answer(), awaited):
        run = only_run(model, rows[:3])
        assert run.errors == 3
        assert cause in run.first_error
    assert slmgate.gate(lambda messages: answer(), shout, data=rows).decision == "inconclusive"


def test_async_functions_run_together_on_one_loop_inside_a_running_loop(rows):
    loops, eight = set(), asyncio.Barrier(8)

    async def answer(messages):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(eight.wait(), 20)
        return shout(messages)

    async def notebook():
        return [only_run(answer, rows[:16]).metrics["score"] for _ in range(2)]

    assert asyncio.run(notebook()) == [1, 1]
    assert len(loops) == 1


def test_a_batched_function_gets_lists_and_must_answer_each(rows):
    sizes = []

    def answer(conversations):
        sizes.append(len(conversations))
        return [shout(messages) for messages in conversations]

    assert only_run(FunctionModel(answer, batch_size=64), rows).metrics["score"] == 1
    assert sizes == [64, 64, 64, 8]
    assert only_run(FunctionModel(lambda batch: answer(batch)[1:], batch_size=64), rows).errors == 200


def test_a_function_cannot_change_what_the_other_side_is_asked(project):
    rows = [{"messages": [{"role": "user", "content": f"q {i}"}], "expected": f"Q {i}"} for i in range(60)]

    def spoil(messages):
        messages[-1]["content"] = "spoilt"
        return ""

    assert [run.metrics["score"] for run in slmgate.run(spoil, shout, data=rows).runs] == [0, 1]


def test_a_function_may_take_tools_and_return_calls(project):
    tool = {"type": "function", "function": {"name": "ring", "parameters": {"type": "object", "properties": {}}}}
    rows = [{"input": "Ring.", "tools": [tool], "expected": [{"name": "ring", "arguments": {}}]}]

    def call(messages, tools):
        made = {"function": {"name": tools[0]["function"]["name"], "arguments": "{}"}}
        return {"role": "assistant", "content": None, "tool_calls": [made]}

    assert only_run(call, rows).metrics["score"] == 1


def test_outputs_in_every_form_are_one_model(rows):
    import pandas

    outputs = [row["expected"] if i < 150 else "" for i, row in enumerate(rows)]
    table = [{"id": row["id"], "output": output} for row, output in zip(rows, outputs, strict=True)][::-1]
    forms = [
        outputs,
        iter(outputs),
        pandas.Series(outputs),
        table,
        pandas.DataFrame(table),
        {row["id"]: row["output"] for row in table},
        {row["input"]: output for row, output in zip(rows, outputs, strict=True)},
    ]
    assert len({(run.id, run.metrics["score"]) for run in (only_run(form, rows) for form in forms)}) == 1
    assert only_run(outputs, rows).metrics["score"] == 0.75
    assert only_run([row["expected"] for row in rows], rows, limit=20).metrics["score"] == 1


def test_outputs_that_do_not_fit_the_examples_are_refused(rows):
    for outputs, cause in [
        (["A"] * 199, "199 outputs for 200 examples"),
        ({"other": "A"}, "No key"),
        ([{"id": "e0", "input": "word 1", "output": "WORD 0"}], "another input"),
    ]:
        with pytest.raises(DataError, match=cause):
            only_run(outputs, rows)
    assert only_run({"e0": "WORD 0"}, rows).errors == 199


def test_a_function_cannot_hide_its_wrong_answers_by_raising(rows):
    assert not slmgate.gate(lambda messages: bad_in_german(messages) or 1 / 0, shout, data=rows)
    assert not slmgate.gate(bad_in_german, shout, data=rows, scorer=lambda output, example: output[0] == "W")


def test_functions_are_shadowed_and_traced(rows, jsonl):
    traffic = jsonl("traffic.jsonl", [{"id": row["id"], "input": row["input"]} for row in rows])
    labels = jsonl("labels.jsonl", [{"id": row["id"], "expected": row["expected"]} for row in rows])
    assert slmgate.shadow(bad_in_german, shout, traffic=traffic, labels=labels, scorer="exact").decision == "block"
    traced = slmgate.trace(shout, lambda messages: shout(messages), bad_in_german, data=rows)
    assert (traced.first_bad, traced.passed) == ("bad_in_german", False)


@pytest.mark.parametrize(
    "code",
    [
        "class Pipeline:\n  def clean(self, text): return {}\n"
        "  def answer(self, m): return self.clean('a')\nmodel = Pipeline().answer",
        "class Base:\n  def clean(self, text): return {}\n"
        "class Own(Base):\n  def __call__(self, m): return self.clean('a')\nmodel = Own()",
        "class Tool:\n  @staticmethod\n  def clean(text): return {}\ntool = Tool()\ndef model(m): return "
        "tool.clean('a')",
    ],
)
def test_an_edit_to_a_method_that_a_function_calls_is_a_new_model(project, monkeypatch, code):
    def generated(body):
        (project / "pipeline.py").write_text(code.format(body))
        sys.modules.pop("pipeline", None)
        model = slmgate.FunctionModel(importlib.import_module("pipeline").model, version="1")
        return slmgate.run(model, data=[{"input": "q", "expected": "a"}]).runs[0].generated

    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert [generated(body) for body in ("text", "text", "text[:0]")] == [1, 0, 1]
