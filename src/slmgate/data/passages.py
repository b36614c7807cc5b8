"""The passage that an example's question is about."""

from typing import Any

from slmgate.data.columns import keys_by_name
from slmgate.records import Example

PASSAGE_KEYS = ("context", "passage", "contexts", "passages", "article", "paragraph", "story", "flores_passage")


def passage_of(example: Example) -> str:
    """The text of the example's passage, or of its several passages. It is empty if there is none."""
    named = keys_by_name(tuple(example.extra))
    given = next((example.extra[named[name]] for name in PASSAGE_KEYS if name in named), None)
    texts: list[Any] = given if isinstance(given, list) else [given]
    return "\n\n".join(texts).strip() if all(isinstance(text, str) for text in texts) else ""
