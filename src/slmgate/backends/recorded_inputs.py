"""Checks whether a recorded output answers the question that the dataset has under its id."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from slmgate.records import Example

# A number or a word is one token, so that "q1" is not found in "q10". Other scripts go by characters.
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+|\S")
_LABELS = ("role", "from", "type")


class Questions:
    """A dataset's questions, to compare with the inputs in a file of outputs."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._known = {_question(example) for example in examples}

    def matches(self, example: Example, recorded: Any) -> bool:
        """White space and letter case may differ, and the recorded input may be wrapped in a prompt or in messages.

        Args:
            example: The dataset's example.
            recorded: The `input` of the row with its id. One without text says nothing, and matches.
        """
        texts = [text for text in map(_comparable, _texts(recorded)) if text.strip()]
        question = _question(example)
        if not texts or _squeezed(question) in map(_squeezed, texts):
            return True
        # A longer question of the dataset may hold this one, as a prompt would.
        if texts[-1] in self._known:
            return False
        columns = {_comparable(text) for text in _texts(example.extra) if len(text.split()) > 1}
        return question in "".join(texts) or any(text in columns and text in question for text in texts)


def _question(example: Example) -> str:
    """The text of the input, or of its last turn from the user."""
    if isinstance(example.input, str):
        return _comparable(example.input)
    asked = [turn for turn in example.input if turn.get("role") == "user"] or example.input
    return _comparable(" ".join(_texts([turn.get("content") for turn in asked[-1:]])))


def _comparable(text: str) -> str:
    """A spreadsheet's guard against formulas, a leading quote, is dropped too."""
    tokens = _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold().lstrip("'"))
    return "".join(f" {token} " for token in tokens)


def _squeezed(text: str) -> str:
    return text.replace(" ", "")


def _texts(value: Any) -> Iterator[str]:
    """Every text in a value. A table holds messages as JSON, so such a text also gives those inside it."""
    if isinstance(value, str):
        yield value
        if value.startswith(("[{", "[\n", '{"')):
            try:
                yield from _texts(msgspec.json.decode(value))
            except (msgspec.DecodeError, RecursionError):
                return
    elif isinstance(value, dict):
        yield from _texts([inner for key, inner in value.items() if key not in _LABELS])
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner)
    elif value is not None:
        yield str(value)
