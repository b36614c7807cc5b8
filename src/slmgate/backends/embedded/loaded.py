"""A loaded model, inside its worker."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slmgate.backends.base import RenderedPrompt, Timing
from slmgate.backends.embedded.batching import Batch, Job
from slmgate.backends.embedded.engine import Engine, Feed, Logits
from slmgate.backends.templates import opens_thinking, render_chat
from slmgate.errors import DataError
from slmgate.records import Generation, Identity, Request


@dataclass
class Loaded:
    engine: Engine
    identity: Identity
    load_seconds: float

    def __post_init__(self) -> None:
        self._context: int = self.identity.settings["context"]
        self._step_tokens: int = self.identity.settings["batch_tokens"]

    def seconds_to_load(self) -> float:
        return self.load_seconds

    def tokenize(self, text: str, add_bos: bool) -> list[int]:
        """With `add_bos`, the tokenizer's BOS comes first, unless the text has brought it."""
        tokens, bos = self.engine.encode(text), self.engine.bos_token
        lacks_bos = add_bos and self.engine.adds_bos and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_bos and bos is not None else tokens

    def render(self, request: Request) -> RenderedPrompt:
        template = self.identity.chat_template or ""
        text = render_chat(template, request, self.identity.template_args, self.engine.special_tokens)
        if not (tokens := self.tokenize(text, add_bos=True)):
            raise DataError(f"Example {request.example!r} gives an empty prompt.")
        return RenderedPrompt(text, tokens, len(tokens), self.engine.bos_token, sorted(self.engine.stop_tokens))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        jobs, thinking = [], set()
        for index, request in enumerate(requests):
            prompt = self.render(request)
            if job := self._job(index, request, prompt):
                jobs.append(job)
            else:
                error = f"the prompt has {prompt.token_count} tokens, and the context holds {self._context}"
                yield index, Generation("", "context_overflow", prompt.token_count, 0, error=error)
            if opens_thinking(prompt.text or ""):
                thinking.add(index)
        for done in self._batch(jobs, self.identity.settings["concurrency"]) if jobs else ():
            generation = Generation(
                text=done.answer.text,
                finish_reason=done.answer.finish_reason or "stop",
                prompt_tokens=len(done.job.prompt),
                completion_tokens=len(done.answer.tokens),
                seconds=round(time.perf_counter() - done.started, 4),
                thinking=done.job.index in thinking,
            )
            yield done.job.index, generation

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

    def _job(self, index: int, request: Request, prompt: RenderedPrompt) -> Job | None:
        room = min(request.decoding.max_tokens, self._context - prompt.token_count)
        return Job(index, request, prompt.tokens or [], room) if room > 0 else None

    def _batch(self, jobs: Sequence[Job], slots: int) -> Batch:
        return Batch(self.engine, jobs, context=self._context, slots=slots, step_tokens=self._step_tokens)
