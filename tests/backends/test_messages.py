"""Small templates, each with one habit of a real family of models."""

import pytest

from slmgate.backends.messages import normalize
from slmgate.backends.templates import render_chat
from slmgate.errors import ConfigError, DataError
from slmgate.records import Request

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
NAMES = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}|"


def each(body, start=""):
    return start + "{% for m in messages %}" + body + "|{% endfor %}"


def with_calls(call):
    return each("{{ '' + m.content }}{% for c in m.tool_calls %}" + call + "{% endfor %}", NAMES)


def render(template, *messages, tools=None):
    return render_chat(template, Request(list(messages), tools=tools, example="e1"), {}, {})


def user(content):
    return {"role": "user", "content": content}


def conversation(arguments):
    call = {"id": "call_a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_a", "content": {"degrees": 21}}
    return user("Hot?"), {"role": "assistant", "content": None, "tool_calls": [call]}, result


@pytest.mark.parametrize(
    "content",
    [
        "one\ntwo",
        [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}],
        [{"type": "text", "value": "one\ntwo", "text": None}],
        [{"type": "input_text", "text": "one"}, "two"],
        {"type": "text", "text": "one\ntwo"},
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% endif %}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
def test_every_form_of_text_gives_the_same_prompt(body, content):
    assert render(each(body), user(content)) == "one\ntwo|"


@pytest.mark.parametrize("arguments", ['{"city": "Köln"}', {"city": "Köln"}])
@pytest.mark.parametrize(
    ("template", "call"),
    [
        (with_calls("{{ c.function.arguments | tojson }}"), '{"city": "Köln"}'),
        (with_calls("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"), "city=Köln"),
        (
            each("{{ m.content or '' }}{{ m.tool_calls[0].function.arguments if m.tool_calls }}", NAMES),
            '{"city": "Köln"}',
        ),
        (each("{{ m.content }}", NAMES), '[{"name": "weather", "arguments": {"city": "Köln"}}]'),
        (
            with_calls("{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.arguments | tojson }}"),
            '{"city": "Köln"}',
        ),
    ],
)
def test_a_call_is_written_once_in_the_form_that_the_template_reads(template, call, arguments):
    assert render(template, *conversation(arguments), tools=[TOOL]) == f'weather|Hot?|{call}|{{"degrees": 21}}|'


def test_tools_go_on_the_system_message_where_the_template_looks_for_them():
    template = each("{{ m.content }}{% if m.role == 'system' and m.tools %}{{ '+' + m.tools }}{% endif %}")
    listed = '+[{"name": "weather", "parameters": {"type": "object"}}]|Hot?|'
    assert render(template, user("Hot?"), tools=[TOOL["function"]]) == listed
    assert (
        render(template, {"role": "system", "content": "Be brief."}, user("Hot?"), tools=[TOOL]) == f"Be brief.{listed}"
    )


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        ("Hot? " + NAMES, "the user's text"),
        (each("{{ m.content if m.role != 'tool' }}", NAMES), "a tool's result"),
        (each("{{ m.content }}"), "leaves them out"),
    ],
)
def test_a_template_that_loses_a_part_of_the_conversation_is_an_error(template, lost):
    with pytest.raises(ConfigError, match=lost):
        render(template, *conversation({}), tools=[TOOL])


def test_a_template_may_trim_or_escape_the_text():
    assert render(each("{{ m.content | trim | tojson }}"), user(' "a"\nb ')) == r'"\"a\"\nb"|'


def test_an_image_is_refused_by_name():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(DataError, match="'e1' has a message part of type 'image_url'"):
        render(each("{{ m.content }}"), user([{"type": "text", "text": "What is it?"}, image]))


def test_results_find_their_calls_without_ids():
    calls = [{"name": "time", "arguments": ""}, {"name": "weather", "arguments": "{}"}]
    results = [{"role": "tool", "name": "weather", "content": [{"text": "hot"}]}, {"role": "tool", "content": 12}]
    turn, weather, time = normalize([{"role": "assistant", "tool_calls": calls}, *results])
    assert [call["id"] for call in turn["tool_calls"]] == [time["tool_call_id"], weather["tool_call_id"]]
    assert (time["name"], time["content"], weather["content"]) == ("time", "12", '[{"text": "hot"}]')


def test_calls_may_be_json_text_and_anything_else_is_refused():
    (turn,) = normalize([{"role": "assistant", "tool_calls": '[{"name": "time"}]'}])
    assert turn["tool_calls"][0]["function"] == {"name": "time", "arguments": {}}
    with pytest.raises(DataError, match=r"must be objects.*time\(\)"):
        normalize([{"role": "assistant", "tool_calls": "time()"}])
