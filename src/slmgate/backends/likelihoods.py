"""Answers likelihood requests, also on a backend that only gives log-probabilities token by token."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Protocol

import msgspec

from slmgate.backends.base import Answers, Backend, GivesLikelihoods, RenderedPrompt, ScoresText
from slmgate.errors import UsageError
from slmgate.files.images import images_in, with_images
from slmgate.records import Continuation, Generation, Likelihoods, Request

_ROWS_AT_ONCE = 256  # Each is as wide as the vocabulary.
_IMAGES_AT_ONCE = 32
IMPOSSIBLE = -1e30  # JSON has no infinity.
NOT_NUMBERS = "the model's logits are not numbers. If it runs in float16, it has overflowed: use bfloat16 or float32"


class Tokenizes(Protocol):
    def render(self, request: Request) -> RenderedPrompt: ...

    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]: ...


def gives_likelihoods(backend: object) -> bool:
    return isinstance(backend, GivesLikelihoods | ScoresText)


def answer_any(backend: Backend, requests: Sequence[Request]) -> Answers:
    """Like `Backend.generate`, for requests of both kinds."""
    for kind in dict.fromkeys(request.kind for request in requests):
        for places in _batches({place: request for place, request in enumerate(requests) if request.kind == kind}):
            asked = [with_images(requests[place]) for place in places]
            with closing(backend.generate(asked) if kind == "generate" else _likelihoods(backend, asked)) as answers:
                yield from ((places[index], answer) for index, answer in answers)


def _batches(requests: dict[int, Request]) -> list[list[int]]:
    """Few images are in memory at a time, and requests that share one come together, so that it is encoded once."""
    images = {place: names for place, request in requests.items() if (names := images_in(request.messages))}
    shown, plain = sorted(images, key=images.__getitem__), [place for place in requests if place not in images]
    batches = [shown[start : start + _IMAGES_AT_ONCE] for start in range(0, len(shown), _IMAGES_AT_ONCE)]
    return [*batches, plain] if plain else batches


def likelihood_answer(request: Request, sums: Sequence[float], greedy: Sequence[bool]) -> Generation:
    """The answer to a likelihood request, from each continuation's log-likelihood."""
    if any(map(math.isnan, sums)):
        return Generation.failure(NOT_NUMBERS)
    finite = [max(total, IMPOSSIBLE) for total in sums]
    asked = request.continuations
    merits = [total / len(one.text) if one.per_character else total for one, total in zip(asked, finite, strict=True)]
    likeliest = asked[merits.index(max(merits))]
    found = Likelihoods(finite, list(greedy), [one.label for one in asked if one.label is not None])
    if likeliest.label is None:
        return Generation(likeliest.text.strip()[:200], likelihoods=found)
    # A model that rules out every choice must not be credited with the first.
    return Generation(likeliest.label if max(finite) > IMPOSSIBLE else "", likelihoods=found)


def overflow(request: Request, tokenized: Sequence[tuple[list[int], int]], context: int | None) -> Generation | None:
    """The answer to a task's choices that do not fit the context. Other continuations are scored in windows."""
    longest = max(len(tokens) for tokens, _ in tokenized)
    if request.continuations[0].label is None or context is None or longest <= context + 1:
        return None
    error = f"the prompt and its longest choice have {longest} tokens, and the context holds {context}"
    return Generation("", "context_overflow", tokenized[0][1], 0, error=error)


def likelihoods_of(generation: Generation) -> Likelihoods:
    """What a likelihood request was answered with. Format 1 stored that as JSON in the text."""
    return generation.likelihoods or msgspec.json.decode(generation.text, type=Likelihoods)


def _likelihoods(backend: Backend, requests: Sequence[Request]) -> Answers:
    if isinstance(backend, GivesLikelihoods):
        return backend.likelihoods(requests)
    if isinstance(backend, ScoresText):
        return _FromLogProbabilities(backend).likelihoods(requests)
    raise UsageError(
        f"{requests[0].task} needs log-likelihoods, and the {backend.identity().backend} backend does not report them. "
        "Use the model's GGUF file or checkpoint instead."
    )


def continuation_tokens(model: Tokenizes, asked: Continuation) -> tuple[list[int], int]:
    """The tokens of the context and the text together, and where the text starts.

    It splits as the harness does: a context's last spaces go to the continuation, and both are read as one text.
    """
    chat = model.render(Request(asked.messages)) if asked.messages else None
    context = ((chat and chat.text) or "") + asked.context
    add_bos = chat.bos_token in (None, chat.tokens[0]) if chat and chat.tokens else True
    if start := len(model.tokenize(context.rstrip(), add_bos=add_bos)):
        tokens = model.tokenize(context + asked.text, add_bos=add_bos)
        # A choice that merges into the prompt's last token would have no token of its own, and so a likelihood of 1.
        start = min(start, len(tokens) - 1) if asked.label is not None else start
        return [*tokens, *(_end_of_turn(chat) if chat and asked.ends_turn else ())], max(start, 1)
    any_prompt = model.render(Request([{"role": "user", "content": "."}]))
    first = (any_prompt.stop_tokens or [0])[0] if any_prompt.bos_token is None else any_prompt.bos_token
    return [first, *model.tokenize(context + asked.text)], 1


def _end_of_turn(prompt: RenderedPrompt) -> list[int]:
    """The stop token that the template used last. If it uses none, any stop token."""
    stops = prompt.stop_tokens or []
    return [token for token in prompt.tokens or () if token in stops][-1:] or stops[:1]


def windows(tokens: list[int], start: int, size: int) -> Iterator[tuple[list[int], int]]:
    """Cuts `tokens[start:]` into pieces that fit a context of `size`, each after as many earlier tokens as fit."""
    for first in range(start, len(tokens), size):
        end = min(first + size, len(tokens))
        cut = max(0, end - size - 1)
        yield tokens[cut:end], first - cut


class _FromLogProbabilities:
    """Takes one continuation at a time."""

    def __init__(self, backend: ScoresText) -> None:
        self._backend = backend

    def likelihoods(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            tokenized = [continuation_tokens(self._backend, asked) for asked in request.continuations]
            if too_long := overflow(request, tokenized, self._backend.context_size()):
                yield index, too_long
            else:
                sums, greedy = zip(*(self._sum(*one) for one in tokenized), strict=True)
                yield index, likelihood_answer(request, sums, greedy)

    def _sum(self, whole: list[int], text_start: int) -> tuple[float, bool]:
        total, greedy = 0.0, True
        for tokens, start in windows(whole, text_start, self._backend.context_size() or len(whole)):
            for first in range(start, len(tokens), _ROWS_AT_ONCE):
                last = min(first + _ROWS_AT_ONCE, len(tokens))
                rows = self._backend.log_probabilities(tokens[:last], first)
                total += float(rows[range(len(rows)), tokens[first:last]].sum())
                greedy = greedy and rows.argmax(axis=1).tolist() == tokens[first:last]
        return total, greedy
