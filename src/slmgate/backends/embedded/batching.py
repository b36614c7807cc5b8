"""Feeds many sequences together, and starts the next one as soon as another has finished."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from slmgate.backends.embedded.engine import Engine, Feed
from slmgate.backends.embedded.prefix_tree import Branch, PrefixTree
from slmgate.backends.embedded.work import Work
from slmgate.records import Request

AnyWork = TypeVar("AnyWork", bound=Work)

_LOGIT_ROWS = 256  # Each is as wide as the vocabulary.
_LOOK_AHEAD = 128
_TOKENS_WORTH_WAITING_FOR = 4


@dataclass
class Job:
    """A request with its prompt. `room` is the most tokens that its answer may have."""

    index: int
    request: Request
    prompt: list[int]
    room: int


class Scheduler:
    """Runs work on an engine, which it empties first. Computed prefixes are kept from one `run` to the next."""

    def __init__(self, engine: Engine, *, context: int, concurrency: int, step_tokens: int) -> None:
        self.concurrency = concurrency
        self._engine = engine
        self._capacity = engine.reset(concurrency, context)
        self._tree = PrefixTree(engine, self._capacity)
        self._step_tokens = step_tokens

    def run(self, works: Sequence[AnyWork]) -> Iterator[AnyWork]:
        """Yields each work as it finishes. The order never depends on timing, so a run can be repeated."""
        # In sorted order, work with a common prefix runs together, and the prefix can be dropped afterwards.
        waiting: list[Work] = sorted(works, key=_tokens)
        prefixes = self._tree.prefixes_to_save(waiting)
        waiting, internal = sorted([*prefixes, *waiting], key=_tokens), set(prefixes)
        while self._admit(waiting):
            yield from (cast(AnyWork, work) for work in self._step() if work not in internal)

    def _admit(self, waiting: list[Work]) -> bool:
        """Starts waiting work until the next step is full. Returns whether anything is running."""
        place = 0
        while place < min(len(waiting), _LOOK_AHEAD) and self._has_room():
            work = waiting.pop(place)
            source, length = self._tree.source(work)
            if length == len(work.tokens):
                continue  # This prefix is saved already.
            if self._tree.coming(work) - length >= _TOKENS_WORTH_WAITING_FOR:
                waiting.insert(place, work)
                place += 1
            elif self._tree.start(work, source, length, waiting):
                work.cached_tokens, work.started = length, time.perf_counter()
            else:
                waiting.insert(place, work)
                break
        return bool(self._tree.running)

    def _has_room(self) -> bool:
        running = self._tree.running
        return len(running) < self._capacity.running and sum(map(_unfed, running)) < self._step_tokens

    def _ready(self) -> list[Branch]:
        """Where answers need a pass of their own, they wait for the prompts. They then take fewer, fuller passes."""
        running = self._tree.running
        reading = [branch for branch in running if _unfed(branch) > 1]
        return reading if reading and not self._capacity.mixes_lengths else running

    def _step(self) -> list[Work]:
        """Feeds a token for each answer in progress, then as much of the prompts as fits. Returns the finished work."""
        parts: list[tuple[Branch, Work, Feed]] = []
        tokens_left, rows_left = self._step_tokens, _LOGIT_ROWS
        for branch in sorted(self._ready(), key=lambda branch: (_unfed(branch), branch.number)):
            work = cast(Work, branch.work)
            outputs_from = max(work.first_output, branch.fed)
            end = min(len(work.tokens), branch.fed + tokens_left, outputs_from + rows_left)
            if end > branch.fed:
                feed = Feed(branch.number, work.tokens[branch.fed : end], branch.fed, max(end - outputs_from, 0))
                parts.append((branch, work, feed))
                tokens_left -= len(feed.tokens)
                rows_left -= feed.outputs
        logits = self._engine.step([feed for _, _, feed in parts])
        finished, row = [], 0
        for branch, work, feed in parts:
            branch.fed += len(feed.tokens)
            if feed.outputs:
                work.read(logits[row : row + feed.outputs], branch.fed - feed.outputs)
                row += feed.outputs
            if not _unfed(branch):
                self._tree.finish(branch)
                finished.append(work)
        return finished


def _tokens(work: Work) -> list[int]:
    return work.tokens


def _unfed(branch: Branch) -> int:
    return len(branch.tokens) - branch.fed
