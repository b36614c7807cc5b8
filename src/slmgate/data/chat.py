"""Chat turns, as OpenAI's messages or ShareGPT's conversations, and the answer that ends them."""

from typing import Any

import msgspec

from slmgate.records import Message

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}


def read_messages(turns: list[Any]) -> list[Message]:
    """Raises ValueError with the cause."""
    if not turns:
        raise ValueError("the list of messages is empty.")
    return [_message(number, turn) for number, turn in enumerate(turns, 1)]


def _message(number: int, turn: Any) -> Message:
    if isinstance(turn, dict) and isinstance(turn.get("from"), str) and "value" in turn:
        if turn["from"] == "function_call":
            calls = _parsed(turn["value"])
            functions = calls if isinstance(calls, list) else [calls]
            tool_calls = [{"type": "function", "function": function} for function in functions]
            return {"role": "assistant", "content": "", "tool_calls": tool_calls}
        turn = {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise ValueError(f'message {number} needs a "role" and a "content".')
    if not isinstance(turn.get("content"), str | list) and not turn.get("tool_calls"):
        raise ValueError(f'message {number} has no text as its "content".')
    # Parquet gives every message the keys of all, and `weight` only steers training.
    return {key: value for key, value in turn.items() if key == "content" or (value is not None and key != "weight")}


def answer_of(message: Message, with_tools: bool) -> Any:
    """An assistant's turn as `expected`: its calls where it could make some, or its text."""
    calls = message.get("tool_calls") or []
    if not calls and not with_tools:
        return text_of(message)
    try:
        functions = [call.get("function", call) for call in calls]
        return [{"name": call["name"], "arguments": _parsed(call.get("arguments") or {})} for call in functions]
    except (AttributeError, KeyError, TypeError):
        raise ValueError('each of the last message\'s "tool_calls" needs a function with a "name".') from None


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)


def _parsed(value: Any) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(f"a tool call is not valid JSON: {value[:60]!r}.") from None
