"""Which wrong answers a task's losses turned into."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from slmgate.records import Example, Outcome, as_text

_FEWEST = 3
_LEAST_SHARE = 0.1
_MOST_TOLD = 2
_MOST_NAMED = 3
_LONGEST_LABEL = 60


def confusions(losses: Sequence[tuple[Outcome, Outcome]]) -> Iterator[str]:
    """The wrong labels that the candidate gives most often, with the golds that they replaced.

    Args:
        losses: The baseline's and the candidate's outcome for each example whose score fell.
    """
    golds: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    answers: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for old, new in losses:
        wanted, before = _labels(new.example.expected), _labels(old.extracted)
        for field, given in _labels(new.extracted).items():
            if field in wanted and given not in (wanted[field], before.get(field)):
                golds[field, given][wanted[field]] += 1
                answers[field, wanted[field]][given] += 1
    common = max(_FEWEST, _LEAST_SHARE * len(losses))
    by_answer, by_gold = (sorted(table.items(), key=lambda item: -item[1].total()) for table in (golds, answers))
    # A lost class may scatter over many answers, none of which stands out.
    if by_gold and by_gold[0][1].total() >= max(common, 1.5 * by_answer[0][1].total()):
        (field, gold), said = by_gold[0]
        share = f"{said.total():,} of {len(losses):,} losses"
        yield f"{share} had the gold {_as(gold, field)}, and now say {_listed(said)}."
    for (field, given), replaced in by_answer[:_MOST_TOLD]:
        if replaced.total() >= common:
            share = f"{replaced.total():,} of {len(losses):,} losses"
            yield f"{share} now say {_as(given, field)}, and had the gold {_listed(replaced)}."


def _as(label: str, field: str) -> str:
    return f"{label} as {field}" if field else label


def _listed(labels: Counter[str]) -> str:
    named = [label for label, _ in labels.most_common(_MOST_NAMED)]
    if others := len(labels) - len(named):
        named.append(f"{others:,} more")
    *first, last = named
    return f"{', '.join(first)} or {last}" if first else last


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
