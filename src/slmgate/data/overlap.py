"""Finds evaluation examples in training files. Chunks are searched in parallel, on all cores or a given executor."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slmgate.data.phrases import NGRAM, Phrases, Question, index_phrases
from slmgate.data.training import Chunk, chunks, training_files
from slmgate.data.words import Words
from slmgate.errors import DataError, UsageError
from slmgate.records import Dataset
from slmgate.results.overlap import Match, Occurrence

# A chunk's arrays should fit in the CPU cache. On a cluster, each chunk is sent together with the phrases.
CHUNK_BYTES = 2**19
REMOTE_CHUNK_BYTES = 2**24
MOST_OCCURRENCES = 10
_WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Hit(NamedTuple):
    """A question's phrase that starts in a row of a chunk. Rows count from 0 in their file."""

    question: int
    line: int
    rows: range
    text: str


class Searched(NamedTuple):
    path: Path
    words: int
    hits: list[Hit]


@dataclass
class _Tally:
    text: str
    count: int = 0
    occurrences: list[Occurrence] = field(default_factory=list)
    last: tuple[Path, int] | None = None


def find_overlap(
    training: Sequence[Path],
    datasets: Sequence[Dataset],
    *,
    ngram: int = NGRAM,
    show_heldout: bool = False,
    executor: Executor | None = None,
    matched_rows: set[int] | None = None,
) -> list[Match]:
    """One match for each example that is found. `matched_rows` is filled with the training rows that hold one."""
    if ngram < 2:
        raise UsageError("An n-gram has at least 2 words.")
    files = training_files(training)
    phrases, questions = index_phrases(datasets, ngram)
    tallies: dict[int, _Tally] = {}
    wordless = set(files)
    for path, words, hits in _search_files(phrases, files, executor):
        if words:
            wordless.discard(path)
        for hit in hits:
            _count(tallies.setdefault(hit.question, _Tally(hit.text)), path, hit)
            if matched_rows is not None:
                matched_rows.update(hit.rows)
    if wordless:
        raise DataError(f"{min(wordless)} holds no text, so it cannot be checked as training data.")
    return [match for index in sorted(tallies) for match in _matches(questions[index], tallies[index], show_heldout)]


def _count(tally: _Tally, path: Path, hit: Hit) -> None:
    if tally.last == (path, hit.rows.start):
        return  # a very long line, in several chunks
    tally.last = path, hit.rows.start
    tally.count += 1
    if tally.count <= MOST_OCCURRENCES:
        tally.occurrences.append(Occurrence(str(path), hit.line))


def _matches(question: Question, tally: _Tally, show_heldout: bool) -> Iterator[Match]:
    first, *others = tally.occurrences
    for example in question.examples:
        yield Match(
            id=example.id,
            file=first.file,
            line=first.line,
            dataset=question.dataset.label,
            text=tally.text if show_heldout or example.split == "dev" else None,
            count=tally.count,
            others=others,
        )


def search_chunk(phrases: Phrases, chunk: Chunk) -> Searched:
    words = Words.of(chunk.text())
    owners, first, lengths = phrases.search(words)
    rows, last_rows = words.rows(first), words.rows(first + lengths - 1)
    own = (rows < len(chunk.lines)) & ((rows == last_rows) | (chunk.kind == "text"))
    # One hit for each question and row, in the order of the rows.
    order = np.lexsort((first, owners, rows))
    order = order[own[order]]
    groups = np.flatnonzero(np.diff(rows[order], prepend=-1) | np.diff(owners[order], prepend=-1))
    reach = np.maximum.reduceat(last_rows[order], groups)
    columns = (column[order[groups]].tolist() for column in (owners, rows, first, lengths))
    hits = [
        Hit(owner, chunk.lines[row], range(chunk.first + row, chunk.first + last + 1), words.spell(start, length))
        for owner, row, start, length, last in zip(*columns, reach.tolist(), strict=True)
    ]
    return Searched(chunk.path, len(words), hits)


def _search_files(phrases: Phrases, files: list[Path], executor: Executor | None) -> Iterator[Searched]:
    size = REMOTE_CHUNK_BYTES if executor else CHUNK_BYTES
    pieces = chain.from_iterable(chunks(file, size) for file in files)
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
