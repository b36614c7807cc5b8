"""The places where an answer says "this is my answer". Numbers and choices share them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from slmgate.scorers.languages import column, phrases_of
from slmgate.scorers.text import CORRECTION

T = TypeVar("T")

REACH = 240

# Each alternative starts with a plain character, which lets the search skip ahead.
_MARKER = re.compile(
    r"""\#\#\#\#(?!\#)
      | \\(?:boxed|fbox)\ ?(?=\{)
      | <answer>
      | \nA:(?![^\n]*+\nB:)
      | [Aa](?:nswer|NSWER)[*_"]{0,3}
        (?:\ (?:to|for)\ (?:the|this|your)\ (?:question|problem))?
        (?:\ (?:is|IS|was|(?:would|should|must|will)\ be)\b|\ ?[:：=]|[ ]*\n)
      | [Ii]t(?:\ is|['’]s|\ should\ be)\b | I\ meant?\b""",
    re.X,
)
# Many languages put the verb last, so that the answer follows the noun directly.
_OTHER_MARKER = re.compile(
    rf"{column('answer')}(?P<final> ?{column('final')})?[*_\"】]{{0,3}}(?: ?{column('equals')})?(?: ?[:：=]|[ ]*\n)?"
)
# Much quicker than that search, and it rules out most English texts.
_MAY_BE_OTHER = re.compile(
    "|".join(sorted({form for noun in phrases_of("answer") for form in (noun, noun.capitalize(), noun.upper())}))
)
_NOT_MEANT = re.compile(
    r"\b(?:if|whether|suppose|assume|assuming|wrong|incorrect|tempting|naive|not|compute|calculate|to \w+"
    r"|(?:not|\w+n['’]t) (?:think|believe|say|sure|true|the case|mean)|doubt|false)"
    r"(?: that)?(?: the| an| my)?"
    r"(?: final| correct)? $",
    re.I,
)
_FINAL = re.compile(r"(?:final|correct)[ _]$", re.I)
_OTHER_FINAL = re.compile(rf"{column('final')}[ 的]?$")
# What stands between two statements that are offered side by side: the first one's answer, and at most an "or".
_SIDE_BY_SIDE = re.compile(
    rf"(?:\W*+(?:\\text\W*+)?[\w.,/]{{1,20}}+(?:</answer>)?\W*+)"
    rf"(?:(?:\w++\W++){{0,2}}?(?P<either>{column('either')}|(?i:alternatively))\W*+|(?P<both>{column('both')})\W*+)?"
    r"(?(either)(?:\w++\W++){0,4}|(?i:(?:maybe|perhaps|possibly)\W++)?(?i:(?:the|la|a|die|final)\W++){0,2})"
)


class Statement(NamedTuple):
    """What is stated follows `end`. A `final` one outranks a passing "the answer is".

    The `marker` is `####`, `boxed`, `tag`, `answer`, or a `label` that may stand before the whole working.
    """

    marker: str
    final: bool
    start: int
    end: int


def statements(text: str) -> list[Statement]:
    """In the order of the text."""
    return sorted([*_in_english(text), *_in_other_languages(text)], key=lambda statement: statement.start)


def _in_other_languages(text: str) -> Iterator[Statement]:
    if not _MAY_BE_OTHER.search(text):
        return
    for match in _OTHER_MARKER.finditer(text):
        start, end = match.span()
        final = bool(match["final"] or _OTHER_FINAL.search(text, max(start - 16, 0), start))
        opens = not final and match[0].endswith((":", "：")) and start <= 3
        yield Statement("label" if opens else "answer", final, start, end)


def _in_english(text: str) -> Iterator[Statement]:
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


def decisive(text: str, stated: Iterable[tuple[Statement, T]], together: Callable[[T, T], T]) -> T | None:
    """The last final statement, or else the last of all. A correction lets any later one overrule.

    Args:
        text: The answer.
        stated: Its statements in order, each with what was read from it.
        together: Combines two readings that the text offers side by side.
    """
    chosen, final = None, False
    previous: Statement | None = None
    for statement, reading in stated:
        corrected = bool(previous and CORRECTION.search(text, previous.end, statement.start))
        if chosen is not None and previous and not corrected and _side_by_side(text, previous, statement):
            chosen, final = together(chosen, reading), final or statement.final
        elif statement.final or not final or corrected:
            chosen, final = reading, statement.final
        previous = statement
    return chosen


def _side_by_side(text: str, first: Statement, second: Statement) -> bool:
    between = second.start - first.end < REACH and _SIDE_BY_SIDE.fullmatch(text, first.end, second.start)
    # "Answer:" is a label at the start of a text, and the same words later on are not.
    alike = first.final == second.final and first.marker in (second.marker, "label")
    return bool(between and (between["either"] or between["both"] or alike))
