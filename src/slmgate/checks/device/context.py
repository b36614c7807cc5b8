"""Real examples, padded to the context limit."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from slmgate.backends.base import Renders
from slmgate.backends.messages import prefixed
from slmgate.checks.context import SLICE, AtTheLimit
from slmgate.checks.device.sampling import sample
from slmgate.config.device import DeviceSpec
from slmgate.config.policy import Policy
from slmgate.files.images import with_images
from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import Finding
from slmgate.records import SCORE, Example, Generation, Request, Run
from slmgate.results.decision import Level, Reason
from slmgate.results.device import ContextCheck
from slmgate.runs.model import Model
from slmgate.runs.running import run_examples
from slmgate.runs.scoring import Scoring
from slmgate.runs.tasks import Task

# It goes before the question, and is the same in every example, so a runtime computes it only once.
_PADDING = "(This line only fills space, and can be ignored.)\n"
_LINES_TO_COUNT_BY = 10
_BEYOND = 1.5
# A template or tokenizer of the server's own may shorten a prompt a little.
_CUT_BELOW = 0.9


class _Padder:
    """Counts tokens with the first model that reports a prompt's length."""

    def __init__(self, models: list[Model], task: Task, example: Example) -> None:
        self._task = task
        for model in models:
            self._model = model
            if (short := self._count(example, 1)) and (longer := self._count(example, 1 + _LINES_TO_COUNT_BY)):
                self.tokens_a_line = (longer - short) / _LINES_TO_COUNT_BY
                return
        self.tokens_a_line = 0

    def fill(self, example: Example, tokens: int) -> tuple[Example, int] | None:
        """The example padded up to the token limit, and its resulting number of tokens."""
        if not (least := self._count(example, 1)) or least > tokens:
            return None
        more = int((tokens - least) / self.tokens_a_line)
        return _padded(example, 1 + more), round(least + more * self.tokens_a_line)

    def _count(self, example: Example, lines: int) -> int | None:
        backend, request = self._model.backend, self._model.requests(self._task, [_padded(example, lines)])[0]
        return backend.render(with_images(request)).token_count if isinstance(backend, Renders) else None


def check_context(
    reference: Model, candidate: Model, task: Task, scoring: Scoring, policy: Policy, spec: DeviceSpec
) -> Evidence:
    advertised = candidate.backend.context_size() if isinstance(candidate.backend, Renders) else None
    if not (limit := spec.context or advertised):
        return untested(f"{candidate.name} does not report it. Set it with `device.context`", task.name)
    chosen = [example for _, example in sample([task], spec.context_examples)]
    padder = _Padder([candidate, reference], task, chosen[0])
    if padder.tokens_a_line <= 0:
        return untested("neither runtime reports a prompt's length", task.name)
    room = limit - min(candidate.prompting(task).decoding.max_tokens, limit // 4)
    if not (filled := [padded for example in chosen if (padded := padder.fill(example, room))]):
        return untested("the examples already fill it", task.name)
    examples, counts = [example for example, _ in filled], [count for _, count in filled]
    too_long = padder.fill(chosen[0], round(max(limit, advertised or 0) * _BEYOND)) or filled[0]
    (beyond,) = candidate.ask([_one_token(candidate.requests(task, [too_long[0]])[0])])
    new, old = (_run(model, task, scoring, examples) for model in (candidate, reference))
    cuts = _was_cut(beyond, too_long[1])
    check = ContextCheck(task=task.name, limit=limit, n=len(examples), prompt_tokens=max(counts), cuts_silently=cuts)
    reasons = list(_faults(check, new, counts, old))
    if any(_was_cut(outcome.generations[0], count) for outcome, count in zip(new.outcomes, counts, strict=True)):
        check = replace(check, cuts_silently=True)
    own_policy = replace(policy, critical=(SLICE,), metrics=(), floors={}, ranges={})
    return Evidence([Comparison(old, new, own_policy, "probe", whole=True)], [AtTheLimit(task.name, reasons), check])


def untested(why: str, task: str | None = None) -> Evidence:
    message = f"The context limit was not tested: {why}."
    return Evidence(facts=[Reason(level="note", rule="context", task=task, message=message)])


def _padded(example: Example, lines: int) -> Example:
    padding, turns = _PADDING * lines, example.input
    asked = padding + turns if isinstance(turns, str) else [*turns[:-1], prefixed(turns[-1], padding)]
    return replace(example, id=f"{example.id} (padded)", input=asked, slices=(SLICE,))


def _one_token(request: Request) -> Request:
    return replace(request, decoding=replace(request.decoding, max_tokens=1))


def _run(model: Model, task: Task, scoring: Scoring, examples: list[Example]) -> Run:
    """The outputs are stored. The run is not, because it would appear in the task's history."""
    once, ask = replace(model.prompting(task), repeats=1), partial(model.generate, purpose="context limit")
    outcomes = run_examples(model, once, task, scoring, examples, ask)
    model.close()
    return Run(id=model.name, model=model.name, task=task.name, outcomes=outcomes)


def _was_cut(answer: Generation, tokens: int) -> bool | None:
    """None if the reply does not report it."""
    if answer.finish_reason == "context_overflow":
        return False
    return answer.prompt_tokens < _CUT_BELOW * tokens if answer.prompt_tokens else None


def _faults(check: ContextCheck, new: Run, counts: list[int], old: Run) -> Iterator[Finding]:
    def reason(level: Level, message: str) -> Finding:
        return Finding(level, "context", message)

    answers = [outcome.generations[0] for outcome in new.outcomes]
    within = f"prompts of about {check.prompt_tokens:,} tokens, within its limit of {check.limit:,}"
    if cut := [answer for answer, count in zip(answers, counts, strict=True) if _was_cut(answer, count)]:
        yield reason("block", f"{new.model} silently cut {len(cut)} {within}, to {cut[0].prompt_tokens:,}.")
    elif check.cuts_silently:
        yield reason("warn", f"{new.model} silently cuts a prompt beyond its limit of {check.limit:,}, and answers.")
    elif check.cuts_silently is None:
        yield reason("note", f"{new.model} does not report what it did with a prompt beyond its limit.")
    if refused := sum(answer.finish_reason == "context_overflow" for answer in answers):
        yield reason("block", f"{new.model} refused {refused} {within}.")
    if any(outcome.generations[0].finish_reason == "context_overflow" for outcome in old.outcomes):
        yield reason(
            "warn", f"{old.model} has a smaller context, so there is nothing to compare with at {check.limit:,} tokens."
        )
    elif all(outcome.scores.get(SCORE) == 0 for outcome in (*old.outcomes, *new.outcomes)):
        advice = "If your prompts are shorter, test their length with `device.context`."
        yield reason("note", f"both models score 0 on all {within}, so a drop cannot be detected there. {advice}")
