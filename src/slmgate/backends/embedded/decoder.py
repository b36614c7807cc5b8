"""A loaded model whose logits slmgate reads. All engines sample and score here, so no default of theirs leaks in."""

import json
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slmgate.backends.base import Timing
from slmgate.backends.embedded.engine import Engine, Logits, Vocabulary
from slmgate.backends.embedded.prompter import JSON_LAYOUT, Prompted, Prompter
from slmgate.backends.embedded.scheduler import AnyFeeding, Feeding, Scheduler
from slmgate.backends.likelihoods import (
    IMPOSSIBLE,
    NOT_NUMBERS,
    Tokenizes,
    continuation_tokens,
    likelihood_answer,
    overflow,
    windows,
)
from slmgate.errors import BackendError, ConfigError, DataError
from slmgate.records import Decoding, FinishReason, Generation, Identity, Request

_FEWEST_STEP_TOKENS = 8

_Run = Callable[[list["Weighing"]], Iterator["Weighing"]]
_Tokenized = list[tuple[list[int], int]]

# Each of a request's continuations holds the whole prompt, so a task with many labels is taken in parts.
_TOKENS_AT_ONCE = 2**21


def sample(logits: Logits, decoding: Decoding, random: np.random.Generator) -> int:
    """Temperature, then top-k, top-p and min-p."""
    if decoding.temperature == 0:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")[: decoding.top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]).astype(np.float64) / decoding.temperature)
    mass_before = np.cumsum(weights) - weights
    weights[(mass_before >= decoding.top_p * weights.sum()) | (weights < decoding.min_p)] = 0
    # One noise value per token, so that two builds of a model sample the same token when their logits are close.
    noise = random.exponential(size=len(logits))[order]
    return int(order[(weights / noise).argmax()])


def _penalized(logits: Logits, seen: list[int], penalty: float) -> Logits:
    """As in transformers and vLLM, each token of the prompt or the answer is penalized once."""
    tokens = np.array(seen, np.int64)
    tokens = tokens[tokens < len(logits)]
    changed = logits.copy()
    changed[tokens] = np.where(logits[tokens] < 0, logits[tokens] * penalty, logits[tokens] / penalty)
    return changed


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class Grammars:
    """Compiles each schema or grammar once for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def matcher(self, request: Request) -> Any:
        """A new matcher for the request, or None if its decoding is free."""
        if request.schema is None and request.grammar is None:
            return None
        schema = None if request.schema is None else json.dumps(request.schema)
        return self._compiled(schema, request.grammar).deep_copy()

    @cached_property
    def _tokenizer(self) -> Any:
        return self.vocabulary.grammar_tokenizer()

    def _compile(self, schema: str | None, grammar: str | None) -> Any:
        from llguidance import LLMatcher, grammar_from

        try:
            compiled = LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT) if schema else None
            matcher = LLMatcher(self._tokenizer, compiled or grammar_from("gbnf", grammar or ""), log_level=0)
            problem = matcher.get_error()
        except Exception as error:  # the GBNF reader raises plain exceptions
            problem = str(error)
        if problem:
            raise ConfigError(f"The task's {'schema' if schema else 'grammar'} cannot constrain decoding: {problem}")
        return matcher


class Completion:
    """The tokens of one answer. `logprobs` are the model's own, before any penalty, temperature or grammar."""

    def __init__(self, grammars: Grammars, job: Prompted, penalty: float) -> None:
        request = job.request
        self.tokens: list[int] = []
        self.logprobs: list[float] | None = [] if request.logprobs else None
        self.finish_reason: FinishReason | None = None
        self.room = job.room
        self.penalized_prompt = job.prompt
        self._penalty = penalty
        self._grammars = grammars
        self._vocabulary = grammars.vocabulary
        self._request = request
        self.decoding = request.decoding
        self._logits_width = 0
        self._mask: NDArray[np.uint8] | None = None

    @property
    def text(self) -> str:
        text = self._vocabulary.decode([token for token in self.tokens if token not in self._vocabulary.stop_tokens])
        return text[: min((text.find(stop) for stop in self.decoding.stop if stop in text), default=None)]

    def generation(self, started: float) -> Generation:
        """The finished answer. `started` is a reading of `time.perf_counter`."""
        if self.finish_reason == "error":
            return Generation.failure(NOT_NUMBERS)
        return Generation(
            text=self.text,
            finish_reason=self.finish_reason or "stop",
            completion_tokens=len(self.tokens),
            seconds=round(time.perf_counter() - started, 4),
            logprobs=self.logprobs,
        )

    def extend(self, logits: Logits) -> None:
        """Samples the next token."""
        self._logits_width = len(logits)
        if not np.isfinite(logits.max()):
            self.finish_reason, self._matcher = "error", None
            return
        penalized = (
            logits if self._penalty == 1 else _penalized(logits, [*self.penalized_prompt, *self.tokens], self._penalty)
        )
        allowed = np.where(self._allowed(), penalized, -np.inf) if self._matcher else penalized
        token = sample(allowed, self.decoding, self._random)
        if self.logprobs is not None:
            self.logprobs.append(max(float(log_softmax(logits)[token]), IMPOSSIBLE))
        self.tokens.append(token)
        self._mask = None
        if token in self._vocabulary.stop_tokens or self._completes_grammar(token) or self._ends_in_stop_text():
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.room:
            self.finish_reason = "length"
        if self.finish_reason:
            self._matcher = None  # It is large, and a run keeps all of its completions.

    def extend_forced(self) -> None:
        """Adds tokens for as long as the grammar allows only one. Any logits would give the same token."""
        while self._matcher and self.logprobs is None and np.count_nonzero(self._allowed()) == 1:
            self.extend(np.zeros(self._logits_width, np.float32))

    @cached_property
    def _matcher(self) -> Any:
        return self._grammars.matcher(self._request)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._request.seed)

    def _allowed(self) -> NDArray[np.uint8]:
        if self._mask is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._mask = np.unpackbits(bits, bitorder="little", count=self._logits_width)
        return self._mask

    def _completes_grammar(self, token: int) -> bool:
        if not self._matcher:
            return False
        if not self._matcher.consume_token(token):
            raise RuntimeError(f"constrained decoding failed: {self._matcher.get_error()}")
        return bool(self._matcher.is_stopped())

    def _ends_in_stop_text(self) -> bool:
        if not self.decoding.stop:
            return False
        longest = max(len(stop.encode()) for stop in self.decoding.stop)  # A token has at least one byte.
        tail = self._vocabulary.decode(self.tokens[-longest - 1 :])
        return any(stop in tail for stop in self.decoding.stop)


