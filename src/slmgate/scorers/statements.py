"""The places where an answer says "this is my answer". Numbers and choices share them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from slmgate.scorers.text import CORRECTION

T = TypeVar("T")

REACH = 240

# Each alternative starts with a plain character, which lets the search skip ahead.
_MARKER = re.compile(
    r"""\#\#\#\#(?!\#)
      | \\(?:boxed|fbox)\ ?(?=\{)
      | <answer>
      | \nA:(?![^\n]*+\nB:)
      | [Aa](?:nswer|NSWER|ntwort)[*_"]{0,3}
        (?:\ (?:to|for)\ (?:the|this|your)\ (?:question|problem))?
        (?:\ (?:is|IS|was|(?:would|should|must|will)\ be|ist|lautet)\b|\ ?[:=]|[ ]*\n)
      | [Ii]t(?:\ is|['’]s|\ should\ be)\b | I\ meant?\b
      | 答案[是为:：]+""",
    re.X,
)
_NOT_MEANT = re.compile(
    r"\b(?:if|whether|suppose|assume|assuming|wrong|incorrect|tempting|naive|not|compute|calculate|to \w+)"
    r"(?: that)?(?: the| an| my)?"
    r"(?: final| correct)? $",
    re.I,
)
_FINAL = re.compile(r"(?:final|correct)[ _]$", re.I)


class Statement(NamedTuple):
    """What is stated follows `end`. A `final` one outranks a passing "the answer is".

    The `marker` is `####`, `boxed`, `tag`, `answer`, or a `label` that may stand before the whole working.
    """

    marker: str
    final: bool
    start: int
    end: int


def statements(text: str) -> Iterator[Statement]:
    for match in _MARKER.finditer("\n" + text):
        start, end = max(match.start() - 1, 0), match.end() - 1
        if match[0] == "\nA:":
            yield Statement("label", False, start, end)
        elif match[0][0] in "#\\<":
            yield Statement({"#": "####", "\\": "boxed", "<": "tag"}[match[0][0]], True, start, end)
        elif match[0][0] in "Ii":
            if CORRECTION.search(text, max(start - 30, 0), start):
                yield Statement("answer", False, start, end)
        elif not _NOT_MEANT.search(text, max(start - 30, 0), start):
            final = bool(_FINAL.search(text, max(start - 8, 0), start))
            opens = not final and match[0].endswith(":") and start <= 3
            yield Statement("label" if opens else "answer", final, start, end)


def decisive(text: str, stated: Iterable[tuple[Statement, T]]) -> T | None:
    """The last final statement, or else the last of all. A correction lets any later one overrule."""
    chosen, final, since = None, False, 0
    for statement, reading in stated:
        if statement.final or not final or CORRECTION.search(text, since, statement.start):
            chosen, final = reading, statement.final
        since = statement.end
    return chosen
