"""What the viewer remembers of the stored runs, so that a page need not read them again."""

import re
import sqlite3
import threading
import unicodedata
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from slmgate.data.variants import VARIANT, source_id
from slmgate.errors import SlmgateError, UsageError
from slmgate.heldout import is_revealed
from slmgate.records import OVERALL, SCORE, Example, Outcome, Run
from slmgate.results.runs import SliceScore
from slmgate.stats.intervals import wilson
from slmgate.store import excerpts
from slmgate.store.excerpts import Excerpt
from slmgate.store.store import Store

T = TypeVar("T")

# Arabic is written with or without its vowel marks, and with several forms of alef.
_VOWEL_MARKS, _ALEFS = re.compile("[\u0640\u064b-\u065f\u0670]"), re.compile("[\u0622\u0623\u0625\u0671]")


class Figures(NamedTuple):
    """A run in numbers, with the held-out examples counted. `slices` starts with `overall`."""

    slices: dict[str, SliceScore]
    metrics: dict[str, float]
    failures: dict[str, int]
    unscored: int
    heldout: int


class _Recent(Generic[T]):
    """The values that were last used, up to a total size. Two pages that need one at once compute it once."""

    def __init__(self, most: int, size_of: Callable[[T], int]) -> None:
        self._room, self._size_of, self._lock = most, size_of, threading.Lock()
        self._values: OrderedDict[object, T] = OrderedDict()

    def get(self, key: object, compute: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = compute()
                self._room -= self._size_of(self._values[key])
            self._values.move_to_end(key)
            while self._room < 0 and len(self._values) > 1:
                self._room += self._size_of(self._values.popitem(last=False)[1])
            return self._values[key]


class Memory:
    """Lasts as long as the server. Nothing of it is written to disk."""

    def __init__(self) -> None:
        self.figures = _Recent[Figures](200_000, lambda figures: len(figures.slices))
        self.entries = _Recent[list[Excerpt]](400_000, len)
        self.texts = _Recent[dict[int, str]](200_000, len)


class RunCatalog:
    """The store's runs as they are now. `runs` holds their headers, oldest first."""

    def __init__(self, store: Store, memory: Memory) -> None:
        self.store, self._memory = store, memory
        store.db.execute("PRAGMA mmap_size = 2000000000")  # Outputs lie scattered, and are read faster this way.
        self.runs = {run.id: run for run in store.headers()}
        self._revisions = excerpts.revisions(store)

    def run(self, run_id: str) -> Run:
        if (found := self.store.find_run(run_id)) not in self.runs:
            raise UsageError(f"The store has no run {run_id!r}.")
        return self.runs[str(found)]

    def entries(self, run: Run) -> list[Excerpt]:
        return self._memory.entries.get(self._key(run), lambda: excerpts.entries(self.store, run))

    def figures(self, run: Run) -> Figures:
        return self._memory.figures.get(self._key(run), lambda: _figures(run, self.entries(run)))

    def texts(self, run: Run) -> dict[int, str]:
        """The text at each position, `folded` for searching."""
        return self._memory.texts.get(
            self._key(run), lambda: {position: folded(text) for position, text in excerpts.texts(self.store, run)}
        )

    def prepare_search(self, run: Run) -> None:
        """Reads a run's texts in the background, so that they are ready when a person has typed a word."""

        def read() -> None:
            with suppress(SlmgateError, sqlite3.Error), Store(self.store.folder) as store:
                RunCatalog(store, self._memory).texts(run)

        threading.Thread(target=read, daemon=True).start()

    def _key(self, run: Run) -> tuple[str, str]:
        return run.id, self._revisions[run.id]


def shown(entries: list[Excerpt]) -> list[Excerpt]:
    """Those of the `entries` whose text a page may quote."""
    return entries if is_revealed() else [entry for entry in entries if not entry.heldout]


def folded(text: str) -> str:
    """The form in which texts are searched. The pages' script uses the same."""
    text = unicodedata.normalize("NFKC", text).lower()
    return text if text.isascii() else _ALEFS.sub("\u0627", _VOWEL_MARKS.sub("", text))


def is_variant(entry: Excerpt) -> bool:
    """A variant counts in its own slice, and in no other score."""
    return len(entry.slices) == 1 and source_id(Example(entry.id, slices=entry.slices)) is not None


def _figures(run: Run, entries: list[Excerpt]) -> Figures:
    by_slice = defaultdict(list)
    for entry in entries:
        for name in entry.slices:
            by_slice[name].append(entry.score)
    if any(name.startswith(VARIANT) for name in by_slice):
        entries = [entry for entry in entries if not is_variant(entry)]
    by_metric = defaultdict(list)
    for entry in entries:
        for metric, value in entry.scores.items():
            by_metric[metric].append(value)
    scores = {OVERALL: [entry.score for entry in entries]} | dict(sorted(by_slice.items()))
    return Figures(
        slices={name: _slice_score(name, values) for name, values in scores.items()},
        metrics={metric: fmean(values) for metric, values in by_metric.items() if metric != SCORE}
        | _corpus_metrics(run, entries),
        failures=dict(Counter(entry.failure for entry in entries if entry.failure).most_common()),
        unscored=sum(entry.score is None for entry in entries),
        heldout=sum(entry.heldout for entry in entries),
    )


def _corpus_metrics(run: Run, entries: list[Excerpt]) -> dict[str, float]:
    """Those of single classes are left out, since a task may have hundreds."""
    if not any(entry.counts for entry in entries):
        return {}
    from slmgate.gating.corpus import corpus_values  # Most pages need no NumPy.

    outcomes = [Outcome(Example(entry.id), counts=entry.counts or {}) for entry in entries]
    values = corpus_values(replace(run, outcomes=outcomes))
    return {metric: value.candidate for metric, value in values.items() if not value.of_class}


def _slice_score(name: str, values: list[float | None]) -> SliceScore:
    scores = [value for value in values if value is not None]
    lo, hi = wilson(sum(scores), len(scores)) if scores and min(scores) >= 0 and max(scores) <= 1 else (None, None)
    return SliceScore(slice=name, n=len(values), score=fmean(scores) if scores else None, lo=lo, hi=hi)
