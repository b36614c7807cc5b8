"""A loaded model, inside its worker."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from slmgate.backends.base import Timing
from slmgate.backends.embedded.batching import Batch, Job
from slmgate.backends.embedded.engine import Engine, Feed, Logits
from slmgate.backends.embedded.prompter import Prompter
from slmgate.errors import DataError
from slmgate.records import Generation, Identity, Request


class Loaded(Prompter):
    def __init__(self, engine: Engine, identity: Identity, load_seconds: float) -> None:
        super().__init__(engine, identity, load_seconds)
        self.engine = engine
        self._step_tokens: int = identity.settings["batch_tokens"]

    def _complete(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Generation]]:
        for done in self._batch(jobs, self.identity.settings["concurrency"]):
            generation = Generation(
                text=done.answer.text,
                finish_reason=done.answer.finish_reason or "stop",
                completion_tokens=len(done.answer.tokens),
                seconds=round(time.perf_counter() - done.started, 4),
            )
            yield done.job, generation

    def time(self, request: Request, cold: bool) -> Timing | None:
        self.engine.reserve(1, 0)
        if cold:
            self.engine.hold([])
        started = time.perf_counter()
        if (job := self._job(0, request, self.render(request))) is None:
            return None
        batch = self._batch([job], slots=1)
        (done,) = batch
        first, last = done.first_token_at - started, time.perf_counter() - started
        return Timing(first, last, len(job.prompt), len(done.answer.tokens), batch.cached_tokens)

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        if not 0 < start < len(tokens) <= self._context + 1:
            raise DataError(f"Cannot score from token {start} of {len(tokens)} in a context of {self._context}.")
        own = tokens[start - 1 : -1]
        self.engine.reserve(1, len(own))
        self.engine.hold(tokens[: start - 1])
        pieces = [(past, own[past : past + self._step_tokens]) for past in range(0, len(own), self._step_tokens)]
        logits = np.concatenate([self.engine.step([Feed(0, piece, past, len(piece))]).copy() for past, piece in pieces])
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits

    def _batch(self, jobs: Sequence[Job], slots: int) -> Batch:
        return Batch(self.engine, jobs, context=self._context, slots=slots, step_tokens=self._step_tokens)
