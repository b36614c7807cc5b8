"""One answer as it grows, token by token. Both embedded runtimes sample here, so no default of theirs leaks in."""

import json
from functools import cache
from typing import Any

import numpy as np

from slmgate.backends.embedded.engine import Engine, Logits
from slmgate.errors import ConfigError
from slmgate.records import Decoding, FinishReason, Request

# Free white space would let a small model fill its token limit with it.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def sample(logits: Logits, decoding: Decoding, random: np.random.Generator) -> int:
    """Temperature, then top-k, top-p and min-p."""
    if decoding.temperature == 0:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")[: decoding.top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]).astype(np.float64) / decoding.temperature)
    mass_before = np.cumsum(weights) - weights
    weights[(mass_before >= decoding.top_p * weights.sum()) | (weights < decoding.min_p)] = 0
    # One noise value to a token, so that two builds of a model choose alike wherever their logits are alike.
    noise = random.exponential(size=len(logits))[order]
    return int(order[(weights / noise).argmax()])


@cache
def _grammar_tokenizer(engine: Engine) -> Any:
    return engine.grammar_tokenizer()


@cache
def _fresh_matcher(engine: Engine, schema: str | None, grammar: str | None) -> Any:
    from llguidance import LLMatcher, grammar_from

    try:
        compiled = LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT) if schema else None
        matcher = LLMatcher(_grammar_tokenizer(engine), compiled or grammar_from("gbnf", grammar or ""), log_level=0)
        problem = matcher.get_error()
    except Exception as error:  # the GBNF reader raises plain exceptions
        problem = str(error)
    if problem:
        raise ConfigError(f"The task's {'schema' if schema else 'grammar'} cannot constrain decoding: {problem}")
    return matcher


class Answer:
    def __init__(self, engine: Engine, request: Request, room: int) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._engine = engine
        self._decoding = request.decoding
        self._room = room
        self._random = np.random.default_rng(request.seed)
        self._matcher = None
        if request.schema is not None or request.grammar is not None:
            schema = None if request.schema is None else json.dumps(request.schema)
            self._matcher = _fresh_matcher(engine, schema, request.grammar).deep_copy()

    @property
    def text(self) -> str:
        text = self._engine.decode([token for token in self.tokens if token not in self._engine.stop_tokens])
        return text[: min((text.find(stop) for stop in self._decoding.stop if stop in text), default=None)]

    def extend(self, logits: Logits) -> None:
        if self._matcher:
            allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            logits = np.where(allowed[: len(logits)], logits, -np.inf)
        token = sample(logits, self._decoding, self._random)
        self.tokens.append(token)
        if token in self._engine.stop_tokens or self._completes_grammar(token) or self._ends_in_stop_text():
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._room:
            self.finish_reason = "length"

    def _completes_grammar(self, token: int) -> bool:
        if not self._matcher:
            return False
        if not self._matcher.consume_token(token):
            raise RuntimeError(f"constrained decoding failed: {self._matcher.get_error()}")
        return bool(self._matcher.is_stopped())

    def _ends_in_stop_text(self) -> bool:
        if not self._decoding.stop:
            return False
        longest = max(len(stop.encode()) for stop in self._decoding.stop)  # a token is a byte or more
        tail = self._engine.decode(self.tokens[-longest - 1 :])
        return any(stop in tail for stop in self._decoding.stop)
