"""The confusion matrix of expected and given labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from slmgate.records import Outcome
from slmgate.scorers.text import normalized, spellings

OTHER = "(other)"
MAX_LABELS = 200
MAX_LABEL_CHARACTERS = 80


def recurring_labels(golds: Sequence[Any], *, in_a_sample: bool = False) -> list[str] | None:
    """The golds as text, if they are a few labels that recur. In a sample of a dataset, few of them may recur."""
    if not all(isinstance(gold, str | int | float) for gold in golds):
        return None
    labels = [spellings(gold)[0] for gold in golds]
    are_few = 2 <= len(set(labels)) <= min(MAX_LABELS, len(labels) if in_a_sample else len(labels) / 2)
    return labels if are_few and max(map(len, labels)) <= MAX_LABEL_CHARACTERS else None


def confusion(outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]] | None:
    """Counts by expected label, then by given label. None unless the answers are a few recurring labels."""
    scored = [outcome for outcome in outcomes if outcome.scores]
    if {type(outcome.extracted) for outcome in scored} - {type(None)} != {str}:
        return None
    if (golds := recurring_labels([outcome.example.expected for outcome in scored])) is None:
        return None
    pairs = Counter(zip(golds, (outcome.extracted for outcome in scored), strict=True))
    labels = sorted(set(golds))
    by_form = {normalized(label): label for label in labels}
    table: dict[str, Counter[str]] = {label: Counter() for label in labels}
    for (expected, given), count in pairs.items():
        label = given if given in table else by_form.get(normalized(given or ""), OTHER)
        # The right label in a spelling that the scorer refused must not land on the diagonal.
        table[expected][OTHER if label == expected != given else label] += count
    return {label: dict(row.most_common()) for label, row in table.items()}
