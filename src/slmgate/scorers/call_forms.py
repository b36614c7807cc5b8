"""The forms in which model families write a call that is not plain JSON or Python.

Each form has a pattern that finds a call's start and names its tool, and a reader for the arguments that follow.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from slmgate.scorers.json_text import NoJsonError, json_end, parse_json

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
