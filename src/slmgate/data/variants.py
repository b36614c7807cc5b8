"""Seeded variants of an example that keep its gold: typos, letter case, lost accents and the like."""

import random
import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any

from msgspec.structs import replace

from slmgate.data.chat import own_text, with_text
from slmgate.data.columns import RAW_INPUT, texts_in
from slmgate.data.options import shuffled
from slmgate.records import OVERALL, SCORE, Example, Outcome, VariantKind, digest
from slmgate.results.runs import Holding

VARIANT = "variant:"


# Where to change a text, and into what: the start, the end and the new text.
Edit = tuple[int, int, str]

_WORDS_TO_A_TYPO = 8
_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_WORD = re.compile(r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+")
_LONG_WORD = re.compile(r"(?<!\w)[^\W\d_\u0900-\uffff]{4,}(?!\w)")
_PUNCTUATION = re.compile(r"[,.!?;:…]+(?=\s|$)|[¿¡。、，！？；：؟،।]|(?<=\w)['’](?=\w)")
# Changing these may change the right answer: numbers, addresses, code, quotations and single capitals.
_EXACT = re.compile(
    r"(?<![!-~])[!-~]*?(?:\d|[@/\\_=])[!-~]*|```.*?```|`[^`\n]+`|\"[^\"\n]+\"|“[^”\n]+”|«[^»\n]+»"
    r"|(?<!\w)'[^'\n]+'(?!\w)|\b[A-HJ-Z]\b[.):]?",
    re.DOTALL,
)
_ACCENTED = re.compile(r"[\u00c0-\u024f\u0386-\u03ce\u1e00-\u1eff]")
_STROKED = dict(zip("øØłŁđĐı", "oOlLdDi", strict=True))


def with_variants(examples: Sequence[Example], kinds: Sequence[VariantKind], seed: int) -> list[Example]:
    """The examples, and after them their variants. An example that a kind cannot change has no variant of it.

    Args:
        examples: The examples of a run.
        kinds: The kinds of variant to add.
        seed: With an example's id, it decides each change.
    """
    variants = (_variant(example, kind, seed) for kind in dict.fromkeys(kinds) for example in examples)
    return [*examples, *filter(None, variants)]


def source_id(example: Example) -> str | None:
    """The id of the example that this one is a variant of. An export has all that this needs."""
    if len(example.slices) != 1 or not example.slices[0].startswith(VARIANT):
        return None
    source, _, ending = example.id.rpartition("~")
    return source if ending.startswith(f"{example.slices[0].removeprefix(VARIANT)}-") else None


def counted_in(example: Example) -> tuple[str, ...]:
    """The slices that an example counts in, with `overall` unless it is a variant."""
    return (OVERALL, *example.slices) if source_id(example) is None else example.slices


def originals(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The outcomes that count in `overall`: those that are not of variants."""
    return [outcome for outcome in outcomes if source_id(outcome.example) is None]


def _variant(source: Example, kind: VariantKind, seed: int) -> Example | None:
    draws = random.Random(f"{seed} {kind} {source.id}")
    changed = shuffled(source, draws) if kind == "option_order" else _reworded(source, _EDITS[kind], draws)
    if changed == source:
        return None
    # The content is in the id, because the store keeps one example for each id of a dataset.
    name = f"{source.id}~{kind}-{digest(changed)[:6]}"
    return replace(changed, id=name, slices=(f"{VARIANT}{kind}",))


def _reworded(
    source: Example, find: Callable[[str, list[bool], random.Random], list[Edit]], draws: random.Random
) -> Example:
    """Only the user's last text is changed."""
    copied = list(texts_in([source.expected, source.extra.get("check"), source.extra.get("expected_state")]))

    def edits_of(text: str) -> list[Edit]:
        fixed = _fixed_places(text, copied)
        edits = [edit for edit in find(text, fixed, draws) if not any(fixed[edit[0] : edit[1]])]
        return edits if _edited(text, edits).strip() else []

    if not isinstance(source.input, str):
        last = source.input[-1] if source.input else {}
        if last.get("role") != "user" or (text := own_text(last)) is None:
            return source
        edits = edits_of(text)
        turns = [*source.input[:-1], with_text(last, _edited(text, edits))]
        return replace(source, input=turns, expected=_moved(source.expected, text, edits))
    text, extra = source.input, source.extra
    # Where the input joins several columns, it ends in the one that a task's own prompt calls `input`.
    own = extra.get(RAW_INPUT) or text
    start = len(text) - len(own) if text.endswith(own) else 0
    edits = [(first + start, last + start, new) for first, last, new in edits_of(text[start:])]
    changed = _edited(text, edits)
    extra = extra | {RAW_INPUT: changed[start:]} if extra.get(RAW_INPUT) else extra
    return replace(source, input=changed, expected=_moved(source.expected, text, edits), extra=extra)


def _fixed_places(text: str, copied: list[str]) -> list[bool]:
    """For each character, whether it must stay: it is part of a text or a word that the gold has too."""
    gold_words = {word.casefold() for gold in copied for word in _WORD.findall(gold)}
    words = [(word[0].casefold() in gold_words, *word.span()) for word in _WORD.finditer(text)]
    spans = [match.span() for match in _EXACT.finditer(text)]
    for is_copied, group in groupby(words, key=lambda word: word[0]):
        if is_copied:
            run = list(group)
            spans.append((run[0][1], run[-1][2]))
    for gold in copied:
        if len(gold := gold.strip()) > 1 or not gold.isascii():
            spans += [match.span() for match in re.finditer(re.escape(gold), text, re.IGNORECASE)]
    fixed = [False] * len(text)
    for start, end in spans:
        fixed[start:end] = [True] * (end - start)
    return fixed


def _edited(text: str, edits: list[Edit]) -> str:
    steps = pairwise([(0, 0, ""), *edits, (len(text), len(text), "")])
    return "".join(text[before[1] : start] + new for before, (start, _, new) in steps)


def _moved(gold: Any, text: str, edits: list[Edit]) -> Any:
    """The gold, with each span's `start` and `end` where its text now is."""
    if isinstance(gold, list):
        return [_moved(item, text, edits) for item in gold]
    if not isinstance(gold, dict):
        return gold
    start, end = gold.get("start"), gold.get("end")
    if type(start) is int and type(end) is int and text[start:end] == gold.get("text"):
        shift = sum(len(new) - (last - first) for first, last, new in edits if last <= start)
        return gold | {"start": start + shift, "end": end + shift}
    return {key: _moved(value, text, edits) for key, value in gold.items()}


def _typos(text: str, fixed: list[bool], draws: random.Random) -> list[Edit]:
    """Two letters are swapped, or one is dropped, doubled or missed by a key. A word keeps its first letter."""
    words = [word.span() for word in _LONG_WORD.finditer(text) if not any(fixed[word.start() : word.end()])]
    edits = []
    for start, end in sorted(draws.sample(words, min(len(words), len(text.split()) // _WORDS_TO_A_TYPO + 1))):
        place = draws.randrange(start + 1, end - 1)
        letter, following = text[place], text[place + 1]
        keys = [near for row in _KEYBOARD for pair in pairwise(row) if letter in pair for near in pair]
        slips = [following + letter, following, letter * 2 + following, *(key + following for key in keys)]
        edits.append((place, place + 2, draws.choice([slip for slip in slips if slip != letter + following])))
    return edits


def _case(text: str, fixed: list[bool], draws: random.Random) -> list[Edit]:
    """All in lower case, or all in capitals."""
    has_capitals = any(letter.isupper() and not stays for letter, stays in zip(text, fixed, strict=True))
    change = str.lower if has_capitals and draws.random() < 0.5 else str.upper
    return [(*word.span(), change(word[0])) for word in _WORD.finditer(text)]


def _accents(text: str, fixed: list[bool], draws: random.Random) -> list[Edit]:
    """Latin and Greek letters only. In other scripts a mark is often a vowel, or makes another letter."""
    letters = _ACCENTED.finditer(text)
    return [(*found.span(), _STROKED.get(found[0]) or unicodedata.normalize("NFD", found[0])[0]) for found in letters]


def _punctuation(text: str, fixed: list[bool], draws: random.Random) -> list[Edit]:
    return [(*mark.span(), "") for mark in _PUNCTUATION.finditer(text)]


def _whitespace(text: str, fixed: list[bool], draws: random.Random) -> list[Edit]:
    """Some single spaces are doubled or become line breaks, and white space is added at the end."""
    spaces = [space.span() for space in re.finditer(r"(?<=\S) (?=\S)", text) if draws.random() < 0.2]
    edits = [(start, end, draws.choice(["  ", "  ", "\n", "\t"])) for start, end in spaces]
    return [*edits, (len(text), len(text), draws.choice([" ", "\n", "  \n"]))]


_EDITS = {"typos": _typos, "case": _case, "accents": _accents, "punctuation": _punctuation, "whitespace": _whitespace}


def holding(outcomes: Sequence[Outcome]) -> list[Holding]:
    """For each kind of variant in a run, how many of the right answers stayed right."""
    right = {outcome.example.id for outcome in outcomes if outcome.scores.get(SCORE) == 1}
    held: dict[str, list[bool]] = {}
    for outcome in outcomes:
        if (source := source_id(outcome.example)) is not None:
            kept = held.setdefault(outcome.example.slices[0].removeprefix(VARIANT), [])
            if source in right and SCORE in outcome.scores:
                kept.append(outcome.example.id in right)
    return [Holding(kind=kind, n=len(kept), held=sum(kept)) for kind, kept in held.items()]
