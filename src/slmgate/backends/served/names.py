"""The names of models and tools, as servers spell them."""

import re
from typing import Any

from slmgate.records import Message, digest

_DATE = re.compile(r"[-_@.:](\d{4}-\d\d-\d\d|\d\d-\d{4}|\d\d-\d\d|\d{8}|\d{4}|0\d\d)")
_DECORATION = re.compile(r"([-:@]latest|:free|\.gguf)$")
_FORBIDDEN_IN_TOOL_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST_TOOL_NAME = 64


def is_same_model(asked: str, answered: str) -> bool:
    """Whether a reply's model is the one that was asked for, perhaps with a date after it or an owner before it."""
    (*asked_path, asked_name), (*answered_path, answered_name) = (
        _DECORATION.sub("", name.lower()).split("/") for name in (asked, answered)
    )
    if any(one != other for one, other in zip(reversed(asked_path), reversed(answered_path), strict=False)):
        return False
    rest = answered_name.removeprefix(asked_name)
    return answered_name.startswith(asked_name) and (not rest or bool(_DATE.fullmatch(rest)))


def allowed_tool_names(tools: list[dict[str, Any]], messages: list[Message]) -> dict[str, str]:
    """A new name for each tool whose name OpenAI's API forbids, such as `math.sqrt`."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    names = dict.fromkeys(str(item["function"].get("name")) for item in (*tools, *calls) if "function" in item)
    renamed: dict[str, str] = {}
    for name in names:
        allowed = _FORBIDDEN_IN_TOOL_NAME.sub("_", name)[:_LONGEST_TOOL_NAME]
        if allowed != name:
            taken = allowed in names or allowed in renamed.values()
            renamed[name] = f"{allowed[: _LONGEST_TOOL_NAME - 7]}_{digest(name)[:6]}" if taken else allowed
    return renamed


def with_tool_names(item: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """A tool, a call or a message, with the new names in the place of the old."""
    if "function" in item:
        return item | {"function": with_tool_names(item["function"], renamed)}
    if "tool_calls" in item:
        return item | {"tool_calls": [with_tool_names(call, renamed) for call in item["tool_calls"]]}
    return item | {"name": renamed[item["name"]]} if item.get("name") in renamed else item
