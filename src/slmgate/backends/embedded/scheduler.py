"""Feeds many sequences together, each from the longest prefix that the engine has already computed."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar, cast

from slmgate.backends.embedded.engine import Capacity, Engine, Feed, Logits, common_length

# A saved state costs a forward pass and a copy, so a shorter prefix is cheaper to compute again.
_SHORTEST_SAVED_PREFIX = 16

AnyFeeding = TypeVar("AnyFeeding", bound="Feeding")

_LOGIT_ROWS = 256  # Each is as wide as the vocabulary.
_LOOK_AHEAD = 128
_TOKENS_WORTH_WAITING_FOR = 4


class Feeding:
    """Tokens to feed. By itself it is a prefix that is computed for other work to start from.

    Args:
        tokens: What is known of the sequence so far. The work is finished when all of it has been fed.
        first_output: The first position whose logits are still needed. Only tokens before it can come from a cache.
        size: The most tokens that the sequence will hold.
    """

    def __init__(self, tokens: list[int], first_output: int, size: int) -> None:
        self.tokens = tokens
        self.first_output = first_output
        self.size = size
        self.cached_tokens = 0
        self.started = time.perf_counter()

    def read(self, logits: Logits, position: int) -> None:
        """Takes the logits after the tokens from `position` on. It may add to `tokens`."""


@dataclass(eq=False)
class Branch:
    """One sequence of the engine. `fed` of its tokens are computed, and it has `work` while it runs.

    `path` says whose memory the inherited tokens are in: each entry is an ancestor's key and a range of positions.
    """

    number: int
    tokens: list[int]
    fed: int
    work: Feeding | None
    key: object
    path: list[tuple[object, int, int]]

    @property
    def spans(self) -> list[tuple[object, int, int]]:
        """Its path, and then its own memory, which includes the room that running work may still need."""
        return [*self.path, (self.key, self.path[-1][2] if self.path else 0, self.work.size if self.work else self.fed)]


class PrefixTree:
    """Finished sequences stay in the engine, also between calls, until their room is needed."""

    def __init__(self, engine: Engine, capacity: Capacity) -> None:
        self._engine = engine
        self._capacity = capacity
        self._branches: list[Branch] = []  # The least recently used comes first.

    @property
    def running(self) -> list[Branch]:
        return [branch for branch in self._branches if branch.work]

    def prefixes_to_save(self, works: Sequence[Feeding]) -> list[Feeding]:
        """Where a state is only reused whole, each point at which the sorted `works` diverge needs its own sequence."""
        if self._engine.reuse != "whole":
            return []
        shared = {
            tuple(first.tokens[: min(common_length(first.tokens, second.tokens), second.first_output)])
            for first, second in pairwise(works)
        }
        saved: list[Feeding] = []
        ancestors: list[tuple[int, ...]] = [()]
        for prefix in sorted(shared):
            while prefix[: len(ancestors[-1])] != ancestors[-1]:
                ancestors.pop()
            if len(prefix) - len(ancestors[-1]) >= _SHORTEST_SAVED_PREFIX:
                ancestors.append(prefix)
                saved.append(Feeding(list(prefix), len(prefix), len(prefix)))
        return saved

    def source(self, work: Feeding) -> tuple[Branch | None, int]:
        """The branch that has computed most of the work's tokens, and how many."""
        found = [(branch, self._offer(branch, work)) for branch in self._branches]
        return max((pair for pair in found if pair[1]), key=lambda pair: pair[1], default=(None, 0))

    def coming(self, work: Feeding) -> int:
        """How many of the work's tokens it could reuse once the prompts that are being fed are complete."""
        return max((self._offer(branch, work, planned=True) for branch in self.running), default=0)

    def start(self, work: Feeding, source: Branch | None, length: int, waiting: Sequence[Feeding]) -> bool:
        """Starts the work from `length` tokens of `source`, or returns False if running work leaves no room for it."""
        shares = source.spans if source and self._capacity.shares_memory else []
        path = [(key, start, min(end, length)) for key, start, end in shares if start < length]
        number = min(set(range(self._capacity.sequences)) - {branch.number for branch in self._branches})
        branch = Branch(number, work.tokens, length, work, object(), path)
        if (running := self.running) and _tokens_held([*running, branch]) > self._capacity.tokens:
            return False
        if source:
            self._engine.fork(source.number, number, length)
            self._branches.remove(source)
            self._branches.append(source)
        self._branches.append(branch)
        while self._is_full() and (finished := [other for other in self._branches if not other.work]):
            self._evict(finished, waiting)
        return True

    def finish(self, branch: Branch) -> None:
        branch.work = None
        if self._engine.reuse == "none":
            self._drop(branch)

    def _is_full(self) -> bool:
        # One number stays free for the next fork.
        return len(self._branches) >= self._capacity.sequences or _tokens_held(self._branches) > self._capacity.tokens

    def _offer(self, branch: Branch, work: Feeding, *, planned: bool = False) -> int:
        if self._engine.reuse == "none":
            return 0
        computed = len(branch.tokens) if planned else branch.fed
        length = min(common_length(branch.tokens, work.tokens), computed, work.first_output)
        if self._engine.reuse == "any":
            return length
        will_grow = branch.work is not None and (not planned or branch.work.size > computed)
        return length if length == computed and not will_grow else 0

    def _evict(self, finished: list[Branch], waiting: Sequence[Feeding]) -> None:
        """Drops the oldest branch that no waiting work would miss, or else the one that would be missed least."""
        losses = {}
        for branch in finished:
            losses[branch] = self._loss(branch, waiting)
            if losses[branch] <= 0:
                break
        self._drop(min(losses, key=losses.__getitem__))

    def _loss(self, branch: Branch, waiting: Sequence[Feeding]) -> int:
        """`waiting` is sorted, so the work that shares most with a branch is next to the branch's place in it."""
        place = bisect_left(waiting, branch.tokens, key=lambda work: work.tokens)
        loss = 0
        for work in waiting[max(place - 1, 0) : place + 2]:
            if offer := self._offer(branch, work):
                others = (self._offer(other, work) for other in self._branches if other is not branch)
                loss = max(loss, offer - max(others, default=0))
        return loss

    def _drop(self, branch: Branch) -> None:
        self._branches.remove(branch)
        self._engine.drop(branch.number)


