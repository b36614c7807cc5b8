"""The letter that an answer chooses."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, expected_of
from slmgate.scorers.statements import REACH, Statement, decisive, statements
from slmgate.scorers.text import as_text, composed, shown, turns

Letters = frozenset[str]

_EMPHASISED = re.compile(r"(?<!\w)[*_`$]{1,3}([A-Za-z\d])[*_`$]{1,3}(?!\w)")
_DECORATION = re.compile(r"\\(?:text|math)\w*|\\[()\[\]]|[*_`$]")
_LETTER = re.compile(r"(?<![A-Za-z\dÀ-ɏ°'’&-])(?<![A-Za-z\d]\.)[A-Za-z\d](?![A-Za-z\dÀ-ɏ+#&]|['’-][A-Za-z]|\.\w)")
_LEAD_IN = re.compile(
    r"(?:[\s:=(\[{<\"“#>-]|\b(?:option|choice|letter|clearly|definitely|probably|most likely|likely|therefore|thus"
    r"|actually|either|both)\b,?)*+",
    re.I,
)
_AND_OR = re.compile(
    r"[)\]}\"]?(?: ?,? ?(?:or|and|&)(?: maybe| possibly| perhaps)? | ?[,/] ?)(?:option )?[(\[{]?", re.I
)
_WORD_FOLLOWS = re.compile(r" +(?!(?:is|was|because|since|as|and|or|seems|fits|would be)\b)[\w\"]")
_NEW_CLAUSE = re.compile(r"[)\]]? (?!or\b|and\b|are\b)[a-z]")
_CUE = re.compile(
    r"(?:\b(?:option|choice|letter|is|be|it['’]s|choose|pick|select|say|with|so|therefore|thus|hence)[,:]? "
    r"|[a-z]{2}, |[(\[:] ?)$",
    re.I,
)
_SENTENCE_START = re.compile(r"(?:^|[.!?:\n])[\s\"]*$")
_RULED_OUT_BEFORE = re.compile(
    r"(?:\bnot|n['’]t|\bnor|\bneither|\bunlike|\bthan|\bout)(?: be)?(?: option| choice)? \(?$", re.I
)
_RULED_OUT_AFTER = re.compile(
    r"\)?(?:(?:,| and|, and) \(?\w\)?){0,9} "
    r"(?:(?:is|are) (?:not|wrong|incorrect|false)|(?:is|are|does|can)n?['’]t|cannot|does not)"
)
_ENDORSED_BEFORE = re.compile(
    r"\b(?:(?:correct|right|best) (?:option|choice|one)(?: is)?:?"
    r"|I(?: would| will|['’]d|['’]ll)? (?:choose|pick|select|go with))"
    r" (?:option )?\(?$",
    re.I,
)
_ENDORSED_AFTER = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)\b")
_LABEL_AFTER = re.compile(r"[.):\]]| ?(?:\n|$|[-–—,(])")
_NEXT_LABEL = re.compile(r"[.):] [^\n]*?(?:\n\s*| )\(?([A-Z\d])[.):] ")


class ChoiceSettings(ScorerSettings, frozen=True, kw_only=True):
    choices: Annotated[str, Meta(pattern=r"^[A-Z0-9]{2,}$")] = "ABCDEFGHIJ"


class Choice(Scorer):
    version = 1
    Settings = ChoiceSettings
    settings: ChoiceSettings

    def __init__(self, settings: ChoiceSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._choices = frozenset(settings.choices)

    def validate(self, example: Example) -> None:
        self._gold(example)

    def canonical(self, example: Example, answer: Answer) -> str | None:
        chosen = self._extract(answer.text)
        return min(chosen) if len(chosen) == 1 else None

    def score(self, example: Example, answer: Answer) -> Score:
        gold = self._gold(example)
        chosen = self._extract(answer.text)
        if not chosen:
            return Score(0.0, None, "the answer chooses no letter", "no choice")
        if len(chosen) > 1:
            return Score(0.0, None, f"the answer names {' and '.join(sorted(chosen))}", "several choices")
        [letter] = chosen
        return (
            Score(1.0, letter)
            if letter == gold
            else Score(0.0, letter, f"expected {gold}, got {letter}", "wrong choice")
        )

    def _gold(self, example: Example) -> str:
        gold = as_text(expected_of(example)).strip(" ().").upper()
        if gold not in self._choices:
            raise ValueError(f"`expected` is {shown(example.expected)}, not one of `choices` ({self.settings.choices})")
        return gold

    def _extract(self, text: str) -> Letters:
        return next(filter(None, map(self._chosen, turns(_undecorated(text)))), frozenset())

    def _chosen(self, text: str) -> Letters:
        stated = sorted([*self._stated(text), *self._endorsed(text)], key=lambda pair: pair[0].start)
        return decisive(text, stated) or self._opening(text) or self._mentioned(text)

    def _stated(self, text: str) -> Iterator[tuple[Statement, Letters]]:
        for statement in statements(text):
            said = text[statement.end : statement.end + REACH]
            labelled = text[statement.end - 1] in ":>\n#"
            if letters := self._leading(said, sentence_start=labelled):
                yield statement, letters

    def _endorsed(self, text: str) -> Iterator[tuple[Statement, Letters]]:
        for letter in self._letters(text):
            start, end = letter.span()
            if _ENDORSED_AFTER.match(text, end) or _ENDORSED_BEFORE.search(text, max(start - 40, 0), start):
                preceded = re.search(r"\b[A-Z]\)? (?:or|and) \(?$", text[max(start - 10, 0) : start])
                letters = self._leading(text[start : start + REACH], sentence_start=False)
                if letters and not preceded:
                    yield Statement("answer", False, start, end), letters

    def _leading(self, said: str, *, sentence_start: bool) -> Letters:
        """The letter that a text begins with, and any that it offers beside it."""
        position = _LEAD_IN.match(said).end()  # type: ignore[union-attr]
        sentence_start = sentence_start and not said[:position].strip(' \n"#')
        letters: list[str] = []
        after_comma = False
        while (match := _LETTER.match(said, position)) and (letter := match[0].upper()) in self._choices:
            is_word = match[0] in "aIi" or (match[0] == "A" and sentence_start and not letters)
            if (is_word and _WORD_FOLLOWS.match(said, match.end())) or _RULED_OUT_AFTER.match(said, match.end()):
                break
            if after_comma and _NEW_CLAUSE.match(said, match.end()):
                break
            letters.append(letter)
            if not (joint := _AND_OR.match(said, match.end())):
                break
            position, after_comma = joint.end(), "or" not in joint[0].split()
        return frozenset(letters)

    def _opening(self, text: str) -> Letters:
        """A letter that opens the answer as its label, unless the answer only lists the options again."""
        letters = self._leading(text[:REACH], sentence_start=True)
        first = _LETTER.search(text)
        if len(letters) != 1 or not first:
            return letters
        if not _LABEL_AFTER.match(text, first.end()) and not re.match(r" (?:because|since|as)\b", text[first.end() :]):
            return frozenset()
        following = _NEXT_LABEL.match(text[:REACH], first.end())
        in_order = following and following[1] in self._choices and ord(following[1]) == ord(first[0].upper()) + 1
        return letters | {following[1]} if following and in_order else letters

    def _mentioned(self, text: str) -> Letters:
        """The letters that prose puts forward. "Vitamin C" and "not B" put none forward."""
        letters: set[str] = set()
        for letter in self._letters(text):
            start = letter.start()
            before = text[max(start - 20, 0) : start]
            opens = bool(_SENTENCE_START.search(before))
            if (opens or _CUE.search(before)) and not _RULED_OUT_BEFORE.search(before):
                letters |= self._leading(text[start : start + REACH], sentence_start=opens)
        return frozenset(letters)

    def _letters(self, text: str) -> Iterator[re.Match[str]]:
        for match in _LETTER.finditer(text):
            bracketed = text[match.start() - 1 : match.end() + 1] == f"({match[0]})"
            if (match[0].upper() if bracketed else match[0]) in self._choices:
                yield match


def _undecorated(text: str) -> str:
    """An emphasised letter gets brackets, since it is then no article."""
    text = _DECORATION.sub(" ", _EMPHASISED.sub(r"(\1)", composed(text, "NFKC")))
    return re.sub(r" (?=[.,:)])", "", re.sub(r"[ \t]+", " ", text)).strip()
