"""How often two builds give identical outputs, and how often one build agrees with itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec
from rapidfuzz.distance import Prefix

from slmgate.checks.device.sampling import sample
from slmgate.data.variants import counted_in
from slmgate.gating.comparison import Comparison
from slmgate.gating.groups import find_group
from slmgate.heldout import is_hidden
from slmgate.records import OVERALL, Generation, Outcome
from slmgate.results.decision import Explanation
from slmgate.results.device import Agreement, FirstDifference
from slmgate.runs.episodes.transcripts import steps_of, transcript
from slmgate.runs.model import Model
from slmgate.runs.sources import takes_option
from slmgate.runs.stored_model import StoredModel
from slmgate.runs.tasks import Task
from slmgate.stats.intervals import wilson

_FIELD = "field."
_SHARED_CHARACTERS, _OWN_CHARACTERS = 40, 60
_ANOTHER_CONCURRENCY = 4
_ABSENT = object()


def is_greedy(pair: Comparison) -> bool:
    return all(
        run.manifest and not run.manifest.prompting.decoding.temperature for run in (pair.baseline, pair.candidate)
    )


def agreement(pair: Comparison) -> Iterator[Agreement]:
    """Whole outputs and each field, in every slice."""
    same: dict[tuple[str | None, str], list[bool]] = defaultdict(list)
    for old, new in _answered(pair):
        identical = _output(old) == _output(new)
        fields = [name.removeprefix(_FIELD) for name in old.scores if name.startswith(_FIELD)]
        verdicts = {None: identical} | {field: identical or _same_field(old, new, field) for field in fields}
        for field, verdict in verdicts.items():
            for name in counted_in(old.example):
                same[field, name].append(verdict)
    for field, name in sorted(same, key=lambda key: (key[0] or "", key[1] != OVERALL, key[1])):
        yield _rate(pair.task, name, field, same[field, name])


def first_differences(pair: Comparison) -> Iterator[FirstDifference]:
    for old, new in _shown(pair):
        first, second = _output(old), _output(new)
        if first != second:
            at = Prefix.similarity(first, second)
            yield FirstDifference(
                task=pair.task,
                id=old.example.id,
                position=at,
                shared=first[max(at - _SHARED_CHARACTERS, 0) : at],
                baseline=first[at : at + _OWN_CHARACTERS],
                candidate=second[at : at + _OWN_CHARACTERS],
            )


def gathering(pair: Comparison) -> Iterator[Explanation]:
    """The untagged group in which the outputs differ most, if there is one."""
    shown = _shown(pair)
    differs = [_output(old) != _output(new) for old, new in shown]
    if group := find_group([old.example for old, _ in shown], differs):
        within = f" in {group.within}" if group.within else ""
        message = (
            f"{group.lost:,} of {group.total_lost:,} outputs that differ{within} have {group.description}, against "
            f"{group.size - group.lost:,} of the {group.total - group.total_lost:,} that agree."
        )
        yield Explanation(task=pair.task, kind="disagreement", message=message)


def noise_floor(model: Model, tasks: Sequence[Task], size: int) -> Agreement | None:
    """Compares the model's stored outputs with new ones, generated with different batching if the backend batches."""
    if isinstance(model, StoredModel) or model.traits.replays:
        return None
    drawn = sample(tasks, size)
    batched = takes_option(model.spec, model.place, "concurrency")
    alone = model.spec.options.get("concurrency") == 1 and model.identity.settings.get("slots", 1) == 1
    same = []
    with closing(model.with_options(concurrency=_ANOTHER_CONCURRENCY if alone else 1) if batched else model) as again:
        for task in dict.fromkeys(task for task, _ in drawn):
            requests = model.requests(task, [example for own, example in drawn if own is task])
            lacking = list(model.unanswered(requests).values())
            requests = [request for request in requests if request not in lacking]
            pairs = zip(model.generate(requests), again.ask(requests, purpose="noise floor"), strict=True)
            same += [said(stored) == said(fresh) for stored, fresh in pairs if not fresh.failed]
    return _rate(", ".join(dict.fromkeys(task.name for task, _ in drawn)), OVERALL, None, same) if same else None


def _answered(pair: Comparison) -> list[tuple[Outcome, Outcome]]:
    return [both for both in pair.outcomes if all(o.generations and not o.generations[0].failed for o in both)]


def _shown(pair: Comparison) -> list[tuple[Outcome, Outcome]]:
    return [(old, new) for old, new in _answered(pair) if not is_hidden(old.example, new.example)]


def _output(outcome: Outcome) -> str:
    return transcript(steps) if (steps := steps_of(outcome)) else said(outcome.generations[0])


def said(generation: Generation) -> str:
    """Some servers strip the white space around an answer, which is not a difference between the models."""
    calls = msgspec.json.encode(generation.tool_calls).decode() if generation.tool_calls else ""
    return generation.text.strip() + calls


def _same_field(old: Outcome, new: Outcome, path: str) -> bool:
    """Two different outputs that both lack the field do not agree on it."""
    first, second = _at(old.extracted, path), _at(new.extracted, path)
    return first is not _ABSENT and first == second and isinstance(first, bool) == isinstance(second, bool)


def _at(value: Any, path: str) -> Any:
    if not isinstance(value, dict):
        return _ABSENT
    key, _, rest = path.partition(".")
    return value[path] if path in value else _at(value.get(key), rest)


def _rate(task: str, slice: str, field: str | None, same: Sequence[bool]) -> Agreement:
    lo, hi = wilson(sum(same), len(same))
    return Agreement(task=task, slice=slice, field=field, n=len(same), rate=sum(same) / len(same), lo=lo, hi=hi)
