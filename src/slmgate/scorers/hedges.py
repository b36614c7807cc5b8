"""The ways in which a text holds an answer without settling on it: a guess among several, a list, or a denial."""

import re

from slmgate.scorers.languages import column
from slmgate.scorers.numerals import CURRENCY, numerals, read
from slmgate.scorers.statements import REACH

HEDGE_REACH = 40

OPERATOR = re.compile(r"[ %)]*+(?:[a-w][a-z]++ )?(?:(?:[-+*/×x÷·^]|\\times|\\cdot|\\div) ?[$(]*\d|=)")
_HEDGE = re.compile(
    rf"[ %*$]*+(?:[^\W\d]{{1,12}}?)??[.,，、]? ?\(?(?:{column('either')}|(?<= )to"
    r"|(?i:but |though )?[Ii]t (?:could|might|may) also be)"
    rf"(?: (?:maybe|possibly|perhaps|it (?:is|could be|might be)))? ?\**{CURRENCY}?"
)
EITHER = re.compile(column("either"))
_NEXT_IN_LIST = re.compile(rf"[%*$]*+(?:(?:[,;] |[，、；]|,? ?{column('both')}| [/|] )\s?| )\**{CURRENCY}?")
_ENDS_AN_ITEM = re.compile(rf"[%*$]*+(?:[^\w ]|$| [\d/|]| ?{column('both')}| ?{column('either')})")
_ONLY_NUMBERS = re.compile(rf"(?:[\d\s.,;，、；。$%*\[\]-]|{column('both')})*+")
_DENIAL = re.compile(
    rf"(?:{column('is_not')}|n['’]t (?:be|equal)|≠|!=|\\neq?|answer is (?:more|less|greater|fewer|other) than"
    rf"|(?:(?:not|n['’]t) (?:think|believe|say|sure|true)|doubt)(?: that| if| whether)?"
    r" (?:the answer is|it is|it['’]s))"
    rf"[ *:]*+(?:\\boxed\{{)?{CURRENCY}?$"
)
# What follows an answer and takes it back, as in "18? No." The "No" of "18. No eggs are left" does not.
RETRACTION = (
    r"[.?!,…—– -]{1,5}+(?i:no|nope|nah|not really|not quite|wrong|incorrect|of course not"
    r"|I (?:don['’]t|do not) think so|(?:that|this|which)(?: is|['’]s) (?:wrong|incorrect|not (?:right|correct|it)))"
    r"(?:[.!,]|\s*+$)"
)
_REJECTION = re.compile(rf"[%*$}}]*+(?: ?{column('is_wrong')}|(?: [a-z]++(?=[.?!…]))?(?=[.?!,…]| [—–-]){RETRACTION})")
_NO_ANSWER = re.compile(
    r"\b(?:question|problem|prompt|answer|it|this|that)(?: is|['’]s| seems) (?:too |a bit )?"
    r"(?:unclear|ambiguous|vague|incomplete|unknown|not clear|(?:hard|impossible) to (?:say|tell|know))"
    r"|\b(?:not enough|insufficient|need more) (?:information|context|details)"
    r"|\b(?:cannot|can['’]t) (?:be (?:determined|answered)|tell|say|determine)|\bnone of (?:the|these)\b|\bno idea\b"
    r"|^it depends|^unclear|\b(?:please|you) (?:clarify|rephrase)|\b(?:do not|don['’]t) understand",
    re.I,
)
NOT = re.compile(rf"[ *]*+{column('is_not')}[ *]*+{CURRENCY}?")


def is_list(text: str, point: str) -> bool:
    """Whether the text holds nothing but numbers, which differ. `30-6` is a sum and no list."""
    if not _ONLY_NUMBERS.fullmatch(text) or re.search(r"\d ?[-*] ?\d", text):
        return False
    return len({read(match, point).value for match in numerals(text)}) > 1


def numeral_at(text: str, start: int) -> re.Match[str] | None:
    match = next(numerals(text, start, start + REACH), None)
    return match if match and match.start() == start else None


def next_in_list(text: str, match: re.Match[str]) -> re.Match[str] | None:
    """The 19 of "18, 19, 20", but not the 9 of "18, 9 from each box" or of "18, 9 * 2"."""
    other = (joint := _NEXT_IN_LIST.match(text, match.end())) and numeral_at(text, joint.end())
    return other if other and _ENDS_AN_ITEM.match(text, other.end()) and not OPERATOR.match(text, other.end()) else None


def is_denied(text: str, start: int, end: int) -> bool:
    return bool(_DENIAL.search(text, max(start - HEDGE_REACH, 0), start) or _REJECTION.match(text, end))


def gives_no_answer(text: str) -> bool:
    """Whether the text's first sentence says that the question cannot be answered."""
    return bool(_NO_ANSWER.search(re.split(r"[.!?\n]", text[:REACH])[0]))


def other_guess(text: str, match: re.Match[str], point: str) -> re.Match[str] | None:
    if not (hedge := _HEDGE.match(text, match.end(), match.end() + HEDGE_REACH)):
        return None
    if (other := numeral_at(text, hedge.end())) and _same_unit(text, match, other):
        return other if read(other, point).value != read(match, point).value else None
    return None


def _same_unit(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    """ "90 minutes or 1.5 hours" states one value twice, while "5 or 6 days" gives two guesses."""
    units = [re.match(r" ?(%|[a-z]*)", text[match.end() : match.end() + 20]) for match in (first, second)]
    before, after = (unit[1] if unit else "" for unit in units)
    return before == after or ((before in ("", "to") or bool(EITHER.match(text, first.end() + 1))) and after != "%")
