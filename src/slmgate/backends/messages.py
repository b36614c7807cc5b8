"""Chat messages come in many forms. This module turns them into the form that each kind of runtime reads."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from slmgate.errors import DataError
from slmgate.records import Generation, Message, Request, as_text

_TEXT_TYPES = ("text", "input_text", "output_text")


def normalize(messages: Sequence[Message], *, keep_ids: bool = True) -> list[Message]:
    """The same conversation in one standard form.

    Content is a string, unless it has a part that is not text. Each tool call has an id, OpenAI's nesting, and its
    arguments as an object. Each tool result has the id and the name of its call.

    Args:
        messages: The conversation, in any of the forms that datasets use.
        keep_ids: False replaces the calls' own ids with ids of nine letters and digits, which Mistral requires.
    """
    if all(len(m) == 2 and isinstance(m.get("content"), str) and m.get("role") for m in messages):
        return list(messages)  # Plain text, as nearly every conversation is.
    new_ids = (f"call{number:05}" for number in count(1))
    unanswered: list[tuple[object, dict[str, Any]]] = []
    normalized = []
    for original in messages:
        # A table of conversations gives every message all keys, with null where it has no value.
        message = {key: value for key, value in original.items() if value is not None or key == "content"}
        message["content"] = _content(original)
        if written := _listed_calls(message.pop("tool_calls", None)):
            calls = [_call(call, (keep_ids and call.get("id")) or next(new_ids)) for call in written]
            unanswered = [(old.get("id"), new) for old, new in zip(written, calls, strict=True)]
            message["tool_calls"] = calls
        elif message.get("role") == "tool" and unanswered:
            call = unanswered.pop(_answered_call(message, unanswered))[1]
            message |= {"tool_call_id": call["id"], "name": message.get("name") or call["function"]["name"]}
        normalized.append(message)
    return normalized


def is_plain(messages: Sequence[Message]) -> bool:
    """Whether every message is text, with no tool call."""
    return all(isinstance(message.get("content"), str) and not message.get("tool_calls") for message in messages)


def normalize_tools(tools: Sequence[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Tool definitions with OpenAI's nesting, or None if there are none."""
    return [_nested(tool) for tool in tools] if tools else None


def text_messages(request: Request, runtime: str) -> list[Message]:
    """A request's normalized messages, for a runtime that reads only text.

    Args:
        request: The request.
        runtime: What to call the runtime in an error.

    Raises:
        DataError: A message has an image or another part that is not text.
    """
    messages = normalize(request.messages)
    for message in messages:
        if isinstance(message["content"], list):
            raise unreadable_part(request, next(p for p in message["content"] if text_of_part(p) is None), runtime)
    return messages


def unreadable_part(request: Request, part: object, runtime: str) -> DataError:
    """The error for a part of a message that a runtime cannot read."""
    kind = part.get("type") or ", ".join(part) if isinstance(part, dict) else type(part).__name__
    return DataError(
        f"Example {request.example!r} has a message part of type {kind!r}, which {runtime} cannot read. "
        "It is never run on the text alone. Use a model and a backend that read such parts."
    )


def with_json_arguments(message: Message) -> Message:
    """A normalized message whose calls have their arguments as JSON text, as OpenAI's API requires."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def prefixed(message: Message, text: str) -> Message:
    """The message with some text before its content."""
    content = _content(message)
    return message | {
        "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    }


def text_of_part(part: object) -> str | None:
    """The text of one part of a message, or None if the part is something else, such as an image."""
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_TYPES:
        part = next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)
    return part if isinstance(part, str) else None


def _content(message: Message) -> str | list[Any]:
    content = message.get("content")
    if content is None:
        return ""
    if message.get("role") == "tool" and not _are_parts(content):
        return as_text(content)
    parts = [content] if _are_parts([content]) else content
    if not isinstance(parts, list):
        return as_text(content)
    texts = [text for part in parts if (text := text_of_part(part)) is not None]
    # llama-server and vLLM also put a line break between text parts.
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _are_parts(content: object) -> bool:
    """Distinguishes message parts from data, such as the list of records that a tool returned."""
    kinds = (*_TEXT_TYPES, "image", "image_url", "input_image", "input_audio")
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in kinds for part in content)
    )


def _listed_calls(value: object) -> list[dict[str, Any]]:
    """A table's cell may hold the calls as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    calls: list[Any] = value if isinstance(value, list) else [value] if value else []
    if not all(isinstance(call, dict) and isinstance(call.get("function") or call, dict) for call in calls):
        raise DataError(f'A message\'s "tool_calls" must be objects with a name and arguments: {as_text(value):.100}')
    return calls


def _call(call: dict[str, Any], call_id: object) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    others = call if call.get("function") else {}
    return others | {
        "id": call_id,
        "type": "function",
        "function": {"name": function.get("name"), "arguments": arguments},
    }


def _answered_call(result: Message, unanswered: list[tuple[object, dict[str, Any]]]) -> int:
    """Finds the call by its id, or else by its name, or else takes the first."""
    by_id = [n for n, (own_id, _) in enumerate(unanswered) if own_id and own_id == result.get("tool_call_id")]
    by_name = [n for n, (_, call) in enumerate(unanswered) if call["function"]["name"] == result.get("name")]
    return (by_id or by_name or [0])[0]


def _nested(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


# No server's context is smaller, so a lower count is a placeholder.
_SMALLEST_CONTEXT = 32
# A word takes at least one token in all but a few tokenizers.
_FEWEST_TOKENS_A_WORD = 0.75
_WORDS_THAT_MUST_SHOW = 100


def count_words(request: Request) -> int | None:
    """The words of a prompt long enough to be cut. A template may drop the assistant's, so those do not count."""
    contents = [message.get("content") for message in request.messages if message.get("role") != "assistant"]
    words = sum(len(content.split()) if isinstance(content, str) else _words_in_parts(content) for content in contents)
    return words if words > _WORDS_THAT_MUST_SHOW else None


def _words_in_parts(content: object) -> int:
    return sum(len((text_of_part(part) or "").split()) for part in content) if isinstance(content, list) else 0


def describe_cuts(generations: Iterable[Generation]) -> str | None:
    """Says how many prompts were cut and gives the longest as an example, or returns None if none was."""
    counts = [
        (generation.prompt_words, generation.prompt_tokens or 0)
        for generation in generations
        if generation.prompt_words and generation.finish_reason != "context_overflow"
    ]
    counts = [(words, tokens) for words, tokens in counts if tokens >= _SMALLEST_CONTEXT]
    ceiling = max((tokens for _, tokens in counts), default=0)
    at_ceiling = [words for words, tokens in counts if tokens == ceiling]
    is_limit = len(at_ceiling) > 2 and max(at_ceiling) - min(at_ceiling) > max(_WORDS_THAT_MUST_SHOW, ceiling / 10)
    cut = [
        (words, tokens)
        for words, tokens in counts
        if tokens < _FEWEST_TOKENS_A_WORD * words or (is_limit and tokens == ceiling)
    ]
    if not cut:
        return None
    words, tokens = max(cut)
    prompts = "1 prompt" if len(cut) == 1 else f"{len(cut):,} prompts"
    return f"silently cut {prompts}. For example, {words:,} words were sent and {tokens:,} tokens were counted"
