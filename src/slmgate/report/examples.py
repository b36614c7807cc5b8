"""The changed examples as the HTML report holds them: differences marked, and compressed to a bounded size."""

import base64
import gzip
from typing import NamedTuple

import msgspec
from msgspec import Struct

from slmgate.records import as_text
from slmgate.report import selection, wording
from slmgate.report.differences import mark_differences
from slmgate.results.decision import Change, Decision

# Base64 adds a third to the compressed size, and the uncompressed size decides how fast the page opens.
_MOST_PACKED_BYTES = 6 * 10**6
_MOST_UNPACKED_BYTES = 24 * 10**6
_MOST_CARDS = 50_000
_TEXT_LENGTHS = (16_000, 2_000, 800, 400, 200)
# The first examples that a reviewer sees are never shortened, however many there are.
_WHOLE_CARDS = 100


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
    losses: dict[str, bool]
    input: str
    expected: str
    baseline: Reply
    candidate: Reply


class Deck(NamedTuple):
    """`packed` is the cards' JSON, in gzip and Base64. `cut_at` is the length to which texts were cut to fit."""

    cards: list[Card]
    packed: str
    cut_at: int | None


def pack_examples(decision: Decision) -> Deck:
    """Shortens long texts until the examples fit. Only then does it drop the least important examples."""
    changes = selection.notable_changes(decision)[:_MOST_CARDS]
    inverted = selection.inverted_metrics(decision)
    sizes = [[len(text) for text in _texts(change)] for change in changes]
    lengths = [
        length
        for length in _TEXT_LENGTHS
        if sum(min(size, length) for texts in sizes for size in texts) < _MOST_UNPACKED_BYTES
    ]
    first = [_card(change, inverted, _TEXT_LENGTHS[0]) for change in changes[:_WHOLE_CARDS]]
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
    return [wording.question(change), expected, wording.output(change.baseline), wording.output(change.candidate)]


def _card(change: Change, inverted: set[tuple[str, str]], length: int) -> Card:
    def fit(text: str) -> str:
        return wording.visible(wording.cut(text, length).replace("\r\n", "\n"))

    question, expected, *outputs = _texts(change)
    before, after = mark_differences(*map(fit, wording.from_first_difference(outputs[0], outputs[1], length)))
    return Card(
        task=wording.visible(change.task),
        id=fit(change.id),
        direction=selection.direction(change, inverted),
        slices=[wording.visible(name) for name in change.slices],
        losses={wording.visible(metric): lost for metric, lost in selection.losses(change, inverted).items()},
        input=fit(wording.without_middle(question, length)),
        expected=fit(expected),
        baseline=Reply(wording.score(change.baseline), before, fit(wording.remark(change.baseline))),
        candidate=Reply(wording.score(change.candidate), after, fit(wording.remark(change.candidate))),
    )
