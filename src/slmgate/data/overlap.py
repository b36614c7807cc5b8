"""Finds evaluation examples in training files. Chunks are searched in parallel, on all cores or a given executor."""

import multiprocessing
import os
import re
import signal
import threading
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.data.chat import text_of
from slmgate.data.images import image_key
from slmgate.data.training import FIELD, PAUSE, Chunk, Hashes, Positions, Words, chunks, training_files
from slmgate.errors import DataError, UsageError
from slmgate.heldout import is_revealed
from slmgate.records import Dataset, Example
from slmgate.results.datasets import Match, Occurrence

# The phrases that identify each evaluation example, and the search for them in a text.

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
    """Sorted hashes, each with the question that owns it. `anchors` hash the first words of the long phrases.

    `own_words` is how many words each question's n-grams cover. It is 0 for one that is only searched for whole.
    """

    hashes: Hashes
    owners: NDArray[np.intc]
    lengths: list[int]
    anchors: Hashes
    anchor_words: int
    own_words: NDArray[np.intc]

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

    @property
    def turns(self) -> Turns:
        return _turns(self.examples[0])


def index_phrases(datasets: Sequence[Dataset], ngram: int) -> tuple[Phrases, list[Question]]:
    anchor_words = min(ngram, DISTINCTIVE_WORDS)
    questions: list[Question] = []
    hashes, anchors, owners = array("Q"), array("Q"), array("i")
    own_words = array("i")
    lengths: set[int] = set()
    for dataset in datasets:
        alike: dict[Turns, list[Example]] = defaultdict(list)
        for example in dataset.examples:
            alike[_turns(example)].append(example)
        template = _template_runs(list(alike), anchor_words)
        for offset, batch in _batches(list(alike)):
            first, length = batch.phrases(ngram, batch.covered(template, anchor_words))
            runs, owner = batch.distinct(batch.words.runs(first, length), first)
            own_words.frombytes(batch.own_words(first[length == ngram], ngram).astype(np.intc).tobytes())
            hashes.frombytes(runs.tobytes())
            owners.frombytes((owner + len(questions) + offset).astype(np.intc).tobytes())
            anchors.frombytes(batch.words.runs(first[length >= anchor_words], anchor_words).tobytes())
            lengths.update(length.tolist())
        questions += [Question(dataset, examples) for examples in alike.values()]
    sorted_owners = np.asarray(owners)[np.argsort(hashes)]
    sizes = np.asarray(own_words, np.intc)
    return Phrases(_sorted(hashes), sorted_owners, sorted(lengths), _sorted(anchors), anchor_words, sizes), questions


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
    """The user's turns, longest first. The system prompt belongs to the task, so it is left out.

    An example with images is known by their hashes, since its instruction is seldom its own.
    """
    if images := image_key(example):
        return (images,)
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

    def own_words(self, first: Positions, ngram: int) -> Positions:
        """How many words of each question its distinct n-grams cover, up to the length of its longest turn."""
        _, once = np.unique(self.words.runs(first, ngram) + self.owner[first].astype(np.uint64), return_index=True)
        first = np.sort(first[once])
        added = np.minimum(np.diff(first, append=len(self.words)), ngram)
        covered = np.bincount(self.owner[first], added, len(self.starts)).astype(np.intp)
        capped: Positions = np.minimum(covered, self.ends - self.starts)
        return capped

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


# The search of whole files

# A chunk's arrays should fit in the CPU cache. On a cluster, each chunk is sent together with the phrases.
CHUNK_BYTES = 2**19
REMOTE_CHUNK_BYTES = 2**24
MOST_OCCURRENCES = 10
_WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# A row that has this share of an example's words is a copy, however common those words are.
_COPY_SHARE = 0.9
# Text that this many different examples and rows hold is boilerplate, such as a shop's letterhead.
_MANY = 4
# In an example of this many n-grams' length, one shared n-gram is weak evidence.
_LONG_NGRAMS = 5
_PASSAGE_GAP_WORDS = 50


class Partial(NamedTuple):
    """What a row has of a question that it does not have whole: where each phrase starts, and the row's own hash."""

    phrases: tuple[tuple[int, int], ...]
    fills_row: bool
    content: int


