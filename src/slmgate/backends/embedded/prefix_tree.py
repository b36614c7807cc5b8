"""Tracks the sequences that an engine holds, so that new work starts from the longest prefix already computed."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from slmgate.backends.embedded.engine import Capacity, Engine, common_length
from slmgate.backends.embedded.work import Work

# A saved state costs a forward pass and a copy, so a shorter prefix is cheaper to compute again.
_SHORTEST_SAVED_PREFIX = 16


@dataclass(eq=False)
class Branch:
    """One sequence of the engine. `fed` of its tokens are computed, and it has `work` while it runs.

    `path` says whose memory the inherited tokens are in: each entry is an ancestor's key and a range of positions.
    """

    number: int
    tokens: list[int]
    fed: int
    work: Work | None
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

    def prefixes_to_save(self, works: Sequence[Work]) -> list[Work]:
        """Where a state is only reused whole, each point at which the sorted `works` diverge needs its own sequence."""
        if self._engine.reuse != "whole":
            return []
        shared = {
            tuple(first.tokens[: min(common_length(first.tokens, second.tokens), second.first_output)])
            for first, second in pairwise(works)
        }
        saved: list[Work] = []
        ancestors: list[tuple[int, ...]] = [()]
        for prefix in sorted(shared):
            while prefix[: len(ancestors[-1])] != ancestors[-1]:
                ancestors.pop()
            if len(prefix) - len(ancestors[-1]) >= _SHORTEST_SAVED_PREFIX:
                ancestors.append(prefix)
                saved.append(Work(list(prefix), len(prefix), len(prefix)))
        return saved

    def source(self, work: Work) -> tuple[Branch | None, int]:
        """The branch that has computed most of the work's tokens, and how many."""
        found = [(branch, self._offer(branch, work)) for branch in self._branches]
        return max((pair for pair in found if pair[1]), key=lambda pair: pair[1], default=(None, 0))

    def coming(self, work: Work) -> int:
        """How many of the work's tokens it could reuse once the prompts that are being fed are complete."""
        return max((self._offer(branch, work, planned=True) for branch in self.running), default=0)

    def start(self, work: Work, source: Branch | None, length: int, waiting: Sequence[Work]) -> bool:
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

    def _offer(self, branch: Branch, work: Work, *, planned: bool = False) -> int:
        if self._engine.reuse == "none":
            return 0
        computed = len(branch.tokens) if planned else branch.fed
        length = min(common_length(branch.tokens, work.tokens), computed, work.first_output)
        if self._engine.reuse == "any":
            return length
        will_grow = branch.work is not None and (not planned or branch.work.size > computed)
        return length if length == computed and not will_grow else 0

    def _evict(self, finished: list[Branch], waiting: Sequence[Work]) -> None:
        """Drops the oldest branch that no waiting work would miss, or else the one that would be missed least."""
        losses = {}
        for branch in finished:
            losses[branch] = self._loss(branch, waiting)
            if losses[branch] <= 0:
                break
        self._drop(min(losses, key=losses.__getitem__))

    def _loss(self, branch: Branch, waiting: Sequence[Work]) -> int:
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
