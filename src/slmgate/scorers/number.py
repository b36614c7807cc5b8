"""The final number of an answer, compared by value."""

import re
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Literal, NamedTuple

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Scorer, ScorerSettings, expected_of
from slmgate.scorers.comparators import Tolerance
from slmgate.scorers.hedges import (
    EITHER,
    HEDGE_REACH,
    NOT,
    OPERATOR,
    is_denied,
    is_list,
    next_in_list,
    numeral_at,
    other_guess,
)
from slmgate.scorers.json_text import closing
from slmgate.scorers.languages import column
from slmgate.scorers.numerals import (
    CURRENCY,
    IN_SIGNS,
    Numeral,
    amount,
    counted,
    decimal_point,
    last_numeral,
    numerals,
    plain,
    read,
    respelled,
    within,
)
from slmgate.scorers.statements import REACH, Statement, decisive, statements
from slmgate.scorers.text import input_text, shown, turns

_WORDS_OF_A_UNIT = 3

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate([*_UNITS.split(), "seventeen", "eighteen", "nineteen"])}
_WORDS |= {word: 20 + 10 * n for n, word in enumerate(_TENS.split())}
_IN_WORDS = re.compile(rf"[\s*:]*+({'|'.join(_WORDS)})(?:[- ]({'|'.join(_UNITS.split()[1:10])}))?[.!*]*(?:\n|$)", re.I)
_IN_SIGNS = re.compile(rf"[\s*:：]*+({IN_SIGNS})[^\W\d]{{0,3}}[。.!*]*(?:\n|$)")

_LEAD_IN = re.compile(
    rf"(?:[\s*_`\"'(\[{{:=≈~：、「（]|{CURRENCY}|\\[(\[]|\\(?:text|math)\w*|\\approx|[a-z] ?="
    rf"|{column('about')}|\b(?:therefore|thus|just|then|actually|usd|eur),?)*+",
    re.I,
)
_IRRATIONAL_BEFORE = re.compile(r"(?:sqrt|√|\blog|\bln|\bsin|\bcos|\btan)[ {(]?$|(?:π|pi|\})\}?[/{]$")
_IRRATIONAL_AFTER = re.compile(r" ?(?:\\?sqrt|√|π|\\?pi\b|/ ?(?:\\?sqrt|√|π|\\?pi\b))")
_RANGE = re.compile(
    rf"(?:between \S*\d\S*(?: \w+)? and"
    # "It rose from 12 to 18" settles on 18.
    r"|(?:where|thing|rang\w+|var(?:y|ies|ying)|\bis|\bbe|^\W*+) ?from \S*\d\S*(?: \w+)? (?:up )?to)"
    rf" {CURRENCY}?$",
    re.I,
)
_CLAUSE_END = re.compile(r"[.!?;](?:\s|$)|[\n。，、；।،]|,? \(|, |\s(?:because|since|which|as)\s")
_SENTENCE_END = re.compile(r"[.!] |[。।]|,? (?:because|since)\b| \(")
_BEFORE_AN_ASIDE = re.compile(
    r"\s*+(?:[^.\n]|\.\d)++[.\s*]++(?:Explanation|Reason(?:ing)?|Check|Verification|Note)\**:"
)
_EQUALS = re.compile(rf"=[ *]*+{CURRENCY}?$")
_HEADING = re.compile(r"[.):] +\**[A-Z]")
_DECLINES = re.compile(r"(?:it |that |there is )?(?:not?|none|unknown|undefined|impossible|cannot|can't)\b", re.I)
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")


class NumberSettings(ScorerSettings, frozen=True, kw_only=True):
    extract: Literal["stated", "last"] = "stated"
    tolerance: Tolerance = 0.0
    relative_tolerance: Tolerance = 0.0
    locale: str | None = None

    def __post_init__(self) -> None:
        decimal_point(self.locale)


class _Reading(NamedTuple):
    numeral: Numeral
    written: str