def _tokens_held(branches: Sequence[Branch]) -> int:
    lengths: dict[object, int] = {}
    for branch in branches:
        for key, start, end in branch.spans:
            lengths[key] = max(lengths.get(key, 0), end - start)
    return sum(lengths.values())


class Scheduler:
    """Runs work on an engine, which it empties first. Computed prefixes are kept from one `run` to the next."""

    def __init__(self, engine: Engine, *, context: int, concurrency: int, step_tokens: int) -> None:
        self.concurrency = concurrency
        self._engine = engine
        self._capacity = engine.reset(concurrency, context)
        self._tree = PrefixTree(engine, self._capacity)
        self._step_tokens = step_tokens

    def run(self, works: Sequence[AnyFeeding]) -> Iterator[AnyFeeding]:
        """Yields each work as it finishes. The order never depends on timing, so a run can be repeated."""
        # In sorted order, work with a common prefix runs together, and the prefix can be dropped afterwards.
        waiting: list[Feeding] = sorted(works, key=_tokens)
        prefixes = self._tree.prefixes_to_save(waiting)
        waiting, internal = sorted([*prefixes, *waiting], key=_tokens), set(prefixes)
        while self._admit(waiting):
            yield from (cast(AnyFeeding, work) for work in self._step() if work not in internal)

    def _admit(self, waiting: list[Feeding]) -> bool:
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

    def _step(self) -> list[Feeding]:
        """Feeds a token for each answer in progress, then as much of the prompts as fits. Returns the finished work."""
        parts: list[tuple[Branch, Feeding, Feed]] = []
        tokens_left, rows_left = self._step_tokens, _LOGIT_ROWS
        for branch in sorted(self._ready(), key=lambda branch: (_unfed(branch), branch.number)):
            work = cast(Feeding, branch.work)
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
                work.first_output = branch.fed
                work.read(logits[row : row + feed.outputs], branch.fed - feed.outputs)
                row += feed.outputs
            if not _unfed(branch):
                self._tree.finish(branch)
                finished.append(work)
        return finished


def _tokens(work: Feeding) -> list[int]:
    return work.tokens


def _unfed(branch: Branch) -> int:
    return len(branch.tokens) - branch.fed
