"""The answer holds a text, a whole word or a pattern, in any case."""

import re
from functools import lru_cache
from typing import Any, Literal, get_args

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, Unscored, expected_of
from slmgate.scorers.text import as_text, composed, folded, shown
from slmgate.settings import suggest

Kind = Literal["substr", "all", "word", "regex"]
KINDS = get_args(Kind)

_SECONDS = 1.0
_SECONDS_ONCE_SLOW = 0.01
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"  # Thai, Japanese and Chinese put no space between words.
_INSIDE_A_WORD = re.compile(
    rf"(?<={_LETTER}){_LETTER}|(?<=\d)[.,/]\d|(?<=\d[.,/])\d|(?<=(?<!\w)[-−.])\d|(?<={_LETTER})['’]t\b"
)


class CheckSettings(ScorerSettings, frozen=True, kw_only=True):
    """`match` is how to look for the `expected` of an example that has no `check`."""

    match: Kind | None = None


class Check(Scorer):
    version = 1
    Settings = CheckSettings
    settings: CheckSettings

    def __init__(self, settings: CheckSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._slow_patterns: set[str] = set()

    def validate(self, example: Example) -> None:
        kind, values = self._check_of(example)
        if kind == "regex":
            _compiled(values[0])

    def canonical(self, example: Example, answer: Answer) -> str:
        check = example.extra.get("check") or self.settings.match
        kind = check.get("type") if isinstance(check, dict) else check
        # A pattern can turn case back on, and a check that is not known yet may be a pattern.
        return composed(answer.text) if kind in (None, "regex") else folded(answer.text)

    def score(self, example: Example, answer: Answer) -> Score | Unscored:
        kind, values = self._check_of(example)
        if kind == "regex":
            return self._search(values[0], answer.text)
        text = folded(answer.text)
        holds = _holds_word if kind == "word" else str.__contains__
        found = [value for value in values if holds(text, folded(value))]
        if len(found) == len(values):
            return Score(1.0, found)
        lacking = ", ".join(shown(value) for value in values if value not in found)
        return Score(0.0, found or None, f"the answer lacks {'the word ' * (kind == 'word')}{lacking}", "not found")

    def _search(self, pattern: str, text: str) -> Score | Unscored:
        # A pattern that many examples share must not cost a second on each.
        seconds = _SECONDS_ONCE_SLOW if pattern in self._slow_patterns else _SECONDS
        try:
            match = _compiled(pattern).search(composed(text), timeout=seconds)
        except (TimeoutError, MemoryError):
            self._slow_patterns.add(pattern)
            return Unscored(f"the pattern {shown(pattern)} takes too long on this output; simplify it")
        return Score(1.0, [match[0]]) if match else Score(0.0, None, f"nothing matches {shown(pattern)}", "not found")

    def _check_of(self, example: Example) -> tuple[str, list[str]]:
        check = example.extra.get("check")
        if check is None:
            check = self.settings.match
        if check in KINDS:
            check = {"type": check, "value": expected_of(example)}
        if check is None:
            raise ValueError("it has no `check`. Add one, or set the scorer's `match` to look for `expected`")
        if not isinstance(check, dict) or not check.keys() >= {"type", "value"}:
            forms = f"one of {', '.join(KINDS)}, or an object with `type` and `value`"
            raise ValueError(f"its `check` is {shown(check)}, but must be {forms}")
        kind, value = check["type"], check["value"]
        if kind not in KINDS:
            raise ValueError(f"its check has the unknown type {shown(kind)}. {suggest(str(kind), KINDS)}")
        values = value if isinstance(value, list) else [value]
        if len(values) > 1 and kind in ("substr", "regex"):
            raise ValueError(f"a `{kind}` check takes one value; `all` and `word` take a list")
        if not values or not all(isinstance(one, str | int | float) and one != "" for one in values):
            raise ValueError(f"its check looks for {shown(value)}, which is empty or no text")
        return kind, [as_text(one) for one in values]


def _holds_word(text: str, word: str) -> bool:
    start = text.find(word)
    while start >= 0:
        if not _INSIDE_A_WORD.match(text, start) and not _INSIDE_A_WORD.match(text, start + len(word)):
            return True
        start = text.find(word, start + 1)
    return False


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    import regex

    try:
        return regex.compile(composed(pattern), regex.IGNORECASE)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"its pattern {shown(pattern)} is no regular expression: {error}") from None