class Generating(Feeding):
    """Writes an answer. With `skips_forced`, tokens that a grammar forces are fed along with the one before them."""

    def __init__(self, prompt: list[int], completion: Completion, *, skips_forced: bool) -> None:
        super().__init__(list(prompt), len(prompt) - 1, len(prompt) + completion.room)
        self.completion = completion
        self.first_token_at = 0.0
        self._prompt_length = len(prompt)
        self._skips_forced = skips_forced

    def read(self, logits: Logits, position: int) -> None:
        self.completion.extend(logits[-1])
        if self._skips_forced:
            self.completion.extend_forced()
        self.first_token_at = self.first_token_at or time.perf_counter()
        if not self.completion.finish_reason:
            self.tokens += self.completion.tokens[len(self.tokens) - self._prompt_length :]
            self.first_output = len(self.tokens) - 1


class Weighing(Feeding):
    """Scores continuations that differ only in their last token, such as the letters of a multiple-choice question.

    `totals` and `greedy` are keyed by that last token.
    """

    def __init__(self, tokens: list[int], start: int) -> None:
        super().__init__(tokens, start - 1, len(tokens))
        self.totals: dict[int, float] = {}
        self.greedy: dict[int, bool] = {}

    def add_ending(self, token: int) -> None:
        self.totals[token], self.greedy[token] = 0.0, True

    def read(self, logits: Logits, position: int) -> None:
        rows, best = log_softmax(logits), logits.argmax(axis=1).tolist()
        for ending in self.totals:
            targets = [*self.tokens[position + 1 : position + 1 + len(rows)], ending][: len(rows)]
            self.totals[ending] += float(rows[np.arange(len(rows)), targets].sum())
            self.greedy[ending] = self.greedy[ending] and best == targets


class Recording(Feeding):
    """Keeps the log-probabilities of the whole vocabulary for each token from `start` on."""

    def __init__(self, tokens: list[int], start: int) -> None:
        super().__init__(tokens, start - 1, len(tokens))
        self.rows: list[Logits] = []

    def read(self, logits: Logits, position: int) -> None:
        if not np.isfinite(logits.max()):
            raise BackendError(f"Nothing can be scored, because {NOT_NUMBERS}.")
        self.rows.append(log_softmax(logits))


def _answer_likelihoods(
    requests: Sequence[Request], model: Tokenizes, context: int, run: _Run
) -> Iterator[tuple[int, Generation]]:
    """Yields each request's index and answer as soon as all of its continuations are scored."""
    waiting: dict[int, _Tokenized] = {}
    size = 0
    for index, request in enumerate(requests):
        tokenized = [continuation_tokens(model, continuation) for continuation in request.continuations]
        if too_long := overflow(request, tokenized, context):
            yield index, too_long
            continue
        waiting[index] = tokenized
        size += sum(len(tokens) for tokens, _ in tokenized)
        if size >= _TOKENS_AT_ONCE:
            yield from _scored(requests, waiting, context, run)
            waiting, size = {}, 0
    yield from _scored(requests, waiting, context, run)


