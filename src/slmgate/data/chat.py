"""Chat turns, as OpenAI's messages or ShareGPT's conversations, and the answer that ends them."""

import re
from typing import Any

import msgspec

from slmgate.records import Message

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_OTHER_CALL = re.compile(r"<tool_call>|<functioncall>|<function=|\[TOOL_CALLS\]")


def is_turns(value: Any) -> bool:
    """Whether a value is a list of chat messages."""
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def read_messages(turns: list[Any]) -> list[Message]:
    """Raises ValueError with the cause."""
    if not turns:
        raise ValueError("the list of messages is empty.")
    return [_message(number, turn) for number, turn in enumerate(turns, 1)]


def _message(number: int, turn: Any) -> Message:
    if isinstance(turn, dict) and isinstance(turn.get("from"), str) and "value" in turn:
        if turn["from"] == "function_call":
            return _calling("", as_list(_parsed(turn["value"])))
        turn = {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise ValueError(f'message {number} needs a "role" and a "content".')
    if turn.get("function_call") and not turn.get("tool_calls"):
        return _calling(turn.get("content") or "", [turn["function_call"]])
    if not isinstance(turn.get("content"), str | list) and not turn.get("tool_calls"):
        raise ValueError(f'message {number} has no text as its "content".')
    # Parquet gives every message the keys of all messages, and `weight` only affects training.
    message = {key: value for key, value in turn.items() if key == "content" or (value is not None and key != "weight")}
    return _with_usual_parts(message) if isinstance(message.get("content"), list) else message


def _calling(content: Any, functions: list[Any]) -> Message:
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _with_usual_parts(message: Message) -> Message:
    """Text parts in OpenAI's form, and parts that are calls as the message's `tool_calls`."""
    parts, functions = [], []
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALL_PARTS:
            call = {"name": part.get("name"), "arguments": part.get("input") or part.get("arguments") or {}}
            functions += as_list(_parsed(part["value"])) if "value" in part else [part.get("function", call)]
        elif kind in _TEXT_PARTS and (kind != "text" or "text" not in part):
            parts.append({"type": "text", "text": part.get("text") or part.get("value") or part.get("content")})
        else:
            parts.append(part)
    return _calling(parts or "", functions) if functions else {**message, "content": parts}


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The calls of an assistant's turn, also those that its text holds in `<tool_call>` tags."""
    if message["role"] != "assistant":
        return []
    calls = message.get("tool_calls") or [_parsed(call) for call in _TAGGED_CALL.findall(text_of(message))]
    try:
        functions = [call.get("function", call) for call in calls]
        return [{"name": call["name"], "arguments": _parsed(call.get("arguments") or {})} for call in functions]
    except (AttributeError, KeyError, TypeError):
        raise ValueError('each of a message\'s "tool_calls" needs a function with a "name".') from None


def answer_of(message: Message, with_tools: bool) -> Any:
    """An assistant turn as `expected`: its tool calls if tools were available, otherwise its text."""
    text = text_of(message)
    if message.get("tool_calls") or with_tools:
        calls = calls_of(message)
        if not calls and (unread := _OTHER_CALL.search(text)):
            raise ValueError(f'the answer holds a call as text, after {unread[0]}. Write it under "tool_calls".')
        return calls
    if not text.strip() and isinstance(message.get("content"), list):
        raise ValueError("the assistant's answer has no part with text, so the gold would be empty.")
    return text


def gold_of(value: Any, with_tools: bool) -> Any:
    """A gold that is written as an assistant's message, or as a list that ends in one, is what the message says."""
    turns = as_list(value)
    if not is_turns(turns) or turns[-1].get("role", turns[-1].get("from")) not in ("assistant", "gpt", "function_call"):
        return value
    if not turns[-1].keys() & {"content", "value", "tool_calls"}:
        return value
    messages = read_messages(turns)
    holds_the_question = any(message["role"] == "user" for message in messages)
    return answer_of(messages[-1 if holds_the_question else 0], with_tools)


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(f"a tool call is not valid JSON: {value[:60]!r}.") from None