class Number(Scorer):
    version = 3
    Settings = NumberSettings
    settings: NumberSettings

    def validate(self, example: Example) -> None:
        self._gold(example)

    def canonical(self, example: Example, answer: Answer) -> Hashable:
        found = self._extract(respelled(answer.text))
        if found is None or (value := found.numeral.value) is None:
            return None
        other = _in_asked_unit(found.numeral, example)
        return value if other is None else (value, other)

    def score(self, example: Example, answer: Answer) -> Score:
        gold = self._gold(example)
        found = self._extract(respelled(answer.text))
        if found is None:
            return Score(0.0, None, "the answer holds no number", "no number")
        value = found.numeral.value
        if value is None:
            return Score(0.0, None, f"{shown(found.written)} does not settle on one plain number", "no single number")
        in_asked_unit = _in_asked_unit(found.numeral, example) == gold
        if in_asked_unit or within(value, gold, self.settings.tolerance, self.settings.relative_tolerance):
            return Score(1.0, plain(value))
        return Score(0.0, plain(value), f"expected {plain(gold)}, got {plain(value)}", "wrong number")

    def _gold(self, example: Example) -> Fraction:
        expected = expected_of(example)
        final = expected.rpartition("####")[2].strip() if isinstance(expected, str) else expected
        gold = amount(final, decimal_point(self.settings.locale))
        if gold is None:
            raise ValueError(f"`expected` is {shown(expected)}, which is not a number")
        return gold

    def _extract(self, text: str) -> _Reading | None:
        point = decimal_point(self.settings.locale)
        if self.settings.extract == "last":
            match = last_numeral(text)
            return _Reading(read(match, point), match[0]) if match else None
        for turn in turns(text):
            if found := decisive(turn, _stated(turn, point), _together) or _last(turn, point) or _in_words(turn):
                return found
        return None


def _in_asked_unit(numeral: Numeral, example: Example) -> Fraction | None:
    """To a question that asks in millions, "5 million" is 5."""
    return numeral.in_magnitudes() if numeral.magnitude and numeral.magnitude in input_text(example).lower() else None


def _together(first: _Reading, second: _Reading) -> _Reading:
    return second if first.numeral.value == second.numeral.value else _unclear(f"{first.written} or {second.written}")


def _stated(text: str, point: str) -> Iterator[tuple[Statement, _Reading]]:
    claimed = None
    for statement in statements(text):
        said = text[statement.end : statement.end + REACH]
        if (denial := NOT.match(said)) and (denied := numeral_at(said, denial.end())):
            if read(denied, point).value == claimed:  # The answer takes back what it has stated.
                yield statement._replace(final=True), _unclear(said[: denied.end()])
            continue
        if statement.marker == "boxed":
            found = _boxed(said[: closing(said, 0)], point)
            if is_denied(text, statement.start, statement.end + closing(said, 0)):
                continue
        else:
            found = _leading(said, point, statement) or _in_words(said)
            if not found and statement.marker != "####" and (statement.final or _BEFORE_AN_ASIDE.match(said)):
                found = _in_sentence(said, point)
        if found:
            claimed = found.numeral.value
            yield statement, found


def _boxed(content: str, point: str) -> _Reading | None:
    result = content.rpartition("=")[2]
    matches = list(numerals(result))
    if len(matches) == 1:
        return _whole(result, matches[0], point)
    return _in_words(content.strip("{}")) or (_unclear(content) if content.strip("{} .") else None)


