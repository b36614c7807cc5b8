"""The letter that an answer chooses, or all the letters where several are right."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, expected_of
from slmgate.scorers.check import refusal_in
from slmgate.scorers.hedges import RETRACTION, gives_no_answer
from slmgate.scorers.languages import LANGUAGES, column
from slmgate.scorers.statements import REACH, Statement, decisive, statements
from slmgate.scorers.text import composed, input_text, shown, spellings, turns

Letters = frozenset[str]

_RUN_OF_LETTERS = re.compile(r"(?<![A-Za-z])[A-Z]{2,26}(?![A-Za-z])")
_EMPHASISED = re.compile(r"(?<!\w)[*_`$]{1,3}([A-Za-z\d])[*_`$]{1,3}(?!\w)")
_DECORATION = re.compile(r"\\(?:text|math)\w*|\\[()\[\]]|[*_`$]")
_LETTER = re.compile(r"(?<![A-Za-z\dÀ-ɏ°'’&-])(?<![A-Za-z\d]\.)[A-Za-z\d](?![A-Za-z\dÀ-ɏ+#&]|['’-][A-Za-z]|\.\w)")
_LEAD_IN = re.compile(
    rf"(?:[\s:=(\[{{<\"“#>«「『【、—–-]|(?:(?:a|la|die|de) |l['’])?{column('option')}|(?:a|la) (?=\(?[A-Z]\b)"
    r"|\b(?i:clearly|definitely|probably|most likely|likely|therefore|thus|actually|either|both)\b,?)*+"
)
_AND_OR = re.compile(
    rf"[)\]}}\"」]?(?: ?,? ?(?:(?P<either>{column('either')})|{column('both')}|&)(?: maybe| possibly| perhaps)? ?"
    rf"| ?[,/、،;|] ?)(?:(?:a|la) )?(?:{column('option')} ?)?[(\[{{「]?"
)
# Labels in a row, as in "(A) (B) (C)". The C of "B. C" is the text of option B.
_BESIDE = re.compile(r"([)\].]?)\s*(?:(?<=\n)- )?[(\[]?(?=[A-Z\d]\1\.?(?: ?(?:\n|$)|\s*[(\[]?[A-Z\d]\1(?!\w)))")
_WORD_FOLLOWS = re.compile(r" +(?!(?:is|was|because|since|as|and|or|seems|fits|would be)\b)[A-Za-zÀ-ɏ\d\"]")
_NEW_CLAUSE = re.compile(r"[)\]]? (?!or\b|and\b|are\b)[a-z]")
_CUE = re.compile(
    r"(?:\b(?:option|choice|letter|is|be|it['’]s|choose|pick|select|say|with|so|therefore|thus|hence)[,:]? "
    rf"|[a-z]{{2}}, |[(\[:「是は] ?|(?:{column('option')}|{column('equals')}) ?)$",
    re.I,
)
_SENTENCE_START = re.compile(r"(?:^|[.!?:\n。।])[\s\"]*$")
_RULED_OUT_BEFORE = re.compile(
    rf"(?:{column('is_not')}|n['’]t|\b(?i:unlike|than|out)|(?:not|n['’]t) (?:think|believe)(?: the answer| it) is)"
    rf"(?: be| la| a)?(?: ?{column('option')})? ?\(?$"
)
_RULED_OUT_AFTER = re.compile(
    rf"\)?(?:(?:[,、和]| and|, and) ?\(?\w\)?){{0,9}}(?: ?{column('option')})?"
    r"(?: (?:(?:is|are) (?:not|wrong|incorrect|false)|(?:is|are|does|can)n?['’]t|cannot|does not)"
    rf"|[都均]? ?{column('is_wrong')}|(?=\?|\.\.|…){RETRACTION})"
)
_ENDORSED_BEFORE = re.compile(
    r"\b(?:(?:correct|right|best) (?:option|choice|one)(?: is)?:?"
    r"|I(?: would| will|['’]d|['’]ll)? (?:choose|pick|select|go with))"
    r" (?:option )?\(?$",
    re.I,
)
_PICKED = re.compile(rf"{column('picks')}[ :]*(?:(?:a|la) |l['’])?(?:{column('option')} ?)?\(?$")
_ENDORSED_AFTER = re.compile(
    rf"\)?(?: is (?:the )?(?:correct|right|best|answer)\b|(?: ?{column('option')})? ?{column('is_right')})"
)
_OFFERED_BEFORE = re.compile(rf"(?<![A-Za-z])[A-Z]\)? ?(?:{column('either')}|{column('both')}|、) ?\(?$")
_LABEL_AFTER = re.compile(rf"[.):\]。、।」]|です|입니다| है| ?(?:\n|$|[-–—,(]|{column('option')})")
_SPEAKER = re.compile(
    r"A(?:: ?(?=I(?:['’]| [a-z])|Unfortunately|As an? )"
    r"|[:.)] ?(?=(?:I['’]m |I am )?(?i:sorry|not sure)|I (?:don['’]t|do not) know"
    r"|很?抱歉|对不起|申し訳|죄송|Lo siento|Désolé"
    r"|Desculpe|Извините|(?:Es t|T)ut mir leid)|(?P<label>[:.)]) ?)"
)
_FIRST_OPTION = re.compile(r"(?<!\w)A[.):] ([^\n]{1,240}?)\s\(?B[.):] ")
_NEXT_LABEL = re.compile(r"[.):] [^\n]*?(?:\n\s*| )\(?([A-Z\d])[.):] ")

_LATIN = {own: "ABCDE"[n] for row in LANGUAGES.values() for n, own in enumerate(row.letters)} | {"ا": "A", "إ": "A"}
_LOOKALIKES = {"А": "A", "В": "B", "С": "C", "Е": "E"}
# One that stands alone. Single Cyrillic letters are words too, so no word may follow those.
_OWN_LETTER = re.compile(
    rf"(?<![^\s(\[:*\"«「、は])(?![А-Я] (?!или|и )\w)"
    rf"([{''.join(_LATIN | _LOOKALIKES)}])ـ?(?![^\s.)\]:,،।*\"»」。、でが])"
)


class ChoiceSettings(ScorerSettings, frozen=True, kw_only=True):
    choices: Annotated[str, Meta(pattern=r"^[A-Z0-9]{2,}$")] = "ABCDEFGHIJ"


class Choice(Scorer):
    version = 2
    Settings = ChoiceSettings
    settings: ChoiceSettings

    def __init__(self, settings: ChoiceSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._choices = frozenset(settings.choices)
        self._takes_several = any(len(_gold_letters(example)) > 1 for example in context.examples)

    def validate(self, example: Example) -> None:
        self._gold(example)

    def canonical(self, example: Example, answer: Answer) -> str | None:
        chosen = self._extract(example, answer.text)
        return ", ".join(sorted(chosen)) if len(chosen) == 1 or (chosen and self._takes_several) else None

    def score(self, example: Example, answer: Answer) -> Score:
        gold = self._gold(example)
        chosen = self._extract(example, answer.text)
        if not chosen:
            return Score(0.0, None, "the answer chooses no letter", "no choice")
        if len(chosen) > 1 and not self._takes_several:
            return Score(0.0, None, f"the answer names {' and '.join(sorted(chosen))}", "several choices")
        said = ", ".join(sorted(chosen))
        if chosen == gold:
            return Score(1.0, said)
        return Score(0.0, said, f"expected {', '.join(sorted(gold))}, got {said}", "wrong choice")

    def _gold(self, example: Example) -> Letters:
        expected_of(example)
        if not (gold := _gold_letters(example)) <= self._choices:
            raise ValueError(f"`expected` is {shown(example.expected)}, not one of `choices` ({self.settings.choices})")
        return gold

    def _extract(self, example: Example, text: str) -> Letters:
        if named := _named_option(example, text) & self._choices:
            return named
        if self._takes_several:
            text = _RUN_OF_LETTERS.sub(lambda run: self._apart(run[0]), text)
        first, *later = (_undecorated(turn, example) for turn in turns(text))
        return next(filter(None, map(self._chosen, [_without_speaker(first, example), *later])), frozenset())

    def _apart(self, run: str) -> str:
        """`AC` is two letters. A word in capitals seldom has its letters in order."""
        return ", ".join(run) if list(run) == sorted(set(run) & self._choices) else run

    def _chosen(self, text: str) -> Letters:
        stated = sorted([*self._stated(text), *self._endorsed(text)], key=lambda pair: pair[0].start)
        return decisive(text, stated, frozenset.union) or self._opening(text) or self._mentioned(text)

    def _stated(self, text: str) -> Iterator[tuple[Statement, Letters]]:
        for statement in statements(text):
            said = text[statement.end : statement.end + REACH]
            labelled = text[statement.end - 1] in ":>\n#"
            denied = _RULED_OUT_BEFORE.search(text, max(statement.start - 20, 0), statement.start)
            if not denied and (letters := self._leading(said, sentence_start=labelled, stated=True)):
                yield statement, letters

    def _endorsed(self, text: str) -> Iterator[tuple[Statement, Letters]]:
        for letter in self._letters(text):
            start, end = letter.span()
            before = text[max(start - 40, 0) : start]
            if _ENDORSED_AFTER.match(text, end) or _ENDORSED_BEFORE.search(before) or _PICKED.search(before):
                preceded = _OFFERED_BEFORE.search(before) or _RULED_OUT_BEFORE.search(before)
                letters = self._leading(text[start : start + REACH], sentence_start=False)
                if letters and not preceded:
                    yield Statement("answer", False, start, end), letters

    def _leading(self, said: str, *, sentence_start: bool, stated: bool = False) -> Letters:
        """The letter that a text begins with, and any that it offers beside it."""
        position = _LEAD_IN.match(said).end()  # type: ignore[union-attr]
        sentence_start = sentence_start and not said[:position].strip(' \n"#')
        letters: list[str] = []
        after_comma = False
        while (match := _LETTER.match(said, position)) and (letter := match[0].upper()) in self._choices:
            is_word = match[0] in "aeIi" or (match[0] == "A" and sentence_start and not letters)
            # In "The answer is C, A and B are wrong", a new clause starts at the comma.
            is_settled = stated and not letters and said.startswith(",", match.end())
            ruled_out = not is_settled and _RULED_OUT_AFTER.match(said, match.end())
            if ruled_out or (is_word and _WORD_FOLLOWS.match(said, match.end())):
                break
            if after_comma and _NEW_CLAUSE.match(said, match.end()):
                break
            letters.append(letter)
            if not (joint := _AND_OR.match(said, match.end()) or _BESIDE.match(said, match.end())):
                break
            position, after_comma = joint.end(), not joint.groupdict().get("either")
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
        """The letters that prose proposes as the answer. "Vitamin C" and "not B" propose none."""
        letters: set[str] = set()
        for letter in self._letters(text):
            start = letter.start()
            before = text[max(start - 32, 0) : start]
            opens = bool(_SENTENCE_START.search(before))
            if (opens or _CUE.search(before)) and not _RULED_OUT_BEFORE.search(before):
                letters |= self._leading(text[start : start + REACH], sentence_start=opens)
        return frozenset(letters)

    def _letters(self, text: str) -> Iterator[re.Match[str]]:
        for match in _LETTER.finditer(text):
            bracketed = text[match.start() - 1 : match.end() + 1] == f"({match[0]})"
            if (match[0].upper() if bracketed else match[0]) in self._choices:
                yield match


def _gold_letters(example: Example) -> Letters:
    """Several, as a list or as `A, C`, are all needed."""
    gold = example.expected
    written = gold if isinstance(gold, list) and gold else spellings(gold)[0].split(", ")
    return frozenset(_in_latin(spellings(one)[0], example).strip(" ().").upper() for one in written)


def _in_latin(text: str, example: Example) -> str:
    """With A, B and C for the labels of other scripts. A Cyrillic В is the third only after a Б in the question."""
    if text.isascii():
        return text
    latin = _LATIN if re.search(r"(?<!\w)Б[.):]", input_text(example)) else _LATIN | _LOOKALIKES
    return _OWN_LETTER.sub(lambda own: latin.get(own[1], own[1]), text)


def _named_option(example: Example, text: str) -> Letters:
    """An answer that is just the text of one of the example's `choices` chooses that one."""
    options, said = example.extra.get("choices"), text.strip().rstrip(".").casefold()
    texts = [str(option).strip().rstrip(".").casefold() for option in options] if isinstance(options, list) else []
    is_named = texts.count(said) == 1 and not (len(said) == 1 and said.isascii())
    return frozenset(chr(ord("A") + texts.index(said))) if is_named else frozenset()


def _without_speaker(text: str, example: Example) -> str:
    """The A of "A: The question is unclear" labels a reply and chooses nothing, unless those words are option A."""
    if not (label := _SPEAKER.match(text)):
        return text
    line = text[label.end() :].partition("\n")[0]
    is_reply = not label["label"] or refusal_in(line) or gives_no_answer(line)
    return text[label.end() :] if is_reply and not _starts_with_first_option(line, example) else text


def _starts_with_first_option(text: str, example: Example) -> bool:
    options = example.extra.get("choices")
    listed = options[:1] if isinstance(options, list) else _FIRST_OPTION.findall(input_text(example))[-1:]
    said = re.findall(r"\w+", text.casefold())
    return any((words := re.findall(r"\w+", str(one).casefold())) and said[: len(words)] == words for one in listed)


def _undecorated(text: str, example: Example) -> str:
    """An emphasised letter gets brackets, because it cannot be the article "a"."""
    text = _DECORATION.sub(" ", _EMPHASISED.sub(r"(\1)", _in_latin(composed(text, "NFKC"), example)))
    return re.sub(r" (?=[.,:)])", "", re.sub(r"[ \t]+", " ", text)).strip()
