"""Finds the JSON in an answer. Broken JSON is never repaired."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from slmgate.limits import MAX_NESTING
from slmgate.scorers.text import CORRECTION

JSON_START = r"""\{\s*+(?:["'}]|\w++\s*+:|\Z)|\[\s*+(?:[\[\]{"]|-?\d++\s*+[,.\]])"""

_START = re.compile(JSON_START)
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_JSON_PART = re.compile(_STRING + r"|[\[\]{}]", re.S)
_PYTHON_PART = re.compile(_STRING + r"|(?<!\w)'(?:[^'\\]|\\.)*+'?|[\[\]{}()]", re.S)
_HOLDS_OBJECTS = re.compile(r"[\[\s]*+\{")
_STRAY = re.compile(r'\s*+(?:\}|,\s*+"\w++"\s*+:)')
_ANOTHER_WAY = re.compile(r"\b(?:or|alternatively)\b", re.I)


class Found(NamedTuple):
    """An answer's JSON. `bare` if nothing else is there; `alone` if no other JSON is."""

    value: Any
    bare: bool
    alone: bool


class NoJsonError(ValueError):
    def __init__(self, failure: str, reason: str) -> None:
        super().__init__(reason)
        self.failure = failure


def parse_json(text: str) -> Any:
    """Strictly: no NaN, trailing comma or single quote."""
    if text.count("[") + text.count("{") > MAX_NESTING and any(d > MAX_NESTING for d, _ in _depths(text, 0)):
        raise NoJsonError("broken JSON", f"the JSON is nested more than {MAX_NESTING} deep")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError) as error:
        cause = str(error).removeprefix("JSON is malformed: ").replace("Input data was truncated", "it never closes")
        raise NoJsonError("broken JSON", f"the JSON is broken: {cause}") from None


def find_json(text: str) -> Found:
    """The whole text, else the first value in a code fence, else the first in prose, unless it is then corrected."""
    try:
        return Found(parse_json(text), bare=True, alone=True)
    except NoJsonError:
        spans = _candidates(text)
    if not spans:
        raise NoJsonError("no JSON", "the answer holds no JSON")
    start, end = spans[0]
    for later_start, later_end in spans[1:]:
        if CORRECTION.search(text, end, later_start):
            start, end = later_start, later_end
        elif _ANOTHER_WAY.search(text, end, later_start):
            raise NoJsonError("several answers", "the answer offers more than one JSON value")
        else:
            break
    return Found(parse_json(text[start:end]), bare=False, alone=len(spans) == 1)


def closing(text: str, start: int, *, python: bool = False) -> int:
    """Where the bracket at `start` closes, or the end of the text if it never does."""
    return next((end for depth, end in _depths(text, start, python) if depth == 0), len(text))


def json_end(text: str, start: int) -> int:
    """Where the value at `start` ends, with any stray brace or member after it, which makes it broken."""
    end = closing(text, start)
    return stray.end() if (stray := _STRAY.match(text, end)) else end


def _depths(text: str, start: int, python: bool = False) -> Iterator[tuple[int, int]]:
    depth = 0
    for part in (_PYTHON_PART if python else _JSON_PART).finditer(text, start):
        first = text[part.start()]
        depth += (first in "[{(") - (first in "]})")
        yield depth, part.end()


def _candidates(text: str) -> list[tuple[int, int]]:
    """Outermost brackets only: a valid inner part of a broken value does not count as an answer."""
    spans, fenced, fences, end = [], set(), 0, 0
    while opening := _START.search(text, end):
        fences += text.count("```", end, opening.start())
        end = json_end(text, opening.start())
        spans.append((opening.start(), end))
        if fences % 2:
            fenced.add(spans[-1])
    spans = [span for span in spans if _HOLDS_OBJECTS.match(text, span[0])] or spans
    return [span for span in spans if span in fenced] or spans
