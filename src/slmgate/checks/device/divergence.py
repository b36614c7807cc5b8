"""KL divergence between two builds over the reference's own answers, a few rows of logits at a time."""

from collections.abc import Iterator

import numpy as np

from slmgate.backends.base import ScoresText
from slmgate.checks.device.sampling import sample
from slmgate.files.images import shows_images
from slmgate.progress import track
from slmgate.records import Request
from slmgate.results.device import Divergence
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task

_ROWS_AT_ONCE = 64  # Each is as wide as the vocabulary.


def divergence(reference: Model, candidate: Model, task: Task, size: int) -> Divergence | None:
    """Both models are loaded at once and get the same token ids, so chat templates do not affect the result."""
    first, second = reference.backend, candidate.backend
    if not (size and isinstance(first, ScoresText) and isinstance(second, ScoresText)):
        return None
    requests = [r for r in reference.requests(task, [example for _, example in sample([task], size)]) if not r.repeat]
    if any(map(shows_images, requests)):  # The logits would be those of the text alone.
        return None
    answered = [(r, g.text) for r, g in zip(requests, reference.generate(requests), strict=True) if g.text]
    steps, n = [], 0
    for request, answer in track(answered, f"Divergence on {task.name}", len(answered)):
        if (own := _steps(first, second, request, answer)) is None:
            return None
        steps += own
        n += bool(own)
    if not steps:
        return None
    kl, same_top = np.array(steps).T
    return Divergence(
        task=task.name,
        n=n,
        tokens=len(steps),
        kl_mean=float(kl.mean()),
        kl_p99=float(np.quantile(kl, 0.99)),
        kl_max=float(kl.max()),
        top_token_agreement=float(same_top.mean()),
    )


def _steps(first: ScoresText, second: ScoresText, request: Request, answer: str) -> list[tuple[float, bool]] | None:
    """The divergence at each answer token, and whether the top tokens agree. None if the vocabularies differ."""
    prompt, continuation = first.render(request), first.tokenize(answer)
    text = f"{prompt.text}{answer}"
    if first.tokenize(text) != second.tokenize(text):
        return None
    room = min(backend.context_size() or len(text) for backend in (first, second))
    tokens = [*(prompt.tokens or ()), *continuation][:room]
    return [
        step
        for start in range(prompt.token_count or 1, len(tokens), _ROWS_AT_ONCE)
        for step in _compared(first, second, tokens, start)
    ]


def _compared(first: ScoresText, second: ScoresText, tokens: list[int], start: int) -> Iterator[tuple[float, bool]]:
    p, q = (backend.log_probabilities(tokens[: start + _ROWS_AT_ONCE], start) for backend in (first, second))
    width = min(p.shape[1], q.shape[1])  # A checkpoint may pad its vocabulary.
    p, q = p[:, :width], q[:, :width]
    # A build whose logits overflowed gets the largest possible divergence.
    kl = np.nan_to_num((np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64), nan=1e9, posinf=1e9).clip(0)
    return zip(kl.tolist(), (p.argmax(axis=1) == q.argmax(axis=1)).tolist(), strict=True)