def _scored(
    requests: Sequence[Request], waiting: dict[int, _Tokenized], context: int, run: _Run
) -> Iterator[tuple[int, Generation]]:
    works: dict[tuple[int, ...], Weighing] = {}
    # By request and continuation: each window, and its last token.
    parts: dict[int, list[list[tuple[Weighing, int]]]] = {index: [] for index in waiting}
    needed_by: dict[Weighing, set[int]] = defaultdict(set)
    for index, tokenized in waiting.items():
        for continuation in tokenized:
            parts[index].append([])
            for (*tokens, last), start in windows(*continuation, context):
                work = works.setdefault((start, *tokens), Weighing(tokens, start))
                work.add_ending(last)
                parts[index][-1].append((work, last))
                needed_by[work].add(index)

    def answer(index: int) -> tuple[int, Generation]:
        sums = [sum((work.totals[last] for work, last in found), 0.0) for found in parts[index]]
        greedy = [all(work.greedy[last] for work, last in found) for found in parts[index]]
        return index, likelihood_answer(requests[index], sums, greedy)

    unfinished = Counter(index for indices in needed_by.values() for index in indices)
    yield from (answer(index) for index in waiting if not unfinished[index])
    for done in run(list(works.values())):
        unfinished.subtract(needed_by[done])
        yield from (answer(index) for index in sorted(needed_by[done]) if not unfinished[index])


class Decoder(Prompter):
    def __init__(self, vocabulary: Vocabulary, identity: Identity, load_seconds: float) -> None:
        super().__init__(vocabulary, identity, load_seconds)
        self._grammars = Grammars(vocabulary)

    @abstractmethod
    def _run(self, works: Sequence[AnyFeeding], concurrency: int, *, cold: bool = False) -> Iterator[AnyFeeding]:
        """Yields each work as it finishes. `cold` forbids the use of anything that was computed earlier."""

    def time(self, request: Request, cold: bool) -> Timing | None:
        list(self._run([], 1, cold=cold))  # Making room is not part of the request's time.
        started = time.perf_counter()
        if (job := self._job(0, request, self.render(request))) is None:
            return None
        # Skipping forced tokens would report a decoding speed that the model does not have.
        (done,) = self._run([self._generating(job, skips_forced=False)], 1)
        if done.completion.finish_reason == "error":
            return None
        first, last = done.first_token_at - started, time.perf_counter() - started
        return Timing(first, last, len(job.prompt), len(done.completion.tokens), done.cached_tokens)

    def likelihoods(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        run = partial(self._run, concurrency=self.identity.settings["concurrency"])
        yield from _answer_likelihoods(requests, self, self._context, run)

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        if not 0 < start < len(tokens) <= self._context + 1:
            raise DataError(f"Cannot score from token {start} of {len(tokens)} in a context of {self._context}.")
        (done,) = self._run([Recording(tokens[:-1], start)], 1)
        return np.concatenate(done.rows)

    def _complete(self, jobs: Sequence[Prompted]) -> Iterator[tuple[Prompted, Generation]]:
        works = {self._generating(job, skips_forced=True): job for job in jobs}
        for done in self._run(list(works), self.identity.settings["concurrency"]):
            yield works[done], done.completion.generation(done.started)

    def _generating(self, job: Prompted, *, skips_forced: bool) -> Generating:
        return Generating(
            job.prompt, Completion(self._grammars, job, self._penalty(job.request)), skips_forced=skips_forced
        )


class Loaded(Decoder):
    """A model behind an engine.

    Args:
        engine: The engine.
        identity: The settings and the chat template.
        load_seconds: How long loading took.
        method: How the engine runs the model, for the log.
        out_of_memory: What the engine raises when a step does not fit. Steps and batches are then halved.
    """

    def __init__(
        self,
        engine: Engine,
        identity: Identity,
        load_seconds: float,
        method: str = "",
        out_of_memory: type[Exception] = MemoryError,
    ) -> None:
        super().__init__(engine, identity, load_seconds)
        self.engine = engine
        self._method = method
        self._out_of_memory = out_of_memory
        self._most_running: int = identity.settings["concurrency"]
        self._step_tokens: int = identity.settings["batch_tokens"]
        self._scheduler: Scheduler | None = None

    def method(self) -> str:
        return self._method

    def _run(self, works: Sequence[AnyFeeding], concurrency: int, *, cold: bool = False) -> Iterator[AnyFeeding]:
        unfinished = dict.fromkeys(works)
        while True:
            concurrency = min(concurrency, self._most_running)
            # A run that fails or is abandoned leaves sequences half fed, so only a complete one hands its scheduler on.
            scheduler, self._scheduler = self._scheduler, None
            if cold or scheduler is None or scheduler.concurrency != concurrency:
                scheduler = Scheduler(
                    self.engine, context=self._context, concurrency=concurrency, step_tokens=self._step_tokens
                )
            try:
                for work in scheduler.run(list(unfinished)):
                    del unfinished[work]
                    yield work
            except self._out_of_memory:
                self._halve_steps()
            else:
                self._scheduler = scheduler
                return

    def _halve_steps(self) -> None:
        if self._most_running == 1 and self._step_tokens == _FEWEST_STEP_TOKENS:
            raise BackendError("The model ran out of memory, even on one request. Use a smaller `context` or `dtype`.")
        self._most_running = max(self._most_running // 2, 1)
        self._step_tokens = max(self._step_tokens // 2, _FEWEST_STEP_TOKENS)
