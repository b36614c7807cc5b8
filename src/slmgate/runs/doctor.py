"""Names the first way in which two runtimes turn the same messages into different prompts."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace
from rapidfuzz.distance import Prefix

from slmgate.backends.base import RenderedPrompt, Renders
from slmgate.files.images import shows_images, with_images
from slmgate.records import Request
from slmgate.results.device import Diagnosis, FindingKind, PromptFinding
from slmgate.runs.kept import kept
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace

_EXAMPLES_A_TASK = 2
_LEAD_IN, _EXCERPT = 20, 80
_TOKENS_SHOWN = 6
_PARTS = {"text": "text", "tokens": "tokens", "length": "token_count", "stop tokens": "stop_tokens"}
_PROBES = [
    Request([{"role": "user", "content": "Grüße aus Köln, 你好! 1234567.89 €\n\n  if x:\tgo()"}], task="doctor"),
    Request(
        [
            {"role": "system", "content": "Answer in one word."},
            {"role": "user", "content": "Name a colour."},
            {"role": "assistant", "content": "Blue"},
            {"role": "user", "content": "Another?"},
        ],
        task="doctor",
    ),
]


class Prompts(NamedTuple):
    """How one model renders some requests."""

    model: str
    rendered: list[RenderedPrompt]


class _Seen(NamedTuple):
    model: str
    prompt: RenderedPrompt

    def knowing_bos(self, other: "_Seen") -> "_Seen":
        """A runtime that does not report its BOS is assumed to have the same as the other."""
        if self.prompt.bos_token is None:
            return _Seen(self.model, replace(self.prompt, bos_token=other.prompt.bos_token))
        return self

    @property
    def leading_bos(self) -> int:
        return len(list(takewhile(lambda token: token == self.prompt.bos_token, self.prompt.tokens or ())))


class _Fault(NamedTuple):
    kind: FindingKind
    message: str
    baseline: str | None = None
    candidate: str | None = None


def diagnose(baseline: Model, candidate: Model, tasks: Sequence[Task]) -> Diagnosis:
    """One finding of each kind. Without tasks, it uses built-in test messages."""
    requests = probe_requests(baseline, tasks)
    can_render = all(isinstance(model.backend, Renders) for model in (baseline, candidate))
    sides = []
    for model in (baseline, candidate):
        with closing(model):
            sides.append(Prompts(model.name, render(model, requests) if can_render else []))
    return compare_prompts(requests, *sides)


def probe_requests(model: Model, tasks: Sequence[Task]) -> list[Request]:
    """The few requests that both sides render. A finding quotes them, so none is a held-out example."""
    requests = []
    for task in tasks:
        shown = [one for one in (task.dataset if task.split == "heldout" else task).examples if one.split == "dev"]
        requests += [request for request in model.requests(task, shown[:_EXAMPLES_A_TASK]) if not request.repeat]
    return requests or _PROBES


def render(model: Model, requests: Sequence[Request]) -> list[RenderedPrompt]:
    """The requests as the model sees them, or nothing if its backend cannot report them."""
    backend = model.backend
    if not isinstance(backend, Renders):
        return []
    rendered = ((request, backend.render(with_images(request))) for request in requests)
    # An image's tokens are not in the text, so they would look like another tokenizer's.
    return [replace(prompt, tokens=None) if shows_images(request) else prompt for request, prompt in rendered]


def kept_prompts(project: Workspace, model: Model, requests: Sequence[Request]) -> Prompts:
    """As `render`, but the model is not loaded if an earlier command has rendered these requests."""
    return Prompts(model.name, kept(project, model, requests, list[RenderedPrompt], lambda: render(model, requests)))


def compare_prompts(requests: Sequence[Request], baseline: Prompts, candidate: Prompts) -> Diagnosis:
    """As `diagnose`, for prompts that have been rendered."""
    findings: dict[str, PromptFinding] = {}
    compared = set()
    for request, first, second in zip(requests, baseline.rendered, candidate.rendered, strict=False):
        old, new = _Seen(baseline.model, first), _Seen(candidate.model, second)
        compared |= {part for part, key in _PARTS.items() if getattr(first, key) and getattr(second, key)}
        for fault in _faults(request, old.knowing_bos(new), new.knowing_bos(old)):
            findings.setdefault(fault.kind, PromptFinding(task=request.task, **fault._asdict()))
    return Diagnosis(
        baseline=baseline.model,
        candidate=candidate.model,
        prompts=min(len(baseline.rendered), len(candidate.rendered)),
        findings=list(findings.values()),
        compared=[part for part in _PARTS if part in compared],
        not_compared=[part for part in _PARTS if part not in compared],
    )


def _faults(request: Request, old: _Seen, new: _Seen) -> Iterator[_Fault]:
    yield from _lost_system_prompt(request, old, new)
    yield from _stop_tokens(old, new)
    bos_faults = list(_bos(old, new))
    yield from bos_faults
    first, second = old.prompt, new.prompt
    if first.tokens and second.tokens:
        # A runtime that adds the BOS itself leaves it out of its text, so equal tokens settle the matter.
        if first.tokens[old.leading_bos :] == second.tokens[new.leading_bos :]:
            return
        if first.text == second.text:
            yield _other_tokens(first.tokens, second.tokens)
            return
    if first.text is not None and second.text is not None and first.text != second.text:
        yield _other_text(first.text, second.text, _lengths(old, new))
    elif not bos_faults and (lengths := _lengths(old, new)):
        yield _Fault("length", f"The same messages give prompts of different lengths.{lengths}")


def _lengths(old: _Seen, new: _Seen) -> str:
    first, second = old.prompt.token_count, new.prompt.token_count
    return (
        f" {old.model} sees {first} tokens, and {new.model} {second}." if first and second and first != second else ""
    )


def _bos(old: _Seen, new: _Seen) -> Iterator[_Fault]:
    starts = [str(side.prompt.tokens[:_TOKENS_SHOWN]) if side.prompt.tokens else None for side in (old, new)]
    for side, other in ((new, old), (old, new)):
        if side.leading_bos > 1:
            also = f" So does {other.model}'s." if other.leading_bos == side.leading_bos else ""
            message = f"{side.model}'s prompt starts with {side.leading_bos} BOS tokens.{also}"
            yield _Fault("double-bos", message, *starts)
        elif (
            other.leading_bos == 1 and side.prompt.tokens and side.prompt.tokens[:1] == (other.prompt.tokens or [])[1:2]
        ):
            yield _Fault(
                "missing-bos", f"{side.model}'s prompt lacks the BOS that {other.model}'s starts with.", *starts
            )


def _lost_system_prompt(request: Request, old: _Seen, new: _Seen) -> Iterator[_Fault]:
    first = request.messages[0]
    if first.get("role") == "system" and isinstance(system := first.get("content"), str):
        for side in (new, old):
            if side.prompt.text is not None and system.strip() not in side.prompt.text:
                starts = (one.prompt.text and one.prompt.text[:_EXCERPT] for one in (old, new))
                yield _Fault("lost-system-prompt", f"{side.model}'s template drops the system prompt.", *starts)


def _stop_tokens(old: _Seen, new: _Seen) -> Iterator[_Fault]:
    """Runtimes also list stop tokens that no model writes, so only the template's end-of-turn tokens count."""
    stops = [side.prompt.stop_tokens or [] for side in (old, new)]
    for side, other, own, others in ((new, old, stops[1], stops[0]), (old, new, stops[0], stops[1])):
        ends_a_turn = set(others).intersection((other.prompt.tokens or [])[other.leading_bos :]) or set(others)
        if own and others and ends_a_turn.isdisjoint(own):
            message = f"{side.model} does not stop at token {min(ends_a_turn)}, which ends {other.model}'s turn."
            yield _Fault("stop-token", message, *map(str, stops))


def _other_text(first: str, second: str, lengths: str) -> _Fault:
    at = Prefix.similarity(first, second)
    excerpts = (text[max(at - _LEAD_IN, 0) : at + _EXCERPT] for text in (first, second))
    return _Fault("template", f"The chat templates differ, first at character {at}.{lengths}", *excerpts)


def _other_tokens(first: list[int], second: list[int]) -> _Fault:
    at = Prefix.similarity(first, second)
    excerpts = (str(tokens[at : at + _TOKENS_SHOWN]) for tokens in (first, second))
    return _Fault("tokenizer", f"The same text gives other token ids, first at token {at}.", *excerpts)
