"""Takes a model's reasoning out of its output."""

import re
from typing import Any, NamedTuple

_TAG = re.compile(
    r"(?P<opens><(?:seed:)?(?:think|thinking|thought)>|\[THINK\]|◁think▷|<\|channel>"
    r"|<\|(?:START_THINKING|begin_of_thought)\|>)"
    r"|</(?:seed:)?(?:think|thinking|thought)>|\[/THINK\]|◁/think▷|<channel\|>|<\|(?:END_THINKING|end_of_thought)\|>"
)
_AROUND_THE_ANSWER = re.compile(r"<\|(?:(?:START|END)_RESPONSE|(?:begin|end)_of_(?:solution|box))\|>")

# gpt-oss writes messages in the Harmony format: a header that names a channel, then a body.
_MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
# What is left of those headers when a server drops special tokens.
_BARE_HEADER = re.compile(r"(?:^|assistant)(analysis|final|commentary(?: to=[\w.-]+? ?(?:json|(?=\{)))?)")
_BARE_HARMONY = re.compile(r"assistant(?:final|commentary)")


class Reply(NamedTuple):
    """What an output says to the user. It is `unfinished` if it ends inside its reasoning."""

    text: str
    unfinished: bool
    tool_calls: list[dict[str, Any]] | None = None


def without_reasoning(text: str, inside: bool = False) -> Reply:
    """The output as a server that knows the model's format would return it.

    Args:
        text: The raw output.
        inside: Whether the chat template opened a reasoning block, so that the text starts inside it.
    """
    if text.startswith("analysis") and _BARE_HARMONY.search(text):
        text = _BARE_HEADER.sub(r"<|end|><|channel|>\1<|message|>", text)
    if "<|channel|>" in text:
        return _from_channels(text)
    if not inside and not any(mark in text for mark in "<[◁"):
        return Reply(text.strip(), False)
    kept: list[str] = []
    start = 0
    for tag in _TAG.finditer(text):
        if not inside and tag["opens"]:
            kept.append(text[start : tag.start()])
        elif not inside:
            kept.clear()  # The template opened this block, so all before was reasoning.
        inside, start = bool(tag["opens"]), tag.end()
    if not inside:
        kept.append(text[start:])
    return Reply(_AROUND_THE_ANSWER.sub("", "".join(kept)).strip(), inside)


def _from_channels(text: str) -> Reply:
    said: dict[str, list[str]] = {"final": [], "commentary": []}
    calls = []
    for message in _MESSAGE_END.split(text):
        header, _, body = message.partition("<|message|>")
        channel = _CHANNEL.search(header)
        if recipient := channel and _RECIPIENT.search(header):
            # A header with no body is a call that was cut off, and must not pass for one without arguments.
            calls.append({"name": recipient[1], "arguments": body.strip() or "{"})
        elif channel and channel[1] in said:
            said[channel[1]].append(body)
    answer = "\n".join(said["final"] or said["commentary"]).strip()
    return Reply(answer, not said["final"], calls or None)