class Hit(NamedTuple):
    """A question's phrase that starts in a row of a chunk. Rows count from 0 in their file."""

    question: int
    line: int
    rows: range
    text: str
    partial: Partial | None


class Searched(NamedTuple):
    path: Path
    words: int
    hits: list[Hit]


@dataclass
class _Sightings:
    text: str
    count: int = 0
    occurrences: list[Occurrence] = field(default_factory=list)
    last: tuple[Path, int] | None = None


def find_overlap(
    training: Sequence[Path],
    datasets: Sequence[Dataset],
    *,
    ngram: int = NGRAM,
    executor: Executor | None = None,
    matched_rows: set[int] | None = None,
) -> list[Match]:
    """One match for each example that is found. `matched_rows` is filled with the training rows that hold one."""
    if ngram < 2:
        raise UsageError("An n-gram has at least 2 words.")
    files = training_files(training)
    phrases, questions = index_phrases(datasets, ngram)
    images = any(image_key(question.examples[0]) for question in questions)
    tallies: dict[int, _Sightings] = {}
    wordless = set(files)
    found: list[tuple[Path, Hit]] = []
    boilerplate = _Boilerplate(phrases, questions, ngram)
    for path, words, hits in _search_files(phrases, files, executor, images):
        if words:
            wordless.discard(path)
        boilerplate.learn(hits)
        found += [(path, hit) for hit in hits if not boilerplate.explains(hit, so_far=True)]
    for path, hit in found:
        if not boilerplate.explains(hit):
            _count(tallies.setdefault(hit.question, _Sightings(hit.text)), path, hit)
            if matched_rows is not None:
                matched_rows.update(hit.rows)
    if wordless:
        raise DataError(f"{min(wordless)} holds no text, so it cannot be checked as training data.")
    return [match for index in sorted(tallies) for match in _matches(questions[index], tallies[index])]


class _Boilerplate:
    """Tells a row that copies an example from one that only shares common text with it."""

    def __init__(self, phrases: Phrases, questions: list[Question], ngram: int) -> None:
        self._phrases, self._questions, self._ngram = phrases, questions, ngram
        self._holders: dict[int, set[int]] = defaultdict(set)

    def learn(self, hits: list[Hit]) -> None:
        for hit in hits:
            if hit.partial:
                holders = hash(self._questions[hit.question].turns), hit.partial.content
                for phrase, _ in hit.partial.phrases:
                    if len(self._holders[phrase]) < _MANY:
                        self._holders[phrase].update(holders)

    def explains(self, hit: Hit, so_far: bool = False) -> bool:
        """Whether the hit is no leak. `so_far` asks only what no later row can change."""
        if not hit.partial:
            return False
        common = [start for phrase, start in hit.partial.phrases if len(self._holders[phrase]) >= _MANY]
        shared = _covered(common, self._ngram)
        found = _covered((start for _, start in hit.partial.phrases), self._ngram) - shared
        if so_far or not found:
            return not found
        own = int(self._phrases.own_words[hit.question])
        is_telling = found >= self._ngram and (own < _LONG_NGRAMS * self._ngram or hit.partial.fills_row)
        return not is_telling and 2 * found < own - shared


def _covered(starts: Iterable[int], ngram: int) -> int:
    """How many words the n-grams at these places cover."""
    ordered = sorted(starts)
    return sum(min(later - start, ngram) for start, later in pairwise(ordered)) + ngram if ordered else 0


def _count(tally: _Sightings, path: Path, hit: Hit) -> None:
    if tally.last == (path, hit.rows.start):
        return  # a very long line, in several chunks
    tally.last = path, hit.rows.start
    tally.count += 1
    if tally.count <= MOST_OCCURRENCES:
        tally.occurrences.append(Occurrence(str(path), hit.line))


def _matches(question: Question, tally: _Sightings) -> Iterator[Match]:
    first, *others = tally.occurrences
    for example in question.examples:
        yield Match(
            id=example.id,
            file=first.file,
            line=first.line,
            dataset=question.dataset.versioned_name,
            text=tally.text if is_revealed() or example.split == "dev" else None,
            count=tally.count,
            others=others,
        )


