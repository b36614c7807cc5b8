"""Which wrong answers a task's losses turned into."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from slmgate.records import Example, Outcome
from slmgate.scorers.text import as_text

_FEWEST = 3
_LEAST_SHARE = 0.1
_MOST_TOLD = 2
_MOST_GOLDS = 3
_LONGEST_LABEL = 60


def confusions(losses: Sequence[tuple[Outcome, Outcome]]) -> Iterator[str]:
    """The wrong labels that the candidate gives most often, with the golds that they replaced.

    Args:
        losses: The baseline's and the candidate's outcome for each example whose score fell.
    """
    golds: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for old, new in losses:
        wanted, before = _labels(new.example.expected), _labels(old.extracted)
        for field, given in _labels(new.extracted).items():
            if field in wanted and given not in (wanted[field], before.get(field)):
                golds[field, given][wanted[field]] += 1
    for (field, given), replaced in sorted(golds.items(), key=lambda item: -item[1].total())[:_MOST_TOLD]:
        if replaced.total() >= max(_FEWEST, _LEAST_SHARE * len(losses)):
            named = [gold for gold, _ in replaced.most_common(_MOST_GOLDS)]
            others = len(replaced) - len(named)
            *first, last = named + [f"{others:,} more"] * (others > 0)
            listed = f"{', '.join(first)} or {last}" if first else last
            said = f"{given} as {field}" if field else given
            yield f"{replaced.total():,} of {len(losses):,} losses now say {said}, and had the gold {listed}."


def gold_tags(example: Example) -> list[str]:
    """The labels of an example's gold, in words that follow "N losses have"."""
    return [f"the {field or 'gold'} {label}" for field, label in _labels(example.expected).items()]


def _labels(value: Any, path: str = "") -> dict[str, str]:
    """The short texts of an answer by their path: the answer itself, its fields, or the name of its one call."""
    if isinstance(value, list) and len(value) == 1:
        return _labels(value[0], path)
    if isinstance(value, dict):
        inner = (_labels(part, f"{path}.{key}".lstrip(".")) for key, part in value.items())
        return {field: label for labels in inner for field, label in labels.items()}
    if isinstance(value, str | int) and 0 < len(label := " ".join(as_text(value).split())) <= _LONGEST_LABEL:
        return {path: label}
    return {}
