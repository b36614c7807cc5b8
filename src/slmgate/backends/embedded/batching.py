"""Decodes many sequences together behind one shared prefix, refilling a slot as soon as it is free."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from slmgate.backends.embedded.engine import Engine, Feed, cache_tokens, common_length
from slmgate.backends.embedded.sampling import Answer
from slmgate.records import Request


@dataclass
class Job:
    """`room` is the most tokens that its answer may have."""

    index: int
    request: Request
    prompt: list[int]
    room: int


@dataclass
class Running:
    job: Job
    answer: Answer
    unfed: list[int]
    past: int = 0
    started: float = field(default_factory=time.perf_counter)
    first_token_at: float = 0.0


class Batch:
    def __init__(self, engine: Engine, jobs: Sequence[Job], *, context: int, slots: int, step_tokens: int) -> None:
        self._engine = engine
        self._step_tokens = step_tokens
        # Each sequence keeps a token of its own, whose logits start its answer.
        self._shared = min(min(common_length(jobs[0].prompt, job.prompt), len(job.prompt) - 1) for job in jobs)
        self._waiting = deque(sorted(jobs, key=self._size, reverse=True))
        self._room = cache_tokens(context, slots) - self._shared
        self._slots = min(slots, len(jobs))
        self._running: dict[int, Running] = {}
        self._slot_size = 0
        engine.reserve(self._slots, 0)
        self.cached_tokens = engine.hold(jobs[0].prompt[: self._shared])

    def __iter__(self) -> Iterator[Running]:
        """Yields each sequence as it finishes. The order of work follows from the jobs alone."""
        while self._waiting or self._running:
            self._admit()
            feeds = self._feeds()
            logits = self._engine.step(feeds)
            for row, feed in enumerate(feed for feed in feeds if feed.outputs):
                running = self._running[feed.slot]
                running.answer.extend(logits[row])
                running.unfed = running.answer.tokens[-1:]
                running.first_token_at = running.first_token_at or time.perf_counter()
                if running.answer.finish_reason:
                    yield self._running.pop(feed.slot)

    def _size(self, job: Job) -> int:
        return len(job.prompt) - self._shared + job.room

    def _admit(self) -> None:
        """Longest first. Slots are equal in size, so they are cut anew once twice as many would fit."""
        if not self._waiting:
            return
        size = self._size(self._waiting[0])
        if not self._slot_size or min(self._slots, self._room // size) >= 2 * (self._room // self._slot_size):
            if self._running:
                return
            self._slot_size = size
            self._engine.reserve(min(self._slots, self._room // size), size)
        for slot in range(min(self._slots, self._room // self._slot_size)):
            if self._waiting and slot not in self._running:
                job = self._waiting.popleft()
                self._running[slot] = Running(
                    job, Answer(self._engine, job.request, job.room), job.prompt[self._shared :]
                )

    def _feeds(self) -> list[Feed]:
        """A token for each answer under way, then as much of the prompts as one step takes."""
        feeds, left = [], self._step_tokens
        for slot, running in sorted(self._running.items(), key=lambda item: (len(item[1].unfed), item[0])):
            tokens, running.unfed = running.unfed[:left], running.unfed[left:]
            if tokens:
                feeds.append(Feed(slot, tokens, running.past, outputs=int(not running.unfed)))
                running.past += len(tokens)
                left -= len(tokens)
        return feeds
