"""Reads tool calls out of an answer, without ever evaluating them."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from slmgate.scorers.base import Answer
from slmgate.scorers.json_text import JSON_START, NoJsonError, closing, json_end, parse_json
from slmgate.scorers.text import shown

# The forms in which model families write a call that is not plain JSON or Python.
#
# Each form has a pattern that finds a call's start and names its tool, and a reader for the arguments that follow.

Tools = Mapping[str, dict[str, Any]]
# From a text, the place after a tool's name and that tool's schema, to the arguments and the place after them.
Reader = Callable[[str, int, dict[str, Any]], tuple[Any, int]]

_NAME = r"([\w.-]{1,200}+)"
_PARAMETER = re.compile(
    r"""<(?:｜DSML｜)?parameter(?:=|\ name=")(?P<key>[\w.-]++)"?(?:\ string="(?P<string>true|false)")?>
    (?P<value>(?:(?!</?(?:｜DSML｜)?parameter).)*+)</(?:｜DSML｜)?parameter>\s*+""",
    re.S | re.X,
)
_KEY_AND_VALUE = re.compile(
    r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>(?:(?!</?arg_).)*+)</arg_value>\s*+", re.S
)
_FUNCTION_END = re.compile(r"</(?:function|(?:｜DSML｜)?invoke)>")
_GEMMA_PART = re.compile(
    r'(?P<quote><escape>|<\|"\|>)(?P<text>(?:(?!(?P=quote)).)*+)(?P=quote)?'
    r'|"(?:[^"\\]|\\.)*+"?|(?P<key>[^\s:,"<{}\[\]]++)(?=\s*+:)|[^\s:,"<{}\[\]]++|.',
    re.S,
)
_CALL_MARKUP = re.compile(
    r"<[/|｜]{0,2}(?:DSML|[\w▁:]{0,20}?(?:tool[_▁ -]?(?:call|use|code|request)|function[_▁ -]?call|invoke|arg_key))"
    r"|</?(?:function|tool|call|action)[ =>]|<\|(?:action|plugin|call|function|tool)|<tool_?\w*$"
    r"|\[/?(?:TOOL|FUNCTION)_|\bto=functions\.|```tool_|\bcall:[\w.-]{1,200}+\{|✿FUNCTION✿|^Action Input:",
    re.I | re.M,
)


class MalformedCallError(ValueError):
    """The answer tries to call a tool, but the call cannot be parsed."""


class Form(NamedTuple):
    start: str
    read: Reader


def _json(text: str, position: int, schema: dict[str, Any]) -> tuple[Any, int]:
    if not text.startswith("{", position):
        raise MalformedCallError("no arguments follow the tool's name")
    end = json_end(text, position)
    return text[position:end], end


def _parameter_tags(text: str, position: int, schema: dict[str, Any]) -> tuple[Any, int]:
    if text.startswith("{", position):
        return _json(text, position, schema)
    arguments, position = _tagged(_PARAMETER, text, position, schema)
    if not _FUNCTION_END.match(text, position):
        raise MalformedCallError("a <function> tag never closes")
    return arguments, position


def _key_and_value_tags(text: str, position: int, schema: dict[str, Any]) -> tuple[Any, int]:
    arguments, position = _tagged(_KEY_AND_VALUE, text, position, schema)
    if not arguments or text.startswith("<arg_", position):
        raise MalformedCallError("an <arg_key> tag has no complete <arg_value>")
    return arguments, position


def _tagged(tag: re.Pattern[str], text: str, position: int, schema: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Values between tags are text, unless the tag or the schema gives them another type."""
    arguments: dict[str, Any] = {}
    while found := tag.match(text, position):
        key, position = found["key"], found.end()
        value = arguments[key] = found["value"].removeprefix("\n").removesuffix("\n")
        declared = schema.get("properties", {}).get(key)
        is_text = not isinstance(declared, dict) or declared.get("type") == "string"
        if {"true": False, "false": True}.get(found.groupdict().get("string") or "", not is_text):
            with suppress(NoJsonError):
                arguments[key] = parse_json({"True": "true", "False": "false"}.get(value, value))
    return arguments, position


def _gemma(text: str, position: int, schema: dict[str, Any]) -> tuple[Any, int]:
    """Like JSON, but keys are bare and a special token stands at each end of a string."""
    parts, depth = [], 0
    for part in _GEMMA_PART.finditer(text, position):
        quoted = part["text"] if part["quote"] else part["key"]
        parts.append(part[0] if quoted is None else json.dumps(quoted))
        depth += (part[0] == "{") - (part[0] == "}")
        if not depth:
            return "".join(parts), part.end()
    raise MalformedCallError("the arguments never close")


FORMS = {
    "llama_and_qwen": Form(rf"<function={_NAME}>", _parameter_tags),
    "invoke": Form(rf'<(?:｜DSML｜)?invoke name="{_NAME}">', _parameter_tags),
    "gemma": Form(rf"(?<!\w)call:{_NAME}(?=\{{)", _gemma),
    "deepseek_r1": Form(rf"function<｜tool▁sep｜>{_NAME}\s*+```json", _json),
    "deepseek": Form(rf"(?<![\w.-]){_NAME}<｜tool▁sep｜>", _json),
    "kimi": Form(rf"(?<![\w.-])functions\.{_NAME}:\d++\s*+<\|tool_call_argument_begin\|>", _json),
    "mistral": Form(rf"(?<![\w.-]){_NAME}(?:\[CALL_ID\]\w++)?\[ARGS\]", _json),
    "glm": Form(rf"(?<![\w.-]){_NAME}\s*+(?=<arg_key>)", _key_and_value_tags),
}


def looks_like_a_call(text: str, tools: Tools) -> bool:
    """Whether a text in which no call could be read still tries to make one. Prose may name a tool."""
    named = (name for name in tools if name in text)
    return bool(_CALL_MARKUP.search(text)) or any(
        re.search(_attempt(name, tools[name].get("properties", ())), text, re.M) for name in named
    )


def _attempt(name: str, parameters: Iterable[str]) -> str:
    """A tool's name as a tag, as a labelled value on a line of its own, or with arguments after it."""
    tool = re.escape(name) + r"(?![\w-])"
    keys = "|".join([*map(re.escape, parameters), "arguments", "parameters", "args", "params"])
    label = r"(?i:action|tool|function|name|call|calling|command)(?i:[ _](?:name|call|tool))?"
    return (
        rf"<{tool}|>\s{{0,9}}{tool}\s{{0,9}}<|(?<![\w-]){tool}[ :]{{0,3}}\{{"
        rf"|^[^\w\n]{{0,9}}{label}[^\w\n]{{1,6}}{tool}[^\w\n]{{0,9}}$|\A[^\w\n]{{0,9}}{tool}[^\w\n]{{0,9}}\Z"
        rf"|^[^\w\n]{{0,9}}(?:{label}[^\w\n]{{1,6}})?{tool}\W{{1,12}}(?:{keys})[\"']?\s?[:=>]"
        rf"|(?<![\w-]){tool}\W{{1,12}}(?:with\W{{1,4}})?(?:(?:{keys})\s?=|(?<=--)(?:{keys}) )"
    )


_MAX_PYTHON_CHARACTERS = 100_000
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CONSTANTS = {"true": True, "false": False, "null": None}

_OPENING_TAG = re.compile(
    r"<(?:tool_calls?|function_?calls?|toolcall|TOOLCALL|start_function_call|\|tool_call|｜tool▁call▁begin｜)>"
    r"|<\|(?:tool_call|tool_call_start|tool_call_begin|python_tag)\|>|\[TOOL_CALLS\]|<｜DSML｜(?:function|tool)_calls>"
)
_CLOSING_TAG = re.compile(
    r"</(?:tool_?calls?|function_?calls?|TOOLCALL)>|<(?:\|tool_call_end\||end_function_call|tool_call\||｜tool▁call▁end｜)>"
)
_START = re.compile(
    "".join(rf"(?P<{family}>{form.start})\s*+|" for family, form in FORMS.items())
    + rf"(?P<json>{JSON_START})|(?<![\w.-])(?P<python>[^\W\d][\w.-]*+)\("
)
_NAME_ON_ITS_LINE = re.compile(r"\s*+([\w.-]++)(?:\s*+\Z|[ \t]*+\n\s*+(?=\{))")
_KEYWORD = re.compile(r"\(\s*+\w++\s*+=(?!=)")
_OWN_LINE = re.compile(r"(?:^|\n|\[|\),|\);|```\w*|print\()\s*$")
_CALL_LIKE = re.compile(r"""\b(?:name|arguments|parameters|tool_calls?|function(?:_call)?)["']?\s*+:""")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_calls(answer: Answer, tools: Tools) -> list[Call]:
    """`tools` maps each name to its parameters' schema."""
    if answer.tool_calls:
        return [_call(call) for call in answer.tool_calls]
    before, *tagged = _OPENING_TAG.split(answer.text)
    calls = [] if tagged else list(_scan(before, tools, announced=False))
    for part in tagged:
        found = list(_scan(_CLOSING_TAG.split(part)[0], tools, announced=True))
        if not found and not re.match(r"\s*\[\s*\]", part):
            raise MalformedCallError(f"the tag holds no call: {shown(part.strip())}")
        calls += found
    if not calls and not tagged and looks_like_a_call(before, tools):
        raise MalformedCallError(f"it looks like a call that is incomplete or in an unknown form: {shown(before)}")
    return calls


def _scan(text: str, tools: Tools, *, announced: bool) -> Iterator[Call]:
    position = 0
    # GLM-4 puts the arguments on the line after the name, and later ones write nothing else if there are none.
    if (line := _NAME_ON_ITS_LINE.match(text)) and line[1] in tools and (announced or line.end() < len(text)):
        position = json_end(text, line.end())
        yield _call({"name": line[1], "arguments": text[line.end() : position]})
    while start := _START.search(text, position):
        if start.lastgroup in FORMS:
            name = start[_START.groupindex[start.lastgroup] + 1]
            arguments, position = FORMS[start.lastgroup].read(text, start.end(), tools.get(name, {}))
            yield _call({"name": name, "arguments": arguments})
        elif start["json"]:
            position = json_end(text, start.start())
            opens_the_answer = start.start() == 0 and "{" in start["json"]
            yield from _json_calls(text[start.start() : position], tools, announced or opens_the_answer)
        elif _is_python_call(text, start, tools, announced):
            position = closing(text, start.end() - 1, python=True)
            try:
                yield _python_call(start["python"], text[start.end() - 1 : position], tools)
            except MalformedCallError:
                # Prose may mention a signature, as in "area(base, height) does not fit".
                if announced or _KEYWORD.match(text, start.end() - 1) or _stands_apart(text, start.start(), position):
                    raise
        else:
            position = start.end()


def _json_calls(text: str, tools: Tools, announced: bool) -> Iterator[Call]:
    try:
        value = parse_json(text)
    except NoJsonError as error:
        if announced or _CALL_LIKE.search(text) or any(name in text for name in tools):
            raise MalformedCallError(str(error)) from None
        return
    yield from _calls_in(value, tools)


def _calls_in(value: Any, tools: Tools) -> Iterator[Call]:
    if isinstance(value, list):
        for item in value:
            yield from _calls_in(item, tools)
    elif isinstance(value, str) and value.partition("(")[0] in tools and value.endswith(")"):
        yield from _scan(value, tools, announced=True)
    elif isinstance(value, dict):
        names = (value.get(key) for key in ("name", "function", "tool", "tool_name", "function_name"))
        name = next((name for name in names if isinstance(name, str)), None)
        if name in tools or (name is not None and any(key in value for key in _ARGUMENT_KEYS)):
            yield _call({**value, "name": name})
        elif value and value.keys() <= tools.keys():
            yield from (_call({"name": name, "arguments": arguments}) for name, arguments in value.items())
        elif "arguments" in value:
            raise MalformedCallError("a call has no name")
        else:
            yield from _calls_in(list(value.values()), tools)


def _call(written: dict[str, Any]) -> Call:
    name = written.get("name")
    if not isinstance(name, str) or not name:
        raise MalformedCallError("a call has no name")
    key = next((key for key in _ARGUMENT_KEYS if key in written), None)
    if key is None and written.keys() - {"name", "id", "type", "function", "tool", "tool_name", "function_name"}:
        raise MalformedCallError(f"the values for {shown(name)} are not under `arguments`")
    arguments = written[key] if key and written[key] not in (None, "") else {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except NoJsonError as error:
        raise MalformedCallError(f"in the arguments of {shown(name)}, {error}") from None
    if not isinstance(arguments, dict):
        raise MalformedCallError(f"the arguments of {shown(name)} are not an object")
    return Call(name, arguments)


def _is_python_call(text: str, start: re.Match[str], tools: Tools, announced: bool) -> bool:
    """Accepts a tool's name, or an unknown name if the call stands alone. `name()` in prose is only a mention."""
    on_own_line = announced or _opens_line(text, start.start())
    if start["python"] in tools:
        return on_own_line or not text.startswith(")", start.end())
    if start["python"] == "print":
        return False
    in_brackets = text[start.start() - 1 : start.start()] == "["
    return announced or (on_own_line and (in_brackets or bool(_KEYWORD.match(text, start.end() - 1))))


def _opens_line(text: str, position: int) -> bool:
    return bool(_OWN_LINE.search(text[max(position - 30, 0) : position]))


def _stands_apart(text: str, start: int, end: int) -> bool:
    return _opens_line(text, start) and not re.match(r"`? +[a-z]", text[end : end + 10])


def _python_call(name: str, brackets: str, tools: Tools) -> Call:
    try:
        if len(brackets) > _MAX_PYTHON_CHARACTERS:
            raise ValueError
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(f"f{brackets}", mode="eval").body
        if not isinstance(node, ast.Call):
            raise ValueError
        declared = list(tools.get(name, {}).get("properties", ()))
        keys = [*declared, *(f"#{n + 1}" for n in range(len(declared), len(node.args)))]
        pairs = [*zip(keys, node.args, strict=False), *((keyword.arg, keyword.value) for keyword in node.keywords)]
        arguments = {key: ast.literal_eval(_JsonConstants().visit(value)) for key, value in pairs if key}
        if len(arguments) < len(pairs):
            raise ValueError
        return Call(name, parse_json(json.dumps(arguments)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise MalformedCallError(f"{shown(name + brackets[:80])} is not a call with plain values") from None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node
