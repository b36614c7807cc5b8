"""Reads tool calls out of an answer, without ever evaluating them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from slmgate.scorers.base import Answer
from slmgate.scorers.call_forms import FORMS, looks_like_a_call
from slmgate.scorers.call_forms import MalformedCallError as MalformedCallError
from slmgate.scorers.call_forms import Tools as Tools
from slmgate.scorers.json_text import JSON_START, NoJsonError, closing, json_end, parse_json
from slmgate.scorers.text import shown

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
