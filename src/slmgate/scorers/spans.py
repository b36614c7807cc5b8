"""Typed entities or slots, scored by F1."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from slmgate.records import Example, Score, as_text
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, expected_of
from slmgate.scorers.json_text import NoJsonError, find_json
from slmgate.scorers.text import composed, normalized, shown, untagged, user_text

UNTYPED = ""

_SPANS_TOLD = 3
_LABEL_SEPARATOR = re.compile(r"[,;|\n，、；]")


class Span(NamedTuple):
    """`place` is its start and end in the input, in characters, where those are known and true."""

    type: str
    text: str
    place: tuple[int, int] | None = None


class SpansSettings(ScorerSettings, frozen=True, kw_only=True):
    """`key` is where an object holds its spans. `normalize` compares texts as `exact` does with that key."""

    key: str | None = None
    normalize: bool = False


class Spans(Scorer):
    version = 2
    Settings = SpansSettings
    settings: SpansSettings

    def __init__(self, settings: SpansSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._types: dict[str, str] = {}
        self._labels: set[str] = set()
        for example in context.examples:
            with suppress(ValueError):  # `validate` names the example.
                for span in read_spans(example.expected, user_text(example), settings.key):
                    self._types.setdefault(span.type.casefold(), span.type)
                    if span.place is None:
                        self._labels.add(span.text)

    def corpus_metrics(self) -> Mapping[str, str]:
        return {
            "span_f1": "2 * hits / (gold + said)",
            "span_precision": "hits / said",
            "span_recall": "hits / gold",
            "span_partial_f1": "(2 * hits + near) / (gold + said)",
            "span_f1.*": "2 * hits / (gold + said)",
        }

    def validate(self, example: Example) -> None:
        try:
            self._read(example, expected_of(example))
        except ValueError as error:
            raise ValueError(f"in `expected`, {error}") from None

    def canonical(self, example: Example, answer: Answer) -> Hashable:
        try:
            return tuple(self._read(example, answer.text))
        except ValueError:
            return None

    def score(self, example: Example, answer: Answer) -> Score:
        gold = self._read(example, example.expected)
        counts = Counter(self._count("gold", span) for span in gold)
        counts.update(gold=0)  # An example without spans still counts as one.
        try:
            given = self._read(example, answer.text)
        except ValueError as error:
            return Score(0.0, None, str(error), "unreadable spans" if answer.text else "no answer", counts=dict(counts))
        missed, spare = list(gold), list(given)
        hits = _pair_off(missed, spare, _same)
        counts.update([*(self._count("said", span) for span in given), *(self._count("hits", span) for span in hits)])
        extracted = [{"type": span.type, "text": span.text} for span in given]
        if not missed and not spare:
            return Score(1.0, extracted, counts=dict(counts))
        mistakes = (f"{word} {_listed(spans)}" for word, spans in (("missed", missed), ("added", spare)) if spans)
        reason = "; ".join(mistakes)
        near = _pair_off(missed, spare, _overlaps)
        counts.update(self._count("near", span) for span in near)
        value = 2 * len(hits) / (len(gold) + len(given))
        return Score(value, extracted, reason, _failure(missed, spare), counts=dict(counts))

    def _read(self, example: Example, value: object) -> list[Span]:
        """In one order, with those that have a place first, since they can pair with fewer."""
        form = normalized if self.settings.normalize else composed
        spans = (
            Span(self._types.get(span.type.casefold(), span.type), form(" ".join(span.text.split())), span.place)
            for span in self._spans(value, user_text(example))
        )
        return sorted(spans, key=lambda span: (span.place is None, span.place or (0, 0), span.type, span.text))

    def _spans(self, value: object, source: str) -> list[Span]:
        """Where the golds are labels without a type, a text may list them with commas or on lines."""
        if isinstance(value, str) and "answer" not in self._types:
            value = untagged(value)
        try:
            return read_spans(value, source, self.settings.key)
        except ValueError:
            is_prose = isinstance(value, str) and value.strip() and not value.lstrip().startswith(("[", "{", "`"))
            if not is_prose or not self._labels or self._types.keys() != {UNTYPED}:
                raise
        text = str(value).strip()
        items = [text] if text in self._labels else [item.strip(" -*\"'") for item in _LABEL_SEPARATOR.split(text)]
        return [Span(UNTYPED, item if item in self._labels else item.rstrip(".")) for item in items if item]

    def _count(self, name: str, span: Span) -> str:
        """A type that the model invented counts in the totals, and gets no row of its own."""
        return f"{name}.{span.type}" if span.type != UNTYPED and span.type.casefold() in self._types else name


def _pair_off(golds: list[Span], givens: list[Span], fit: Callable[[Span, Span], bool]) -> list[Span]:
    """Takes the pairs that fit out of both lists, and returns their golds."""
    paired = []
    for given in list(givens):
        if gold := next((gold for gold in golds if gold.type == given.type and fit(gold, given)), None):
            golds.remove(gold)
            givens.remove(given)
            paired.append(gold)
    return paired


def _same(gold: Span, given: Span) -> bool:
    return gold.place == given.place if gold.place and given.place else gold.text == given.text


def _overlaps(gold: Span, given: Span) -> bool:
    if gold.place and given.place:
        return gold.place[0] < given.place[1] and given.place[0] < gold.place[1]
    return not set(gold.text.casefold().split()).isdisjoint(given.text.casefold().split())


def _failure(missed: list[Span], spare: list[Span]) -> str:
    if {span.text for span in missed} & {span.text for span in spare}:
        return "wrong span type"
    return "missed span" if missed else "extra span" if spare else "wrong span boundary"


def _listed(spans: list[Span]) -> str:
    return ", ".join(f"{span.type[:40]} {shown(span.text)}".strip() for span in spans[:_SPANS_TOLD])


# The forms in which datasets and models write spans

_TAG = re.compile(r"O|[BIESLU](-\S+)?")
_LISTS = ("entities", "spans", "slots", "labels", "annotations", "ner", "ner_tags", "tags")
_TYPES = ("type", "label", "entity_group", "entity_type", "slot", "slot_name", "tag", "category", "entity", "name")
_TEXTS = ("text", "word", "value", "span", "mention", "entity", "name")
_OFFSETS = (("start", "end"), ("start_offset", "end_offset"), ("start_char", "end_char"), ("begin", "end"))
_MARKED = re.compile(
    r"\[(?P<rasa_text>[^\[\]]++)\]\((?P<rasa_type>[\w.-]++)\)"
    r"|\[(?P<massive_type>[\w.-]++) ?: ?(?P<massive_text>[^\[\]]++)\]"
    r"|<(?P<xml_type>[\w.-]++)>(?P<xml_text>[^<>]++)</(?P=xml_type)>"
)
_LINE = re.compile(r"[-* ]*+([\w. -]{1,40}?)\**: \**(\S.*)")
_NOTHING = ("none", "null", "no entities", "no slots", "n/a")


def read_spans(value: Any, source: str, key: str | None = None) -> list[Span]:
    """Raises ValueError, saying why, for a value that is in none of the known forms.

    Args:
        value: An example's `expected`, or an answer's text.
        source: The text that the spans are from.
        key: Where an object holds the spans, if that is not under a usual name.
    """
    return _from_text(value.strip(), source, key) if isinstance(value, str) else _from_json(value, source, key)


def _from_text(text: str, source: str, key: str | None) -> list[Span]:
    words = text.split()
    if _are_tags(words, source):
        return _from_tags(words, source)
    marked = [
        {name.partition("_")[2]: part for name, part in m.groupdict().items() if part} for m in _MARKED.finditer(text)
    ]
    try:
        found = find_json(text)
        if found.bare or not marked:
            return _from_json(found.value, source, key)
    except NoJsonError as error:
        if error.failure != "no JSON" and not marked:
            raise
    if marked:
        return [Span(one["type"], one["text"].strip()) for one in marked]
    # Marked-up text with no marks is the input itself.
    if normalized(text) in (*_NOTHING, normalized(source)) and text:
        return []
    lines = [_LINE.fullmatch(line.strip()) for line in text.splitlines() if line.strip()]
    if lines and all(lines):
        return [Span(line[1], line[2]) for line in lines if line and normalized(line[2]) not in _NOTHING]
    raise ValueError(f"{shown(text)} holds no list of spans")


def _from_json(value: Any, source: str, key: str | None) -> list[Span]:
    if isinstance(value, dict):
        inner = next((name for name in ([key] if key else _LISTS) if isinstance(value.get(name), dict | list)), None)
        if inner:
            return _from_json(value[inner], source, None)
        if key:
            raise ValueError(f"{shown(value)} has no spans under {key!r}")
        is_one_span = value.keys() & {"type", "label"} and value.keys() & {"text", "start"}
        return [_from_object(value, source)] if is_one_span else list(_from_slots(value))
    if not isinstance(value, list):
        raise ValueError(f"{shown(value)} is not a list of spans")
    if _are_tags(value, source):
        return _from_tags(value, source)
    return [span for item in value for span in _from_item(item, source)]


def _from_item(item: Any, source: str) -> list[Span]:
    match item:
        case dict() if len(item) == 1 and not item.keys() & {"type", "text"}:
            return list(_from_slots(item))
        case dict():
            return [_from_object(item, source)]
        case str():
            return [Span(UNTYPED, item)]
        case [int(start), int(end), str(kind)]:
            return [_from_object({"type": kind, "start": start, "end": end}, source)]
        case [str(text), str(kind)]:
            # The text is the one that the input holds.
            return [Span(text, kind) if kind in source and text not in source else Span(kind, text)]
    raise ValueError(f"{shown(item)} is not a span. Tags that are numbers need their names, such as B-PER")


def _from_object(item: dict[str, Any], source: str) -> Span:
    type_key = next((name for name in _TYPES if isinstance(item.get(name), str)), None)
    text = next((as_text(item[name]) for name in _TEXTS if name != type_key and item.get(name) is not None), None)
    start, end = next(((item[a], item[b]) for a, b in _OFFSETS if a in item and b in item), (None, None))
    place = (start, end) if type(start) is type(end) is int and 0 <= start < end <= len(source) else None
    if text is None and place is None:
        raise ValueError(f"{shown(item)} has no `text`, and no `start` and `end` inside the input")
    if place and text is not None and normalized(source[start:end]) != normalized(text):
        place = None  # Models count characters badly, and some datasets count words.
    return Span(item[type_key] if type_key else UNTYPED, source[start:end] if text is None else text, place)


def _from_slots(slots: dict[str, Any], path: str = "") -> Iterator[Span]:
    for name, value in slots.items():
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, dict):
                yield from _from_slots(one, f"{path}{name}.")
            elif one is not None and one != "":
                yield Span(path + name, as_text(one))


def _are_tags(items: list[Any], source: str) -> bool:
    """Letters without a type may as well be labels, unless there is one for each word or one is an O."""
    if not items or not all(isinstance(item, str) and _TAG.fullmatch(item) for item in items):
        return False
    return any(item == "O" or "-" in item for item in items) or len(items) == len(_words(source, len(items)))


def _words(source: str, count: int) -> list[tuple[int, int]]:
    """A script without spaces is tagged by character."""
    words = [word.span() for word in re.finditer(r"\S+", source)]
    characters = [] if source.isascii() else [one.span() for one in re.finditer(r"\S", source)]
    return characters if len(words) != count == len(characters) else words


def _from_tags(tags: list[str], source: str) -> list[Span]:
    """One tag for each word, read as conlleval does: an `I-` that continues nothing starts a span."""
    words = _words(source, len(tags))
    if len(tags) != len(words):
        raise ValueError(f"there are {len(tags)} tags for {len(words)} words")
    spans: list[Span] = []
    unfinished = None
    for tag, (start, end) in zip(tags, words, strict=True):
        mark, _, kind = tag.partition("-")
        if mark in "IEL" and kind == unfinished and (place := spans.pop().place):
            start = place[0]
        if mark != "O":
            spans.append(Span(kind, source[start:end], (start, end)))
        unfinished = kind if mark in "BI" else None
    return spans
