"""The changed examples as the HTML report holds them: differences marked, and compressed to a bounded size."""

import base64
import gzip
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from typing import NamedTuple

import msgspec
import regex
from msgspec import Struct
from rapidfuzz.distance import Indel

from slmgate.files.images import thumbnails
from slmgate.records import as_text
from slmgate.report import selection, wording
from slmgate.report.document import Examples
from slmgate.results.decision import Change

# Base64 adds a third to the compressed size, and the uncompressed size decides how fast the page opens.
_MOST_PACKED_BYTES = 6 * 10**6
_MOST_UNPACKED_BYTES = 24 * 10**6
_MOST_CARDS = 50_000
_TEXT_LENGTHS = (16_000, 2_000, 800, 400, 200)
# The first examples that a reviewer sees are never shortened, however many there are.
_WHOLE_CARDS = 100
_THUMBNAILS_A_CARD = 3  # Only those first cards have any.

# Chinese and Japanese have no spaces between words, so each of their characters is a token.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = regex.compile(rf"[^\W{_UNSPACED}]+(?:[.,]\d+)*|\s+|.")
_CHARACTER = regex.compile(r"\X")
_LEAST_SIMILARITY = 0.7
_MOST_PIECES = 7

Piece = tuple[bool, str, str]
"""Whether the two sides differ here, and the text of each."""


class Reply(Struct):
    """`parts` alternate: text that both sides share, then text of this side alone."""

    score: str
    parts: list[str]
    remark: str


class Card(Struct):
    """`losses` says, for each metric that changed, whether it got worse."""

    task: str
    id: str
    direction: str
    slices: list[str]
    classes: list[str]
    losses: dict[str, bool]
    input: str
    expected: str
    baseline: Reply
    candidate: Reply
    images: list[str] = []


class Deck(NamedTuple):
    """`packed` is the cards' JSON, in gzip and Base64. `cut_at` is the length to which texts were cut to fit."""

    cards: list[Card]
    packed: str
    cut_at: int | None


def pack_examples(examples: Examples) -> Deck:
    """Shortens long texts until the examples fit. Only then does it drop the least important examples."""
    changes = examples.entries[:_MOST_CARDS]
    inverted = examples.inverted
    sizes = [[len(text) for text in _texts(change)] for change in changes]
    lengths = [
        length
        for length in _TEXT_LENGTHS
        if sum(min(size, length) for texts in sizes for size in texts) < _MOST_UNPACKED_BYTES
    ]
    first = [_card(change, inverted, _TEXT_LENGTHS[0]) for change in changes[:_WHOLE_CARDS]]
    for card, change in zip(first, changes, strict=False):
        card.images = list(islice(thumbnails(change.input or ""), _THUMBNAILS_A_CARD))
    for length in lengths or _TEXT_LENGTHS[-1:]:
        cards = first + [_card(change, inverted, length) for change in changes[_WHOLE_CARDS:]]
        if len(packed := _compress(cards)) <= _MOST_PACKED_BYTES:
            break
    while len(packed) > _MOST_PACKED_BYTES:
        cards = cards[: int(0.95 * len(cards) * _MOST_PACKED_BYTES / len(packed))]
        packed = _compress(cards)
    was_cut = any(max(texts) > length for texts in sizes[_WHOLE_CARDS:])
    return Deck(cards, base64.b64encode(packed).decode(), length if was_cut else None)


def _compress(cards: list[Card]) -> bytes:
    return gzip.compress(msgspec.json.encode(cards), compresslevel=5, mtime=0)


def _texts(change: Change) -> list[str]:
    """The input, the expected answer and the two outputs."""
    expected = "" if change.expected is None else as_text(change.expected)
    return [wording.asked(change.input), expected, wording.output(change.baseline), wording.output(change.candidate)]


def _card(change: Change, inverted: Collection[tuple[str, str]], length: int) -> Card:
    def fit(text: str) -> str:
        return wording.visible(wording.cut(text, length).replace("\r\n", "\n"))

    question, expected, *outputs = _texts(change)
    before, after = mark_differences(*map(fit, wording.from_first_difference(outputs[0], outputs[1], length)))
    return Card(
        task=wording.visible(change.task),
        id=fit(change.id),
        direction=selection.direction(change, inverted),
        slices=[wording.visible(name) for name in change.slices],
        classes=[wording.visible(name) for name in change.classes],
        losses={wording.visible(metric): lost for metric, lost in selection.losses(change, inverted).items()},
        input=fit(wording.without_middle(question, length)),
        expected=fit(expected),
        baseline=Reply(wording.score(change.baseline), before, fit(wording.remark(change.baseline))),
        candidate=Reply(wording.score(change.candidate), after, fit(wording.remark(change.candidate))),
    )


def mark_differences(first: str, second: str) -> tuple[list[str], list[str]]:
    """Each text as parts that alternate between what both texts share and what is its own.

    Whole words are marked, unless they are so alike that a reader would have to search for the difference.
    """
    parts: tuple[list[str], list[str]] = ([""], [""])
    for words in _pieces(_TOKEN.findall(first), _TOKEN.findall(second)):
        for differs, *texts in _by_character(words):
            for side, text in zip(parts, texts, strict=True):
                if text:
                    _extend(side, text, own=differs)
    return parts


def _pieces(first: list[str], second: list[str]) -> Iterator[Piece]:
    for differs, group in groupby(Indel.opcodes(first, second).as_list(), key=lambda step: step[0] != "equal"):
        steps = list(group)
        yield differs, "".join(first[steps[0][1] : steps[-1][2]]), "".join(second[steps[0][3] : steps[-1][4]])


def _by_character(words: Piece) -> list[Piece]:
    differs, first, second = words
    if not differs or Indel.normalized_similarity(first, second) < _LEAST_SIMILARITY:
        return [words]
    characters = list(_pieces(_CHARACTER.findall(first), _CHARACTER.findall(second)))
    return characters if len(characters) <= _MOST_PIECES else [words]


def _extend(parts: list[str], text: str, *, own: bool) -> None:
    """A lone space between two changed words is marked with them."""
    if own and len(parts) % 2 and len(parts) > 1 and parts[-1] == " ":
        text = parts.pop() + text
    if own == (len(parts) % 2 == 0):
        parts[-1] += text
    else:
        parts.append(text)
