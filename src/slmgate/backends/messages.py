"""A chat message's content is text, or a list of parts."""

from slmgate.records import Message


def prefixed(message: Message, text: str) -> Message:
    content = message.get("content") or ""
    return message | {
        "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    }
