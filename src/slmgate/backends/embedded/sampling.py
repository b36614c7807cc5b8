"""One answer as it grows, token by token. All embedded engines sample here, so no default of theirs leaks in."""

import json
import time
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slmgate.backends.embedded.engine import Detokenizer, Logits
from slmgate.errors import ConfigError
from slmgate.records import Decoding, FinishReason, Generation, Request

# With unlimited white space, a small model can fill its whole token limit with it.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IMPOSSIBLE = -1e30  # JSON has neither NaN nor infinity.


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


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class Grammars:
    """Compiles each schema or grammar once for one vocabulary."""

    def __init__(self, vocabulary: Detokenizer) -> None:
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
    """The tokens of one answer. `logprobs` are the model's own, before any temperature or grammar is applied."""

    def __init__(self, grammars: Grammars, request: Request, room: int) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[float] | None = [] if request.logprobs else None
        self.finish_reason: FinishReason | None = None
        self.room = room
        self._grammars = grammars
        self._vocabulary = grammars.vocabulary
        self._request = request
        self._decoding = request.decoding
        self._logits_width = 0
        self._mask: NDArray[np.uint8] | None = None

    @property
    def text(self) -> str:
        text = self._vocabulary.decode([token for token in self.tokens if token not in self._vocabulary.stop_tokens])
        return text[: min((text.find(stop) for stop in self._decoding.stop if stop in text), default=None)]

    def generation(self, started: float) -> Generation:
        """The finished answer. `started` is a reading of `time.perf_counter`."""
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
        allowed = np.where(self._allowed(), logits, -np.inf) if self._matcher else logits
        token = sample(allowed, self._decoding, self._random)
        if self.logprobs is not None:
            self.logprobs.append(float(np.nan_to_num(log_softmax(logits)[token], nan=_IMPOSSIBLE)))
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
        if not self._decoding.stop:
            return False
        longest = max(len(stop.encode()) for stop in self._decoding.stop)  # A token has at least one byte.
        tail = self._vocabulary.decode(self.tokens[-longest - 1 :])
        return any(stop in tail for stop in self._decoding.stop)
