"""The phrases that identify each evaluation example, and the search for them in a text."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slmgate.data.chat import text_of
from slmgate.data.words import FIELD, PAUSE, Hashes, Positions, Words
from slmgate.records import Dataset, Example

NGRAM = 13
# A phrase this long matches anywhere. A shorter one must fill a line, and a very short one a whole field.
DISTINCTIVE_WORDS = 8
LINE_WORDS = 4

_BATCH = 1000
_SENTENCE_END = re.compile(r"\n|[.?!]\s|[。？！]")

Mask = NDArray[np.bool_]
Turns = tuple[str, ...]


@dataclass(frozen=True)
class Phrases:
    """Sorted hashes, each with the question that owns it. `anchors` hash the first words of the long phrases."""

    hashes: Hashes
    owners: NDArray[np.intc]
    lengths: list[int]
    anchors: Hashes
    anchor_words: int

    @cached_property
    def _sieve(self) -> tuple[Mask, np.uint64]:
        """A small, fast prefilter that passes about 1% of the positions."""
        bits = min(26, len(self.anchors).bit_length() + 6)
        table, shift = np.zeros(2**bits, np.bool_), np.uint64(64 - bits)
        for part in np.array_split(self.anchors, 16):
            table[part >> shift] = True
        return table, shift

    def search(self, words: Words) -> tuple[Positions, Positions, Positions]:
        """The owner, first word and length of every phrase in the text."""
        table, shift = self._sieve
        sifted = np.flatnonzero(table.take((words.every_run(self.anchor_words) >> shift).view(np.int64)))
        anchored = sifted[_among(words.runs(sifted, self.anchor_words), self.anchors)]
        after_gap = np.flatnonzero(words.gaps > 0)
        finds = [np.empty((3, 0), np.intp)]
        for length in self.lengths:
            first = anchored if length >= self.anchor_words else after_gap
            first = first[first + length <= len(words)]
            if length < self.anchor_words:
                gap = PAUSE if length >= LINE_WORDS else FIELD
                first = first[(words.gaps[first] >= gap) & (words.gaps[first + length] >= gap)]
            if len(first):
                finds.append(self._owned(words, first, length))
        owners, first, lengths = np.hstack(finds)
        return owners, first, lengths

    def _owned(self, words: Words, first: Positions, length: int) -> Positions:
        """One column for each owner of each run that is a phrase."""
        first = first[_among(words.runs(first, length), self.hashes)]
        runs = words.runs(first, length)
        low, high = np.searchsorted(self.hashes, runs), np.searchsorted(self.hashes, runs, "right")
        counts = high - low
        entries = np.arange(counts.sum()) + np.repeat(high - counts.cumsum(), counts)
        return np.stack([self.owners[entries], np.repeat(first, counts), np.full(len(entries), length)])


def _among(values: Hashes, ordered: Hashes) -> Mask:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    found: Mask = ordered.take(np.searchsorted(ordered, values), mode="clip") == values
    return found


@dataclass(frozen=True)
class Question:
    """The examples of one dataset that have the same question."""

    dataset: Dataset
    examples: list[Example]


def index_phrases(datasets: Sequence[Dataset], ngram: int) -> tuple[Phrases, list[Question]]:
    anchor_words = min(ngram, DISTINCTIVE_WORDS)
    questions: list[Question] = []
    hashes, anchors, owners = array("Q"), array("Q"), array("i")
    lengths: set[int] = set()
    for dataset in datasets:
        alike: dict[Turns, list[Example]] = defaultdict(list)
        for example in dataset.examples:
            alike[_turns(example)].append(example)
        template = _template_runs(list(alike), anchor_words)
        for offset, batch in _batches(list(alike)):
            first, length = batch.phrases(ngram, batch.covered(template, anchor_words))
            runs, owner = batch.distinct(batch.words.runs(first, length), first)
            hashes.frombytes(runs.tobytes())
            owners.frombytes((owner + len(questions) + offset).astype(np.intc).tobytes())
            anchors.frombytes(batch.words.runs(first[length >= anchor_words], anchor_words).tobytes())
            lengths.update(length.tolist())
        questions += [Question(dataset, examples) for examples in alike.values()]
    sorted_owners = np.asarray(owners)[np.argsort(hashes)]
    return Phrases(_sorted(hashes), sorted_owners, sorted(lengths), _sorted(anchors), anchor_words), questions


def _template_runs(questions: list[Turns], length: int) -> Hashes:
    """The word sequences that many questions share, sorted. Many means 5% of them, but at least 3 and at most 10."""
    many = min(10, max(3, len(questions) // 20))
    runs = array("Q")
    for _, batch in _batches(questions):
        first = np.flatnonzero(batch.within_turn(length))
        runs.frombytes(batch.distinct(batch.words.runs(first, length), first)[0].tobytes())
    ordered = _sorted(runs)
    return np.unique(ordered[many - 1 :][ordered[many - 1 :] == ordered[: 1 - many]])


def _sorted(hashes: "array[int]") -> Hashes:
    """In place, since a large dataset has millions."""
    view = np.asarray(hashes, np.uint64)
    view.sort()
    return view


def _batches(questions: list[Turns]) -> Iterator[tuple[int, "_Batch"]]:
    return ((start, _Batch(questions[start : start + _BATCH])) for start in range(0, len(questions), _BATCH))


def _turns(example: Example) -> Turns:
    """The user's turns, longest first. The system prompt belongs to the task, so it is left out."""
    if isinstance(example.input, str):
        return (example.input,)
    said = [turn for turn in example.input if turn["role"] == "user"] or example.input
    return tuple(sorted(map(text_of, said), key=len, reverse=True))


