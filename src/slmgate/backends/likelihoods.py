"""Answers likelihood requests, also on a backend that only gives log-probabilities token by token."""

from collections.abc import Sequence
from contextlib import closing

import msgspec

from slmgate.backends.base import Answers, Backend, GivesLikelihoods, ScoresText
from slmgate.errors import UsageError
from slmgate.records import Continuation, Generation, Likelihoods, Request

_ROWS_AT_ONCE = 256  # Each is as wide as the vocabulary.
_IMPOSSIBLE = -1e30


def gives_likelihoods(backend: object) -> bool:
    return isinstance(backend, GivesLikelihoods | ScoresText)


def answer_any(backend: Backend, requests: Sequence[Request]) -> Answers:
    """Like `Backend.generate`, for requests of both kinds."""
    for kind in dict.fromkeys(request.kind for request in requests):
        places = [place for place, request in enumerate(requests) if request.kind == kind]
        asked = [requests[place] for place in places]
        with closing(backend.generate(asked) if kind == "generate" else _likelihoods(backend, asked)) as answers:
            yield from ((places[index], answer) for index, answer in answers)


def likelihood_answer(request: Request, sums: Sequence[float], greedy: Sequence[bool]) -> Generation:
    """The answer to a likelihood request, from each continuation's log-likelihood."""
    finite = [total if total > _IMPOSSIBLE else _IMPOSSIBLE for total in sums]  # JSON has neither NaN nor infinity.
    likeliest = request.continuations[finite.index(max(finite))]
    return Generation(likeliest.text.strip()[:200], likelihoods=Likelihoods(finite, list(greedy)))


def likelihoods_of(generation: Generation) -> Likelihoods:
    """What a likelihood request was answered with. Format 1 stored that as JSON in the text."""
    return generation.likelihoods or msgspec.json.decode(generation.text, type=Likelihoods)


def _likelihoods(backend: Backend, requests: Sequence[Request]) -> Answers:
    if isinstance(backend, GivesLikelihoods):
        return backend.likelihoods(requests)
    if isinstance(backend, ScoresText):
        return _FromLogProbabilities(backend).likelihoods(requests)
    raise UsageError(
        f"{requests[0].task} needs log-likelihoods, and the {backend.identity().backend} backend gives none. "
        "Name the model's GGUF file or checkpoint in its place."
    )


class _FromLogProbabilities:
    """Takes one continuation at a time."""

    def __init__(self, backend: ScoresText) -> None:
        self._backend = backend

    def likelihoods(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            sums, greedy = zip(*(self._sum(*self._tokens(one)) for one in request.continuations), strict=True)
            yield index, likelihood_answer(request, sums, greedy)

    def _tokens(self, asked: Continuation) -> tuple[list[int], int]:
        """Splits as the harness does: a context's last spaces go to the continuation, and both are read as one text."""
        chat = self._backend.render(Request(asked.messages)).text if asked.messages else None
        context = (chat or "") + asked.context
        if start := len(self._backend.tokenize(context.rstrip(), add_bos=True)):
            return self._backend.tokenize(context + asked.text, add_bos=True), start
        any_prompt = self._backend.render(Request([{"role": "user", "content": "."}]))
        first = (any_prompt.stop_tokens or [0])[0] if any_prompt.bos_token is None else any_prompt.bos_token
        return [first, *self._backend.tokenize(context + asked.text)], 1

    def _sum(self, tokens: list[int], start: int) -> tuple[float, bool]:
        """What does not fit the context loses its start, and a longer text is taken a context at a time."""
        size = self._backend.context_size() or len(tokens)
        total, greedy = 0.0, True
        for window_start in range(start, len(tokens), size):
            end = min(window_start + size, len(tokens))
            cut = max(0, end - size - 1)
            for first in range(window_start, end, _ROWS_AT_ONCE):
                last = min(first + _ROWS_AT_ONCE, end)
                rows = self._backend.log_probabilities(tokens[cut:last], first - cut)
                total += float(rows[range(len(rows)), tokens[first:last]].sum())
                greedy &= rows.argmax(axis=1).tolist() == tokens[first:last]
        return total, greedy
