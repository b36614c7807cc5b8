"""A loaded model whose logits slmgate reads: it generates, scores and times by running `Work`."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from slmgate.backends.base import Timing
from slmgate.backends.embedded.batching import AnyWork, Job, Scheduler
from slmgate.backends.embedded.engine import Detokenizer, Engine, Logits
from slmgate.backends.embedded.likelihoods import answer_likelihoods
from slmgate.backends.embedded.prompter import Prompter
from slmgate.backends.embedded.sampling import Completion, Grammars
from slmgate.backends.embedded.work import Generating, Recording
from slmgate.errors import DataError
from slmgate.records import Generation, Identity, Request


class Decoder(Prompter):
    def __init__(self, vocabulary: Detokenizer, identity: Identity, load_seconds: float) -> None:
        super().__init__(vocabulary, identity, load_seconds)
        self._grammars = Grammars(vocabulary)

    @abstractmethod
    def _run(self, works: Sequence[AnyWork], concurrency: int, *, cold: bool = False) -> Iterator[AnyWork]:
        """Yields each work as it finishes. `cold` forbids the use of anything that was computed earlier."""

    def time(self, request: Request, cold: bool) -> Timing | None:
        list(self._run([], 1, cold=cold))  # Making room is not part of the request's time.
        started = time.perf_counter()
        if (job := self._job(0, request, self.render(request))) is None:
            return None
        # Skipping forced tokens would report a decoding speed that the model does not have.
        (done,) = self._run([self._generating(job, skips_forced=False)], 1)
        first, last = done.first_token_at - started, time.perf_counter() - started
        return Timing(first, last, len(job.prompt), len(done.completion.tokens), done.cached_tokens)

    def likelihoods(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        run = partial(self._run, concurrency=self.identity.settings["concurrency"])
        yield from answer_likelihoods(requests, self, self._context, run)

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        if not 0 < start < len(tokens) <= self._context + 1:
            raise DataError(f"Cannot score from token {start} of {len(tokens)} in a context of {self._context}.")
        (done,) = self._run([Recording(tokens[:-1], start)], 1)
        return np.concatenate(done.rows)

    def _complete(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Generation]]:
        works = {self._generating(job, skips_forced=True): job for job in jobs}
        for done in self._run(list(works), self.identity.settings["concurrency"]):
            yield works[done], done.completion.generation(done.started)

    def _generating(self, job: Job, *, skips_forced: bool) -> Generating:
        return Generating(job.prompt, Completion(self._grammars, job.request, job.room), skips_forced=skips_forced)


class Loaded(Decoder):
    """A model behind an engine. `method` describes how the engine runs it."""

    def __init__(self, engine: Engine, identity: Identity, load_seconds: float, method: str = "") -> None:
        super().__init__(engine, identity, load_seconds)
        self.engine = engine
        self._method = method
        self._scheduler: Scheduler | None = None

    def method(self) -> str:
        return self._method

    def _run(self, works: Sequence[AnyWork], concurrency: int, *, cold: bool = False) -> Iterator[AnyWork]:
        # A run that fails or is abandoned leaves sequences half fed, so only a complete one hands its scheduler on.
        scheduler, self._scheduler = self._scheduler, None
        if cold or scheduler is None or scheduler.concurrency != concurrency:
            step_tokens = self.identity.settings["batch_tokens"]
            scheduler = Scheduler(self.engine, context=self._context, concurrency=concurrency, step_tokens=step_tokens)
        yield from scheduler.run(works)
        self._scheduler = scheduler
