import json

import pytest
from support.scoring import example, outcome, score, scoring, tool

from slmgate.data.loading import load_examples
from slmgate.errors import DataError
from slmgate.records import Generation
from slmgate.scorers.matching import first_choice

TOOLS = [
    tool("get_weather", ["city"], city="string", days="integer", metric="boolean"),
    tool("lights.off"),
]
OSLO = {"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}
ROME = {"name": "get_weather", "arguments": {"city": "Rome", "days": 3}}
OFF = {"name": "lights.off", "arguments": {}}
CALL, ARGUMENTS = json.dumps(OSLO), json.dumps(OSLO["arguments"])

FORMS = [
    CALL,
    f"[{CALL}]",
    f"Let me look.\n```json\n{CALL}\n```",
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"<tool_call>{CALL}",
    f"<tool_call>[{CALL}]</tool_call>",
    f"I will use get_weather(city) now. <tool_call>{CALL}</tool_call> It shows weather(forecast).",
    f"<think>maybe lights.off()</think><tool_call>{CALL}</tool_call>",
    f"[TOOL_CALLS] [{CALL}]",
    f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}",
    f'<|python_tag|>{{"name": "get_weather", "parameters": {ARGUMENTS}}}',
    f"<function=get_weather>{ARGUMENTS}</function>",
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    json.dumps({"tool_calls": [{"type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}]}),
    json.dumps({"get_weather": OSLO["arguments"]}),
    json.dumps(['get_weather(city="Oslo", days=2)']),
    'get_weather(city="Oslo", days=2)',
    "[get_weather(days=2.0, city='Oslo')]",
    "get_weather('Oslo', 2)",
    "I'll call `get_weather(city='Oslo', days=2)` for you.",
    "```tool_code\nprint(get_weather(\n  city='Oslo',\n  days=2,\n))\n```",
    "<|tool_call_start|>[get_weather(city='Oslo', days=2)]<|tool_call_end|>",
]
NO_CALLS = [
    "None of these tools can do that.",
    "[]",
    "<tool_call>[]</tool_call>",
    '{"tool_calls": []}',
    "The function get_weather(city, days) only gives forecasts.",
    "get_weather(city) cannot do that.",
    "Neither get_weather() nor lights.off() fits.",
    'A person is like {"name": "Ann", "age": 3}.',
    "Use f(x) = 2x, so f(3) is 6 (see [1]).",
    "```python\nprint(sum([1, 2]))\n```",
]
MALFORMED = [
    CALL[:-1],
    CALL[:18],
    CALL[:4],
    f"<tool_call>{CALL}}}</tool_call>",
    '{"name": "other_tool", "argu',
    CALL.replace('"', "'"),
    "<tool_call>",
    "<tool_call>no idea</tool_call>",
    "Sure. <tool_",
    f"<tool_call>{CALL}</tool_call><tool_call>{CALL[:30]}",
    '{"name": "get_weather", "arguments": "city=Oslo"}',
    '{"name": "get_weather", "arguments": ["Oslo"]}',
    '{"name": "get_weather", "city": "Oslo"}',
    '{"arguments": {"city": "Oslo"}}',
    "<function=get_weather><parameter=city>Oslo",
    "[get_weather(city='Oslo'",
    "get_weather(city=Oslo)",
    "get_weather(city='Oslo', city='Rome')",
    "get_weather(**{'city': 'Oslo'})",
    "get_weather(city='Oslo', days=1e999)",
    "get_weather(city='\\ud800')",
]


def case(*calls):
    return example(list(calls), tools=TOOLS)


@pytest.mark.parametrize("text", FORMS)
def test_reads_each_form(text):
    scored = outcome("tool_calls", case(OSLO), text)
    assert scored.extracted == [OSLO]
    assert scored.scores == {"score": 1, "tool.name": 1, "tool.valid": 1, "tool.values": 1}
    assert outcome("tool_calls", case(), text).failure == "needless call"


@pytest.mark.parametrize(("arguments", "right"), [(ARGUMENTS, 1), (OSLO["arguments"], 1), (ARGUMENTS[:-1], 0)])
def test_reads_native_calls(arguments, right):
    native = Generation("", tool_calls=[{"name": "get_weather", "arguments": arguments}])
    assert (score("tool_calls", case(OSLO), native), score("tool_calls", case(), native)) == (right, 0)


@pytest.mark.parametrize("text", NO_CALLS)
def test_no_call_can_be_right(text):
    assert score("tool_calls", case(), text) == 1
    assert outcome("tool_calls", case(OSLO), text).failure == "no call"


@pytest.mark.parametrize("text", MALFORMED)
def test_a_malformed_call_is_not_no_call(text):
    scored = outcome("tool_calls", case(), text)
    assert (scored.failure, set(scored.scores.values())) == ("malformed call", {0})


def test_arguments_are_never_evaluated(tmp_path):
    marker = tmp_path / "marker"
    assert (
        outcome("tool_calls", case(OSLO), f"get_weather(city=open({str(marker)!r}, 'w'))").failure == "malformed call"
    )
    assert not marker.exists()


@pytest.mark.parametrize(
    ("text", "name", "valid", "failure"),
    [
        ("get_weather(city='Rome', days=2)", 1, 1, "wrong argument"),
        ("get_weather(city='Oslo')", 1, 1, "missing argument"),
        ("get_weather(city='Oslo', days=2, metric=true)", 1, 1, "extra argument"),
        ("get_weather(city='Oslo', days=2, loud=True)", 1, 0, "extra argument"),
        ("get_weather(city='Oslo', days='2')", 1, 0, "invalid argument"),
        ("get_weather(days=2)", 1, 0, "invalid argument"),
        ("lights.off()", 0, 1, "wrong tool"),
        ("forecast(city='Oslo', days=2)", 0, 0, "unknown tool"),
        (f"{CALL}\n{CALL}", 0, 1, "needless call"),
    ],
)
def test_name_validity_and_values_are_scored_apart(text, name, valid, failure):
    scored = outcome("tool_calls", case(OSLO), text)
    assert scored.scores == {"score": 0, "tool.name": name, "tool.valid": valid, "tool.values": 0}
    assert scored.failure == failure


def test_parallel_calls_in_any_order():
    gold = case(OSLO, ROME, OFF)
    assert score("tool_calls", gold, "[lights.off(), get_weather('Rome', 3), get_weather('Oslo', 2)]") == 1
    assert score("tool_calls", gold, "[lights.off(), get_weather('Rome', 2), get_weather('Oslo', 3)]") == 0
    assert score("tool_calls", gold, json.dumps([OSLO, OSLO, OFF])) == 0
    assert outcome("tool_calls", gold, json.dumps([OSLO, OFF])).failure == "missing call"


def test_a_loose_gold_does_not_take_the_call_that_a_strict_one_needs():
    loose = {"name": "get_weather", "arguments": {"city": {"$any": ["Oslo", "Rome"]}, "days": {"$any": [2, 3]}}}
    assert score("tool_calls", case(loose, OSLO), json.dumps([OSLO, ROME])) == 1


def test_optional_arguments_and_comparators():
    gold = case({"name": "get_weather", "arguments": {"city": "Oslo", "days": {"$any": [1], "$optional": True}}})
    scores = [
        score("tool_calls", gold, f"get_weather({given})") for given in ("'Oslo'", "'Oslo', 1", "'Oslo', 2", "'OSLO'")
    ]
    assert scores == [1, 1, 0, 0]
    assert score({"type": "tool_calls", "arguments": {"*": "normalized"}}, gold, "get_weather('OSLO')") == 1


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (example([OSLO]), "no list of `tools`"),
        (example(None, tools=TOOLS), "not a list of"),
        (example("Sorry, no.", tools=TOOLS), "not a list of"),
        (case({"name": "nap", "arguments": {}}), "not among its `tools`"),
        (example([], tools=[tool("f", x="float")]), "not a usable JSON Schema"),
    ],
)
def test_what_cannot_be_graded_is_refused(broken, cause):
    with pytest.raises(DataError, match=f"example 'e-1'.*{cause}"):
        scoring(["tool_calls"], [broken])


def as_python(calls):
    written = (f"{c['name']}({', '.join(f'{k}={v!r}' for k, v in c['arguments'].items())})" for c in calls)
    return f"[{', '.join(written)}]"


@pytest.mark.parametrize("form", [json.dumps, as_python])
def test_every_bfcl_answer_scores_against_itself(shared, form):
    cases = [one for path in sorted((shared / "data" / "bfcl").glob("*.json")) for one in load_examples(path)]
    outputs = [[Generation(form(first_choice(one.expected)[::-1]))] for one in cases]
    scorer = scoring([], cases)
    assert len(cases) == 1240
    assert [(o.example.id, o.reason) for o in scorer.outcomes(cases, outputs) if o.scores["score"] != 1] == []
    shifted = scorer.outcomes(cases, outputs[7:] + outputs[:7])
    assert not any(one.scores["score"] for one in shifted if one.example.expected)


def test_bfcl_files_become_examples(jsonl):
    properties = {"at": {"type": "tuple", "items": {"type": "float"}}, "filter": {"type": "dict"}, "x": {"type": "any"}}
    function = {"name": "find", "parameters": {"type": "dict", "properties": properties, "required": ["at"]}}
    path = jsonl(
        "BFCL_v4_simple.json",
        [{"id": "simple_0", "question": [[{"role": "user", "content": "?"}]], "function": [function]}],
    )
    with pytest.raises(DataError, match="possible_answer"):
        load_examples(path)
    truth = [{"find": {"at": [[1.0, 2.0]], "filter": [{"kind": ["a", "b"]}, ""]}}]
    jsonl("possible_answer/BFCL_v4_simple.json", [{"id": "simple_0", "ground_truth": truth}])
    [loaded] = load_examples(path)
    assert loaded.slices == ("category:simple",)
    texts = ["find(at=(1, 2))", "find(at=[1, 2], filter={'kind': 'b'})", "find(at=[1, 2], filter={'kind': 'c'})"]
    assert [outcome("tool_calls", loaded, text).scores["score"] for text in texts] == [1, 1, 0]
