"""Typed spans of a text, in the forms that datasets and models write them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from slmgate.files.conll_rows import TAG
from slmgate.records import as_text
from slmgate.scorers.json_text import NoJsonError, find_json
from slmgate.scorers.text import normalized, shown

UNTYPED = ""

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


class Span(NamedTuple):
    """`place` is its start and end in the input, in characters, where those are known and true."""

    type: str
    text: str
    place: tuple[int, int] | None = None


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
    if words and all(map(TAG.fullmatch, words)):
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
    if value and all(isinstance(item, str) and TAG.fullmatch(item) for item in value):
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


def _from_tags(tags: list[str], source: str) -> list[Span]:
    """One tag for each word, read as conlleval does: an `I-` that continues nothing starts a span."""
    words = [word.span() for word in re.finditer(r"\S+", source)]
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