def search_chunk(phrases: Phrases, chunk: Chunk) -> Searched:
    words = Words.of(chunk.text())
    owners, first, lengths = phrases.search(words)
    rows, last_rows = words.rows(first), words.rows(first + lengths - 1)
    whole = (rows == last_rows) | (chunk.kind == "text")
    partials = _partials(phrases, words, chunk, np.flatnonzero(whole), owners, first, lengths)
    own = (rows < len(chunk.lines)) & whole
    # One hit for each question and row, in the order of the rows.
    order = np.lexsort((first, owners, rows))
    order = order[own[order]]
    groups = np.flatnonzero(np.diff(rows[order], prepend=-1) | np.diff(owners[order], prepend=-1))
    reach = np.maximum.reduceat(last_rows[order], groups)
    columns = (column[order[groups]].tolist() for column in (owners, rows, first, lengths))
    hits = []
    for owner, row, start, length, last in zip(*columns, reach.tolist(), strict=True):
        reached = range(chunk.first + row, chunk.first + last + 1)
        hits.append(Hit(owner, chunk.lines[row], reached, words.spell(start, length), partials.get((owner, start))))
    return Searched(chunk.path, len(words), hits)


def _partials(
    phrases: Phrases,
    words: Words,
    chunk: Chunk,
    finds: Positions,
    owners: Positions,
    first: Positions,
    lengths: Positions,
) -> dict[tuple[int, int], Partial]:
    """The finds that are only part of their question, by question and first word.

    Plain text has no rows, so finds that lie close together stand in for one.
    """
    finds = finds[phrases.own_words[owners[finds]] > 0]
    finds = finds[np.lexsort((first[finds], owners[finds]))]
    rows = words.rows(first[finds])
    apart = np.diff(first[finds]) > _PASSAGE_GAP_WORDS if chunk.kind == "text" else np.diff(rows) != 0
    edges = np.concatenate([[0], words.row_starts, [len(words)]])
    partials: dict[tuple[int, int], Partial] = {}
    for group in np.split(finds, np.flatnonzero(apart | (np.diff(owners[finds]) != 0)) + 1) if len(finds) else ():
        owner, ngram, starts = int(owners[group[0]]), int(lengths[group[0]]), first[group]
        hashes, once = np.unique(words.runs(starts, ngram), return_index=True)
        covered = _covered(starts[once].tolist(), ngram)
        if covered < _COPY_SHARE * phrases.own_words[owner]:
            top, bottom = words.rows(np.array([starts[0], starts[-1] + ngram - 1]))
            start, size = edges[top : top + 1], int(edges[bottom + 1] - edges[top])
            found = tuple(zip(hashes.tolist(), starts[once].tolist(), strict=True))
            fills_row = chunk.kind != "text" and 2 * covered > size
            part = Partial(found, fills_row, int(words.runs(start, size)[0]))
            partials |= {(owner, word): part for word in starts.tolist()}
    return partials


def _search_files(phrases: Phrases, files: list[Path], executor: Executor | None, images: bool) -> Iterator[Searched]:
    size = REMOTE_CHUNK_BYTES if executor else CHUNK_BYTES
    pieces = chain.from_iterable(chunks(file, size, images) for file in files)
    if executor:
        yield from _in_order(executor, partial(search_chunk, phrases), pieces)
        return
    # Small files finish faster than a process pool starts.
    yield from map(partial(search_chunk, phrases), islice(pieces, 8))
    if following := next(pieces, None):
        with ProcessPoolExecutor(_WORKERS, initializer=_start_worker, initargs=(phrases,)) as pool:
            yield from _in_order(pool, _search_in_worker, chain([following], pieces))


def _in_order(executor: Executor, search: Callable[[Chunk], Searched], pieces: Iterator[Chunk]) -> Iterator[Searched]:
    """Unlike `Executor.map`, reads only a little ahead of the results."""
    waiting: deque[Future[Searched]] = deque()
    for piece in pieces:
        waiting.append(executor.submit(search, piece))
        if len(waiting) > 4 * _WORKERS:
            yield waiting.popleft().result()
    yield from (future.result() for future in waiting)


_worker_phrases: Phrases


def _start_worker(phrases: Phrases) -> None:
    """A worker receives the phrases once, leaves Ctrl-C to its parent, and exits with the parent."""
    global _worker_phrases
    _worker_phrases = phrases
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _search_in_worker(chunk: Chunk) -> Searched:
    return search_chunk(_worker_phrases, chunk)
