"""Token F1, for short free text."""

from collections import Counter
from functools import cache
from typing import Any

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Scorer
from slmgate.scorers.text import expected_texts, normalized, shown

_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# A number with its sign and separators, one character of a script without spaces, or a word with its vowel marks.
_TOKEN = rf"(?V1)(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{No}}\p{{Nl}}]--[{_UNSPACED}]]+"
_ARTICLES = {"a", "an", "the"}


class TokenF1(Scorer):
    version = 2

    def validate(self, example: Example) -> None:
        expected_texts(example)

    def canonical(self, example: Example, answer: Answer) -> str:
        return " ".join(sorted(_tokens(answer.text).elements()))

    def score(self, example: Example, answer: Answer) -> Score:
        given = _tokens(answer.text)
        value, gold = max((_f1(given, _tokens(gold)), gold) for gold in expected_texts(example))
        if value == 1:
            return Score(1.0, answer.text)
        reason = f"expected {shown(gold)}, got {shown(answer.text)}"
        return Score(value, answer.text or None, reason, "partly right" if value else "wrong answer")


@cache
def _token_pattern() -> Any:
    import regex  # `re` takes a vowel mark for the end of a word.

    return regex.compile(_TOKEN)


def _tokens(text: str) -> Counter[str]:
    plain = normalized(text)
    words = _token_pattern().findall(plain.replace("'", ""))
    return Counter([word for word in words if word not in _ARTICLES] or words or plain.split())


def _f1(given: Counter[str], gold: Counter[str]) -> float:
    shared = (given & gold).total()
    return 2 * shared / (given.total() + gold.total()) if shared else 0.0
