"""Reasoning and tool calls as each model family writes them."""

import pytest
from support.scoring import example, outcome, score, tool

TOOLS = [tool("book_room", city="string", nights="integer", extras="array"), tool("ping")]
BOOKING = example([{"name": "book_room", "arguments": {"city": "Oslo, {NO}", "nights": 2}}], tools=TOOLS)
NO_CALL = example([], tools=TOOLS)
JSON = '{"city": "Oslo, {NO}", "nights": 2}'
THOUGHT = "<|channel|>analysis<|message|>Maybe ping().<|end|><|start|>assistant"

REASONED = [
    f"{THOUGHT}<|channel|>final<|message|>refund<|return|>",
    f"{THOUGHT}<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant<|channel|>final<|message|>refund",
    "analysisThey want money back.assistantfinalrefund",
    "<|channel>thought\nHm.<channel|>refund",
    "Hm.<channel|>refund",
    "<seed:think>Hm.</seed:think>refund",
    "◁think▷Hm.◁/think▷refund",
    "<think>Hm.</think><|begin_of_box|>refund<|end_of_box|>",
]
CALLS = [
    "<start_function_call>call:book_room{city:<escape>Oslo, {NO}<escape>,nights:2}<end_function_call>",
    '<|channel>thought\nHm.<channel|><|tool_call>call:book_room{city:<|"|>Oslo, {NO}<|"|>,nights:2}<tool_call|>',
    "<tool_call>book_room<arg_key>city</arg_key><arg_value>Oslo, {NO}</arg_value>"
    "<arg_key>nights</arg_key><arg_value>2</arg_value></tool_call>",
    f"book_room\n{JSON}",
    f"{THOUGHT}<|channel|>commentary to=functions.book_room <|constrain|>json<|message|>{JSON}",
    f"{THOUGHT} to=functions.book_room<|channel|>commentary json<|message|>{JSON}<|call|>",
    f"analysisBook it.assistantcommentary to=functions.book_room json{JSON}",
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>book_room<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>book_room\n```json\n{JSON}\n```<｜tool▁call▁end｜>",
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="book_room">\n'
    '<｜DSML｜parameter name="city" string="true">Oslo, {NO}</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="nights" string="false">2</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    f"<|tool_call_begin|>functions.book_room:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
    f"[TOOL_CALLS]book_room[CALL_ID]a1b2c3[ARGS]{JSON}",
]
UNKNOWN_FORMS = [
    "<book_room><city>Oslo</city></book_room>",
    "<tool_use><name>book_room</name></tool_use>",
    "<|action_start|><|plugin|>book it",
    'Action: book_room\nAction Input: {"city": "Oslo"}',
    "tool: book_room\ncity: Oslo",
    "book_room city=Oslo nights=2",
    "/book_room --city Oslo",
    'CALL book_room {"city": "Oslo"}',
    "call:book_room{city:Oslo,nights:2}",
    "<|channel|>commentary to=functions.ping",
    "ping",
]


@pytest.mark.parametrize("text", REASONED)
def test_reasoning_is_no_part_of_the_answer(text):
    assert score("exact", "refund", text) == 1


@pytest.mark.parametrize("text", ["<|channel|>analysis<|message|>9<|end|>", "<|channel>thought\n9", "<thought>9"])
def test_reasoning_alone_is_no_answer(text):
    assert outcome("number", 9, text).failure == "unfinished reasoning"


@pytest.mark.parametrize("text", CALLS)
def test_reads_a_call_and_gives_no_credit_for_one_that_is_cut(text):
    assert (score("tool_calls", BOOKING, text), score("tool_calls", NO_CALL, text)) == (1, 0)
    cut = text[: text.index("nights")]
    assert (score("tool_calls", BOOKING, cut), score("tool_calls", NO_CALL, cut)) == (0, 0)


def test_reads_several_calls_with_nested_and_with_no_arguments():
    extras = [{"kind": "cot: small", "free": True}]
    case = example([{"name": "ping"}, {"name": "book_room", "arguments": {"extras": extras}}], tools=TOOLS)
    gemma = '<|tool_call>call:book_room{extras:[{free:true,kind:<|"|>cot: small<|"|>}]}<tool_call|>'
    glm = '<tool_call>book_room\n<arg_key>extras</arg_key>\n<arg_value>[{"kind": "cot: small", "free": true}]'
    assert score("tool_calls", case, gemma + "<|tool_call>call:ping{}<tool_call|>") == 1
    assert score("tool_calls", case, glm + "</arg_value>\n</tool_call>\n<tool_call>ping\n</tool_call>") == 1


@pytest.mark.parametrize("text", UNKNOWN_FORMS)
def test_a_call_in_an_unknown_form_is_not_the_same_as_no_call(text):
    assert outcome("tool_calls", NO_CALL, text).failure == "malformed call"


@pytest.mark.parametrize(
    "text", ["The tool `book_room` cannot do that.", "To use book_room I need:\n- city: which one?", "I can only ping."]
)
def test_prose_may_name_a_tool(text):
    assert score("tool_calls", NO_CALL, text) == 1
