"""Which labels a model gives for which."""

from collections import Counter
from collections.abc import Sequence

from slmgate.records import Outcome
from slmgate.scorers.text import as_text, normalized

OTHER = "(other)"
MAX_LABELS = 200
MAX_LABEL_CHARACTERS = 80


def confusion(outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]] | None:
    """Counts by expected label, then by given label. None unless the answers are a few recurring labels."""
    scored = [outcome for outcome in outcomes if outcome.scores]
    if {type(outcome.extracted) for outcome in scored} - {type(None)} != {str}:
        return None
    if not all(isinstance(outcome.example.expected, str | int) for outcome in scored):
        return None
    pairs = Counter((as_text(outcome.example.expected).strip(), outcome.extracted) for outcome in scored)
    labels = sorted({expected for expected, _ in pairs})
    if not 2 <= len(labels) <= min(MAX_LABELS, len(scored) / 2) or max(map(len, labels)) > MAX_LABEL_CHARACTERS:
        return None
    by_form = {normalized(label): label for label in labels}
    table: dict[str, Counter[str]] = {label: Counter() for label in labels}
    for (expected, given), count in pairs.items():
        label = given if given in table else by_form.get(normalized(given or ""), OTHER)
        # The right label in a spelling that the scorer refused must not land on the diagonal.
        table[expected][OTHER if label == expected != given else label] += count
    return {label: dict(row.most_common()) for label, row in table.items()}
