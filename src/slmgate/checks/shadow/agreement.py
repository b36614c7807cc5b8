"""Where and how two models differ, which takes no label."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from slmgate.checks.shadow.grading import GradedAnswer
from slmgate.checks.shadow.tally import Tally
from slmgate.data.examples import spelled
from slmgate.gating.groups import find_group
from slmgate.results.shadow import Differing, Transition
from slmgate.scorers.json_text import NoJsonError, find_json
from slmgate.scorers.judge.scorer import judged_text

_TRANSITIONS = 10
_WIDTH = 60


def by_slice(tally: Tally) -> list[Differing]:
    order, differs = tally.work.traffic.order, tally.visit.differs
    visited = {name: order[tally.visited(places)] for name, places in tally.work.traffic.slices.items()}
    return [Differing(name=name, n=len(rows), differ=int(differs[rows].sum())) for name, rows in visited.items()]


def by_field(tally: Tally) -> list[Differing]:
    """For JSON answers, the fields that differ, the most frequent first."""
    fields = Counter(field for old, new in _disagreements(tally) for field in _changed_fields(tally, old, new))
    n = len(tally.critical[0].inputs)
    return [Differing(name=name, n=n, differ=differ) for name, differ in fields.most_common()]


def transitions(tally: Tally) -> list[Transition]:
    """The most frequent changes of answer, or of a field in a JSON answer."""
    changes: Counter[tuple[str, ...]] = Counter()
    for old, new in _disagreements(tally):
        fields = _changed_fields(tally, old, new)
        changes.update([tuple(f"{name}: {value}" for value in both) for name, both in fields.items()])
        if not fields:
            changes[_short(old), _short(new)] += 1
    return [
        Transition(baseline=_clipped(old), candidate=_clipped(new), count=count)
        for (old, new), count in changes.most_common(_TRANSITIONS)
    ]


def untagged_group(tally: Tally) -> str | None:
    """The inputs in which the disagreements gather, if no slice names them."""
    numbers = sorted(set(tally.critical[0].inputs.tolist()))
    group = find_group([tally.work.task.examples[n] for n in numbers], tally.visit.differs[numbers].tolist())
    if group is None:
        return None
    return (
        f"{group.lost:,} of the {group.total_lost:,} disagreements{f' in {group.within}' * bool(group.within)} have "
        f"{group.description}, as do {group.size:,} of the {group.total:,} inputs."
    )


def _disagreements(tally: Tally) -> Iterator[tuple[GradedAnswer, GradedAnswer]]:
    inputs, visit = tally.critical[0].inputs, tally.visit
    return (visit.replies[number] for number in inputs[visit.differs[inputs]].tolist())


def _changed_fields(tally: Tally, old: GradedAnswer, new: GradedAnswer) -> dict[str, tuple[str, str]]:
    if tally.work.grader.gold_free and old.answer and new.answer:
        with suppress(NoJsonError):
            before, after = (dict(_leaves(find_json(answer.text).value)) for answer in (old.answer, new.answer))
            both = {path: (before.get(path, "(absent)"), after.get(path, "(absent)")) for path in before | after}
            return {path: values for path, values in both.items() if path and values[0] != values[1]}
    return {}


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    else:
        yield path, spelled(value)


def _short(reply: GradedAnswer) -> str:
    """What the scorer took from the answer if that is one word or number, so that its wordings count together."""
    if reply.answer is None or reply.form is None:
        return "(no answer)"
    text, form = judged_text(reply.answer), str(reply.form)
    return form if not isinstance(reply.form, tuple | bool) and len(form.split()) == 1 else text


def _clipped(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 1] + "…"
