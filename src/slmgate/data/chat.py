"""Takes the wrappings off a conversation: an API's request or reply, JSON in a text, or a chat template."""

import re
from typing import Any, NamedTuple

import msgspec

from slmgate.files.images import images_in
from slmgate.files.rows import from_json, lookup
from slmgate.records import FinishReason, Generation, Message

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES = ("system", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_OTHER_CALL = re.compile(r"<tool_call>|<functioncall>|<function=|\[TOOL_CALLS\]")
_FINISHES: dict[str, FinishReason] = {
    **dict.fromkeys(["length", "max_tokens", "max_output_tokens"], "length"),
    "content_filter": "content_filter",
}

_ROLE = "(system|user|assistant|model)"
# What opens a turn, and what may close one.
_TEMPLATES = (
    (re.compile(rf"<\|im_start\|>{_ROLE}\n"), "<|im_end|>"),
    (re.compile(rf"<\|start_header_id\|>{_ROLE}<\|end_header_id\|>\n*"), "<|eot_id|>"),
    (re.compile(rf"<start_of_turn>{_ROLE}\n"), "<end_of_turn>"),
    (re.compile(rf"<\|{_ROLE}\|>\n?"), "<|end|>"),
    (re.compile(rf"^{_ROLE}(?:\n+|\Z)", re.MULTILINE), ""),  # decoded without its special tokens
)
_TEMPLATE_START = re.compile(r"(?:<s>|<bos>|<\|begin_of_text\|>)? ?(?=<\||<start_of_turn>|\[INST\]|system\n|user\n)")
_TEXT_END = re.compile(r"(?:</s>|<eos>|<\|endoftext\|>|<\|end_of_text\|>)?\s*\Z")
_NO_THOUGHT = re.compile(r"\s*(?:<think>\s*(?:</think>\s*)?)?")
TEMPLATE_TOKEN = re.compile(r"<\|(?:im_start|start_header_id|user|assistant)\|>|<start_of_turn>|\[INST\]|<｜User｜>")


def is_turns(value: Any) -> bool:
    """Whether a value is a list of chat messages."""
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def read_messages(turns: list[Any]) -> list[Message]:
    """Raises ValueError with the cause."""
    if not turns:
        raise ValueError("the list of messages is empty.")
    return [_message(number, usual) for number, turn in enumerate(turns, 1) for usual in _as_turns(turn)]


def _as_turns(item: Any) -> list[Any]:
    """The Responses API lists calls and their results beside the turns. The Messages API puts results inside one."""
    match item:
        case {"type": "reasoning"}:
            return []
        case {"type": "function_call", "name": name, "arguments": arguments}:
            return [_calling("", [{"name": name, "arguments": arguments}])]
        case {"type": "function_call_output", "output": output}:
            return [{"role": "tool", "content": output}]
        case {"role": "user", "content": [{"type": "tool_result"} as result, *rest]}:
            said = _as_turns({**item, "content": rest}) if rest else []
            return [{"role": "tool", "content": text_of(result)}, *said]
    return [item]


def _message(number: int, turn: Any) -> Message:
    if isinstance(turn, dict) and isinstance(turn.get("from"), str) and "value" in turn:
        if turn["from"] == "function_call":
            return _calling("", as_list(_parsed(turn["value"])))
        turn = {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise ValueError(f'message {number} needs a "role" and a "content".')
    if (role := turn["role"].strip().lower()) != turn["role"] and role in _ROLES:
        turn = {**turn, "role": role}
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
        elif kind not in _REASONING_PARTS:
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


class Asked(NamedTuple):
    """What a request sends to a model."""

    turns: list[Any]
    tools: Any = None


def request_in(value: Any) -> Asked | None:
    """A request of Chat Completions, Responses, Messages or Ollama, as an object or as JSON text. Otherwise None."""
    request = from_json(value)
    if not isinstance(request, dict):
        return None
    asked = request.get("messages") or ("model" in request and (request.get("input") or request.get("prompt")))
    if not asked or not isinstance(asked, list | str):
        return None
    turns = asked if isinstance(asked, list) else turns_in(asked) or [{"role": "user", "content": asked}]
    if system := request.get("instructions") or request.get("system"):
        turns = [system_turn(system), *turns]
    tools = request.get("tools") or request.get("functions")
    return Asked(turns, list(map(_usual_tool, tools)) if isinstance(tools, list) else tools)


def system_turn(content: Any) -> Message:
    """The turn for a system prompt that is a text, or a list of parts."""
    return {"role": "system", "content": text_of({"content": content})}


def _usual_tool(tool: Any) -> Any:
    match tool:
        case {"input_schema": schema} | {"type": "function", "parameters": schema}:
            named = {key: tool[key] for key in ("name", "description") if key in tool}
            return {"type": "function", "function": {**named, "parameters": schema}}
    return tool


def turns_in(text: str) -> list[Any] | None:
    """The turns of a text that spells them as JSON, or that went through a chat template. Otherwise None."""
    if text.startswith("["):
        turns = from_json(text)
        if is_turns(turns) and all(turn.keys() & {"content", "value", "tool_calls"} for turn in turns):
            return list(turns)
    if not (start := _TEMPLATE_START.match(text)):
        return None
    text = _as_chatml(text[start.end() :])
    opening, closing = next((pair for pair in _TEMPLATES if pair[0].match(text)), _TEMPLATES[0])
    before, *pieces = opening.split(text)
    turns = [
        {"role": role.replace("model", "assistant"), "content": _TEXT_END.sub("", said.rstrip()).removesuffix(closing)}
        for role, said in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    if before or len(turns) < 2 or turns[-1]["role"] != "assistant" or turns[-2]["role"] != "user":
        return None
    return turns[:-1] if _NO_THOUGHT.fullmatch(turns[-1]["content"]) else turns


def _as_chatml(text: str) -> str:
    """Llama 2's and Mistral's templates do not name the roles."""
    if not text.startswith("[INST]"):
        return text
    text = re.sub(r"\A\[INST\] ?<<SYS>>\n?(.*?)\n?<</SYS>>\n*", r"<|im_start|>system\n\1[INST]", text, flags=re.DOTALL)
    return re.sub(
        r" ?\[/INST\] ?", "<|im_start|>assistant\n", re.sub(r"(?:<s>)?\[INST\] ?", "<|im_start|>user\n", text)
    )


class Replied(NamedTuple):
    """What a model answered, and why it stopped."""

    message: Message
    finish: Any = None


def reply_in(value: Any) -> Replied | None:
    """The answer in a value that wraps one, also as JSON text. Otherwise None.

    Args:
        value: An assistant's message, a list that ends in one, or a reply of Chat Completions, Responses, Messages
            or Ollama.
    """
    reply: Any = from_json(value)
    if type(reply) not in (dict, list):
        return None
    match reply:
        case {"status_code": _, "body": body}:
            return reply_in(body)
        case {"choices": [{"message": dict(message)} as choice, *_]} if message.keys() & {"role", "content"}:
            said = {"role": "assistant", **message, "content": message.get("content") or message.get("refusal") or ""}
            return Replied(_message(1, said), choice.get("finish_reason"))
        case {"object": "text_completion", "choices": [{"text": str(text)} as choice, *_]}:
            return Replied({"role": "assistant", "content": text}, choice.get("finish_reason"))
        case {"message": {"role": "assistant"} as message}:
            return Replied(_message(1, message), reply.get("done_reason"))
        case {"model": _, "response": str(text), "done": bool()}:
            return Replied({"role": "assistant", "content": text}, reply.get("done_reason"))
        case {"output": list(items)} if reply.get("object") == "response" or _are_items(items):
            return Replied(_from_items(items), lookup(reply, "incomplete_details.reason"))
        case list() if _are_items(reply):
            return Replied(_from_items(reply))
    turns = as_list(reply)
    if not is_turns(turns) or not is_answer(turns[-1]) or not turns[-1].keys() & {"content", "value", "tool_calls"}:
        return None
    messages = read_messages(turns)
    holds_the_question = any(message["role"] == "user" for message in messages)
    return Replied(messages[-1 if holds_the_question else 0], turns[-1].get("stop_reason"))


def is_answer(turn: Any) -> bool:
    """Whether a turn, as it was written, is the assistant's."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    return role in ("gpt", "function_call") or str(role).strip().lower() == "assistant"


def _are_items(items: list[Any]) -> bool:
    """Whether this is the output of the Responses API."""
    match items:
        case [*_, {"type": "message", "content": list()} | {"type": "function_call", "name": _, "arguments": str()}]:
            return all(isinstance(item, dict) and item.get("role") != "user" for item in items)
    return False


def _from_items(items: list[Any]) -> Message:
    text, calls = "", []
    for item in items:
        match item:
            case {"type": "message", "content": list(parts)}:
                text += "".join(str(p.get("text") or p.get("refusal") or "") for p in parts if isinstance(p, dict))
            case {"type": "function_call", "name": name, "arguments": arguments}:
                calls.append({"name": name, "arguments": arguments})
    return _calling(text, calls)


def gold_of(value: Any, with_tools: bool) -> Any:
    """A gold or a logged answer without its wrapping."""
    reply = reply_in(value)
    return answer_of(reply.message, with_tools) if reply else value


def generation_of(reply: Replied) -> Generation:
    """A reply as the output that is scored."""
    calls = [call.get("function", call) for call in reply.message.get("tool_calls") or () if isinstance(call, dict)]
    return Generation(text_of(reply.message), _FINISHES.get(str(reply.finish), "stop"), tool_calls=calls or None)


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)


def own_text(message: Message) -> str | None:
    """The text that a prompt or a variant may change: all of a plain message, or the last one beside images."""
    content = message.get("content")
    if not images_in([message]):
        return content if isinstance(content, str) else None
    return next((part["text"] for part in as_list(content)[::-1] if _is_text(part)), "")


def with_text(message: Message, text: str) -> Message:
    """The message with another `own_text`."""
    if isinstance(parts := message["content"], str):
        return message | {"content": text}
    place = max((place for place, part in enumerate(parts) if _is_text(part)), default=len(parts))
    said = [{"type": "text", "text": text}] if text else []
    return message | {"content": [*parts[:place], *said, *parts[place + 1 :]]}


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(f"a tool call is not valid JSON: {value[:60]!r}.") from None