class _Batch:
    """Some of a dataset's distinct questions as one text, with one row per turn and a gap between sentences."""

    def __init__(self, questions: list[Turns]) -> None:
        self.words = Words.of(
            "\n".join(_SENTENCE_END.sub("\r", turn) for turns in questions for turn in turns).encode()
        )
        counts = np.array([len(turns) for turns in questions], np.intp)
        edges = np.concatenate([[0], self.words.row_starts, [len(self.words)]])
        longest = counts.cumsum() - counts
        self.starts, self.ends = edges[longest], edges[longest + 1]
        self.owner = np.repeat(np.repeat(np.arange(len(questions)), counts), np.diff(edges))

    def phrases(self, ngram: int, template: Mask) -> tuple[Positions, Positions]:
        """The first word and length of each phrase: a question's own n-grams or, if it has none, all of it."""
        grams = np.flatnonzero(self.within_turn(ngram) & ~_any_in_run(template, ngram))
        bare = self.ends > self.starts
        bare[self.owner[grams]] = False
        wholes = np.stack([self.starts[bare], self.ends[bare]], axis=1)
        spans = np.vstack([wholes, *self._without_template(wholes, template)])
        return np.concatenate([grams, spans[:, 0]]), np.concatenate([np.full(len(grams), ngram), np.diff(spans)[:, 0]])

    def within_turn(self, length: int) -> Mask:
        return ~_any_in_run(self.words.gaps[1:-1] > FIELD, length - 1)[: max(0, len(self.words) - length + 1)]

    def distinct(self, runs: Hashes, first: Positions) -> tuple[Hashes, Positions]:
        """Each run once for each question that has it, with that question."""
        _, once = np.unique(runs + self.owner[first].astype(np.uint64), return_index=True)
        return runs[once], self.owner[first[once]]

    def covered(self, runs: Hashes, length: int) -> Mask:
        """The words that lie in one of these runs."""
        shared = np.zeros(len(self.words) + length - 1, np.bool_)
        shared[np.flatnonzero(_among(self.words.every_run(length), runs) & self.within_turn(length)) + length - 1] = (
            True
        )
        return _any_in_run(shared, length)

    def _without_template(self, wholes: Positions, template: Mask) -> Iterator[Positions]:
        """The sentences of each question that hold its own words, since training data may lack the template."""
        if not template.any():
            return
        for start, end in wholes.tolist():
            own = np.flatnonzero(~template[start:end])
            if 0 < len(own) < end - start:
                pauses = np.flatnonzero(self.words.gaps[start : end + 1])
                span = start + np.array([pauses[pauses <= own[0]][-1], pauses[pauses > own[-1]][0]])
                if span[1] - span[0] >= LINE_WORDS:
                    yield span


def _any_in_run(marked: Mask, length: int) -> Mask:
    """For each position, whether any of the `length` positions starting there is marked."""
    before = np.zeros(len(marked) + 1, np.int32)
    np.cumsum(marked, out=before[1:])
    return before[length:] > before[:-length]
