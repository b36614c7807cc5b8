"""Whatever a model writes is read or called malformed. It never crashes a parser."""

import json

import numpy as np
import pytest
from support.fuzzing import altered, crashes, draws, spliced

from slmgate.scorers.base import Answer
from slmgate.scorers.call_text import MalformedCallError, read_calls
from slmgate.scorers.spans import read_spans
from slmgate.scorers.text import without_reasoning
from slmgate.stats.corpus import Formula

TOOLS = {"f": {"properties": {"x": {"type": "integer"}, "y": {"type": "string"}}}}
CALL = {"name": "f", "arguments": {"x": 1, "y": "a"}}
CALLS = [
    f"<think>Hm.</think><tool_call>{json.dumps(CALL)}</tool_call>",
    '[f(1, y="a")]',
    '["f(x=1)"]',
    'f\n{"x": 1}',
    "<function=f><parameter=x>1</parameter></function>",
    '<invoke name="f"><parameter name="x" string="false">1</parameter></invoke>',
    "<start_function_call>call:f{x:1,y:<escape>a<escape>}<end_function_call>",
    'function<｜tool▁sep｜>f\n```json\n{"x": 1}```',
    'functions.f:0<|tool_call_argument_begin|>{"x": 1}',
    '[TOOL_CALLS]f[ARGS]{"x": 1}',
    "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>",
    '<|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>',
    'analysisHm.assistantcommentary to=functions.f json{"x": 1}',
]
SOURCE = "Ada saw Rome"
SPANS = [
    {"entities": [{"type": "PER", "text": "Ada", "start": 0, "end": 3}, [8, 12, "LOC"]]},
    {"to": {"city": ["Rome"]}},
]
SPAN_TEXTS = [*map(json.dumps, SPANS), "B-PER O S-LOC", "[Ada](PER) saw <LOC>Rome</LOC>", "- PER: Ada\n- LOC: Rome"]
PATCHES = [*"{}[]()<>\"'\\:,=*-\n\0 f1", "1e999", "9" * 5000, "[" * 600 + "]" * 600, '{"a":' * 400, "-" * 900, "**"]


def calls_in(text):
    reply = without_reasoning(text)
    return read_calls(Answer(reply.text, reply.tool_calls), TOOLS)


def damaged(texts, count):
    return [spliced(text, draw, [*PATCHES, *texts]) for draw in draws(count) for text in texts]


def test_calls():
    assert {call.name for text in CALLS for call in calls_in(text) or [None]} == {"f"}
    cases = [*damaged(CALLS, 80), *(json.dumps(altered(CALL, draw)) for draw in draws(200))]
    assert not crashes(calls_in, cases, MalformedCallError)


def test_spans():
    assert all(read_spans(text, SOURCE) for text in SPAN_TEXTS)
    cases = [*damaged(SPAN_TEXTS, 200), *(altered(value, draw) for draw in draws(200) for value in SPANS)]
    assert not crashes(lambda value: read_spans(value, SOURCE), cases, ValueError)


@pytest.mark.parametrize("depth", [50, 150, 400, 900, 5000])
def test_deep_nesting(depth):
    nested = ["[" * depth + "1" + "]" * depth, '{"a":' * depth + "1" + "}" * depth, "f(" * depth + ")" * depth]
    assert not crashes(calls_in, [*nested, *(f"f(x={text})" for text in nested)], MalformedCallError)
    assert not crashes(lambda text: read_spans(text, SOURCE), nested, ValueError)


def test_a_formula_is_refused_or_gives_finite_numbers():
    def evaluate(text):
        formula = Formula(text)
        assert np.isfinite(formula(dict.fromkeys(formula.counts, np.array([[0.0, 3.0], [1e200, 2.0]])))).all()

    formulas = ["errors / words", "mean(2 * tp / (2 * tp + fp), tp)", "exp(-log(sum(a)) ** 0.5)", "max(a, 9 ** 9 ** 9)"]
    for formula in formulas:
        evaluate(formula)
    chains = [sign * length + "a" for sign in ("-", "a+", "a**") for length in (100, 240, 330, 490, 990)]
    assert not crashes(evaluate, [*damaged(formulas, 200), *chains], ValueError)
