"""What differs between the two sides: the examples' scores, and the manifests."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from slmgate.gating.comparison import Comparison
from slmgate.records import SCORE, Outcome
from slmgate.results.decision import Change, Difference, SideAnswer
from slmgate.runs.episodes.transcripts import first_difference, steps_of, transcript

_NOT_INPUTS = ("model.attempt", "selection.")
_LONGEST_LABEL = 60


def changes(comparison: Comparison) -> tuple[list[Change], int]:
    """The examples on which a metric moved, and how many more are held out.

    Lost scores come first, those of critical slices before the others; then gained scores; then moved details.
    """
    moved: dict[int, dict[str, float]] = defaultdict(dict)
    for metric, column in comparison.columns.items():
        deltas = np.nan_to_num(column.gains()) * column.sign
        for place, delta in zip(np.flatnonzero(deltas).tolist(), deltas[deltas != 0].tolist(), strict=True):
            moved[place][metric] = delta
    shown = [place for place in moved if comparison.is_quotable(place)]
    score = comparison.columns[SCORE]
    before, after, gains = score.baseline.tolist(), score.candidate.tolist(), np.nan_to_num(score.gains()).tolist()
    critical = set(filter(comparison.policy.is_critical, comparison.slices))
    signs = {metric: column.sign for metric, column in comparison.columns.items()}

    def change(place: int) -> Change:
        old, new = comparison.outcomes[place]
        example = new.example if new.example.input else old.example
        return Change(
            task=comparison.task,
            id=example.id,
            baseline=_answer(old, before[place], new),
            candidate=_answer(new, after[place], old),
            worse=(gains[place] or sum(signs[metric] * delta for metric, delta in moved[place].items())) < 0,
            input=example.input or None,
            expected=example.expected,
            slices=tuple(dict.fromkeys(new.example.slices + old.example.slices)),
            metrics=moved[place],
            heldout="heldout" in (old.example.split, new.example.split),
            classes=_classes(old, new),
        )

    found = sorted(
        map(change, shown), key=lambda c: (SCORE not in c.metrics, not c.worse, critical.isdisjoint(c.slices))
    )
    return found, len(moved) - len(shown)


def _classes(old: Outcome, new: Outcome) -> tuple[str, ...]:
    moved: set[str] = set()
    for scorer in old.counts.keys() | new.counts.keys():
        before, after = old.counts.get(scorer, {}), new.counts.get(scorer, {})
        moved |= {key.partition(".")[2] for key in before | after if before.get(key) != after.get(key)}
    gold = new.example.expected
    is_label = isinstance(gold, str | int) and len(str(gold)) <= _LONGEST_LABEL
    return tuple(sorted(moved - {""})) or ((str(gold),) if is_label else ())


def _answer(outcome: Outcome, score: float, other: Outcome) -> SideAnswer:
    """An episode is shown from the first step at which it differs from the other side's."""
    steps = steps_of(outcome)
    shown = outcome.generations[-1 if steps else 0] if outcome.generations else None
    output = transcript(steps, first_difference(steps, steps_of(other)) or 0) if steps else outcome.output
    if shown and shown.tool_calls and not output:
        output = msgspec.json.encode(shown.tool_calls).decode()
    return SideAnswer(
        output=output,
        score=score if score == score else None,
        reason=outcome.reason,
        finish_reason=shown.finish_reason if shown else None,
    )


def differences(comparisons: Sequence[Comparison]) -> list[Difference]:
    """Each input in which the manifests differ. A difference that is the same in every task is listed once."""
    pinned = [
        comparison
        for comparison in comparisons
        if comparison.baseline.manifest and comparison.candidate.manifest and comparison.role in ("task", "smoke")
    ]
    by_task = {
        comparison.task: list(
            _differing("", *(msgspec.to_builtins(run.manifest) for run in (comparison.baseline, comparison.candidate)))
        )
        for comparison in pinned
    }
    common = [item for item in next(iter(by_task.values()), []) if all(item in own for own in by_task.values())]
    placed: list[tuple[str | None, tuple[str, Any, Any]]] = [(None, item) for item in common]
    placed += [(task, item) for task, own in by_task.items() for item in own if item not in common]
    return [Difference(key=key, baseline=old, candidate=new, task=task) for task, (key, old, new) in placed]


def _differing(key: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if old == new or key.startswith(_NOT_INPUTS):
        return
    if isinstance(old, dict) and isinstance(new, dict) and not key.endswith(("schema", "tensor_types")):
        for name in old | new:
            yield from _differing(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    else:
        yield key, old, new