def _leading(said: str, point: str, statement: Statement) -> _Reading | None:
    """The number that a statement begins with, or the result of the sum that it begins with."""
    start = _LEAD_IN.match(said).end()  # type: ignore[union-attr]
    if (match := numeral_at(said, start)) is None:
        return None
    if (other := next_in_list(said, match)) and read(other, point).value != read(match, point).value:
        return _unclear(said[start : other.end()])
    if match.end() == len(said):
        return _whole(said, match, point)
    on_next_line = "\n" in said[:start]
    if (statement.marker == "####" or on_next_line) and _HEADING.match(said, match.end()):
        return None
    clause = said[: end.start() if (end := _CLAUSE_END.search(said, match.end())) else None]
    may_open_the_working = on_next_line or statement.marker == "label"
    if OPERATOR.match(clause, match.end()):
        goes_on = any(numerals(said, len(clause)))
        return None if may_open_the_working and goes_on else _result(clause, match, point)
    if may_open_the_working and len(clause[match.end() :].split()) > _WORDS_OF_A_UNIT:
        return None
    return _whole(said, match, point)


def _result(clause: str, first: re.Match[str], point: str) -> _Reading:
    """The side of an equation that is one number."""
    for match in reversed(list(numerals(clause, first.end()))):
        if _EQUALS.search(clause, 0, match.start()) and not OPERATOR.match(clause, match.end()):
            return _whole(clause, match, point)
    return _whole(clause, first, point) if clause[first.end() :].lstrip().startswith("=") else _unclear(clause)


def _in_sentence(said: str, point: str) -> _Reading | None:
    """The number in a sentence such as "Final answer: she makes $18 a day"."""
    line = said.lstrip(" \n*:").partition("\n")[0]
    if _DECLINES.match(line):
        return _unclear(line)
    if re.match(r"\d+[.)] ", line):
        return None
    bold = _BOLD.findall(line)
    return _last(bold[0] if len(bold) == 1 else _SENTENCE_END.split(line)[0], point)


def _last(text: str, point: str) -> _Reading | None:
    if not (match := last_numeral(text)):
        return None
    if is_list(text, point):
        return _unclear(text)
    near = max(match.start() - HEDGE_REACH, 0)
    if is_denied(text, *match.span()):
        return _instead(text[near : match.end()], match, point)
    earlier_ones = list(numerals(text, near, match.start()))[-2:]
    if len(earlier_ones) == 2 and all(next_in_list(text, earlier) for earlier in earlier_ones):
        return _unclear(text[earlier_ones[0].start() : match.end()])
    if span := _RANGE.search(text, near, match.start()):
        return _unclear(span[0] + match[0])
    if earlier_ones and EITHER.search(text, near, match.start()):
        for earlier in earlier_ones:
            if (other := other_guess(text, earlier, point)) and other.start() == match.start():
                return _unclear(text[earlier.start() : match.end()])
    return _whole(text, match, point)


def _instead(words: str, denied: re.Match[str], point: str) -> _Reading:
    """The 18 of "It is 18, not 17". A number of an earlier sentence is only working."""
    sentence = re.split(r"[.!?] |[\n。]", words)[-1]
    *earlier, _ = list(numerals(sentence)) or [denied]
    if earlier and read(earlier[-1], point).value != read(denied, point).value:
        return _whole(sentence, earlier[-1], point)
    return _unclear(sentence)


def _whole(text: str, match: re.Match[str], point: str) -> _Reading:
    """The number, unless it is part of something larger: a root, a range, a denial, or one of two guesses."""
    start, end = match.span()
    if _IRRATIONAL_BEFORE.search(text, max(start - 6, 0), start) or _IRRATIONAL_AFTER.match(text, end):
        return _unclear(text[max(start - 6, 0) : end + 8])
    if is_denied(text, start, end):
        return _unclear(text[max(start - 12, 0) : end + 12])
    if other := other_guess(text, match, point):
        return _unclear(text[start : other.end()])
    return _Reading(read(match, point), match[0])


def _in_words(text: str) -> _Reading | None:
    if signs := _IN_SIGNS.match(text):
        return _Reading(Numeral(counted(signs[1])), signs[0])
    if not (match := _IN_WORDS.match(text)):
        return None
    value = sum(_WORDS.get(word.lower(), 0) for word in match.groups() if word)
    return _Reading(Numeral(Fraction(value)), match[0])


def _unclear(written: str) -> _Reading:
    return _Reading(Numeral(None), written.strip())
