"""Reads an example as a script: what the user says in each turn, and what the right response is."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from slmgate.backends.messages import normalize
from slmgate.data.chat import calls_of
from slmgate.data.columns import CALL, PART_OF, from_cell
from slmgate.records import Example, Message, as_text


class GoldCall(Struct, frozen=True):
    """A call that the example expects. `result` is None if the example does not give one."""

    name: str
    arguments: dict[str, Any]
    result: str | None = None


class Turn(Struct, frozen=True):
    """One turn of the user.

    Attributes:
        opening: The messages that the model is to answer.
        response: The example's own calls, results and reply, as messages.
        calls: The right calls, or None if the example does not say.
        reply: The gold of the final reply, or None.
    """

    opening: list[Message]
    response: list[Message]
    calls: list[GoldCall] | None
    reply: Any


def whole_conversations(examples: Sequence[Example]) -> list[Example]:
    """A logged conversation is read as one example for each call. An episode needs only the longest of them."""
    longest = {
        example.extra[PART_OF]: example
        for example in sorted(examples, key=lambda e: len(e.input))
        if PART_OF in example.extra
    }
    return [e for e in examples if CALL not in e.extra or longest.get(e.extra.get(PART_OF), e) is e]


def episode_key(example: Example, key: str) -> Any:
    """An example's `calls`, `state` or `expected_state`, which a spreadsheet holds as JSON text."""
    value = from_cell(example.extra.get(key))
    return None if value == "" else value


def read_turns(example: Example) -> list[Turn]:
    """The example's turns, in order.

    Raises:
        ValueError: The example cannot be played. The message says why.
    """
    written = [{"role": "user", "content": example.input}] if isinstance(example.input, str) else example.input
    groups: list[tuple[list[Message], list[Message]]] = [([], [])]
    for message in normalize([_with_native_calls(message) for message in written]):
        responds = message.get("role") in ("assistant", "tool")
        if groups[-1][1] and not responds:
            groups.append(([], []))
        opening, response = groups[-1]
        has_question = any(earlier.get("role") == "user" for earlier in opening)
        (response if responds and has_question else opening).append(message)
    if not any(message.get("role") == "user" for message in groups[0][0]):
        raise ValueError("it has no message from the user")
    *earlier, last = groups
    return [
        *(Turn(opening, response, _calls(response), _reply(response)) for opening, response in earlier),
        _last(example, *last),
    ]


def _with_native_calls(message: Message) -> Message:
    """Some datasets write the calls into the assistant's text."""
    calls = [] if message.get("tool_calls") else calls_of(message)
    return {"role": "assistant", "content": "", "tool_calls": calls} if calls else message


def _last(example: Example, opening: list[Message], response: list[Message]) -> Turn:
    """The last turn's gold is spread over the trailing messages, `calls` and `expected`."""
    calls, reply = _calls(response), example.expected
    listed = episode_key(example, "calls")
    expects_calls = bool(example.extra.get("tools")) and _is_list_of_calls(reply)
    if listed is not None:
        if not _is_list_of_calls(listed):
            raise ValueError('its `calls` are not a list of {"name", "arguments", "result"}')
        calls += map(_gold_call, listed)
    if expects_calls:
        calls, reply = [*calls, *map(_gold_call, reply)], example.extra.get("reply")
    are_known = calls or expects_calls or listed is not None
    return Turn(opening, response, calls if are_known else None, reply)


def _calls(response: list[Message]) -> list[GoldCall]:
    calls = []
    for number, message in enumerate(response):
        for call in message.get("tool_calls", ()):
            results = (later["content"] for later in response[number:] if later.get("tool_call_id") == call["id"])
            calls.append(_gold_call(call["function"] | {"result": next(results, None)}))
    return calls


def _reply(response: list[Message]) -> str | None:
    final = response[-1]
    return final["content"] or None if final["role"] == "assistant" and "tool_calls" not in final else None


def _is_list_of_calls(value: object) -> bool:
    keys = {"name", "arguments", "result"}
    return isinstance(value, list) and all(
        isinstance(call, dict) and "name" in call and call.keys() <= keys for call in value
    )


def _gold_call(call: dict[str, Any]) -> GoldCall:
    function = normalize([{"role": "assistant", "tool_calls": [call]}])[0]["tool_calls"][0]["function"]
    if not isinstance(function["arguments"], dict):
        raise ValueError(f"the arguments of its call of {call['name']!r} are not a JSON object")
    result = call.get("result")
    return GoldCall(call["name"], function["arguments"], None if result is None else as_text(result))
