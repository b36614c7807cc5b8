"""Log-likelihoods as requests and generations, so that they are keyed, stored and resumed like any output."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np
from msgspec import Struct

from slmgate.backends.base import Answers, BackendSettings, ScoresText
from slmgate.records import Generation, Identity, Message, Request

_ROLE = "log-likelihood"
_ROWS_AT_ONCE = 256  # Each is as wide as the vocabulary.
_IMPOSSIBLE = -1e30


class Continuation(Struct, frozen=True):
    """How likely is `text` after the chat's `messages`, if there are any, and then `context`?"""

    messages: list[Message]
    context: str
    text: str


class Likelihoods(Struct, frozen=True):
    """The answer to an item's continuations. `likeliest` is for people to read."""

    likeliest: str
    log_likelihoods: list[float]
    greedy: list[bool]


def likelihood_request(continuations: list[Continuation], task: str, example: str) -> Request:
    return Request([{"role": _ROLE, "content": msgspec.to_builtins(continuations)}], task=task, example=example)


def wants_likelihoods(request: Request) -> bool:
    return request.messages[0].get("role") == _ROLE


class Weighing:
    """Stands for a model's backend, and answers each `likelihood_request` with `Likelihoods` as JSON."""

    Settings: ClassVar[type[BackendSettings]] = BackendSettings

    def __init__(self, backend: Any, identity: Identity) -> None:
        self._backend: ScoresText = backend
        self._identity = identity

    def identity(self) -> Identity:
        return self._identity

    def generate(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            asked = msgspec.convert(request.messages[0]["content"], list[Continuation])
            sums, greedy = map(list, zip(*(self._weigh(*self._tokens(one)) for one in asked), strict=True))
            best = asked[int(np.argmax(sums))]
            answer = Likelihoods(best.text.strip()[:200], sums, greedy)
            yield index, Generation(msgspec.json.encode(answer).decode())

    def close(self) -> None:
        """The backend is its model's to close."""

    def _tokens(self, asked: Continuation) -> tuple[list[int], int]:
        """Splits as the harness does: a context's last spaces go to the continuation, and both are read as one text."""
        chat = self._backend.render(Request(asked.messages)).text if asked.messages else None
        context = (chat or "") + asked.context
        if start := len(self._backend.tokenize(context.rstrip(), add_bos=True)):
            return self._backend.tokenize(context + asked.text, add_bos=True), start
        any_prompt = self._backend.render(Request([{"role": "user", "content": "."}]))
        first = (any_prompt.stop_tokens or [0])[0] if any_prompt.bos_token is None else any_prompt.bos_token
        return [first, *self._backend.tokenize(context + asked.text)], 1

    def _weigh(self, tokens: list[int], start: int) -> tuple[float, bool]:
        """What does not fit the context loses its start, and a longer text is taken a context at a time."""
        size = self._backend.context_size() or len(tokens)
        total, greedy = 0.0, True
        for window_start in range(start, len(tokens), size):
            end = min(window_start + size, len(tokens))
            cut = max(0, end - size - 1)
            for first in range(window_start, end, _ROWS_AT_ONCE):
                last = min(first + _ROWS_AT_ONCE, end)
                rows = self._backend.log_probabilities(tokens[cut:last], first - cut)
                total += float(rows[np.arange(len(rows)), tokens[first:last]].sum())
                greedy &= rows.argmax(axis=1).tolist() == tokens[first:last]
        return total if total > _IMPOSSIBLE else _IMPOSSIBLE, greedy  # JSON has neither NaN nor infinity.
