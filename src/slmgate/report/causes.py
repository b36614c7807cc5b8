"""One reason for each cause. The JSON keeps a reason for every row."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from slmgate.records import OVERALL, SCORE
from slmgate.report import selection, wording
from slmgate.results.decision import Reason, Row

_DROP_RULES = ("critical-regression", "collapse", "slice-regression", "regression")
_MOST_NAMED = 4


def by_cause(reasons: Sequence[Reason], rows: Sequence[Row]) -> list[Reason]:
    """Merges each reason into a broader, equally serious one about the same drop. `reasons` come most serious first.

    A slice that fell further than its task did keeps its own reason.
    """
    row_of = {selection.key(row): row for row in rows}
    # A reason that is waived, or carried over from an earlier decision, says more than that its row fell.
    plain = [reason for reason in reasons if reason.rule in _DROP_RULES and not (reason.waiver or reason.standing)]
    drops = {selection.key(reason): reason for reason in reversed(plain) if selection.key(reason) in row_of}

    def cause(reason: Reason) -> Reason:
        if drops.get(selection.key(reason)) is reason:
            row = row_of[selection.key(reason)]
            for broader in _same_drop(row, row_of):
                if (found := drops.get(selection.key(broader))) and selection.is_as_grave(found, reason):
                    return cause(found)
        return reason

    echoes = defaultdict(list)
    for reason in reasons:
        if (found := cause(reason)) is not reason:
            echoes[found].append(wording.row_name(row_of[selection.key(reason)]))
    return [_with_echoes(reason, echoes[reason]) for reason in reasons if cause(reason) is reason]


def notable(reasons: Sequence[Reason], limit: int) -> list[Reason]:
    """At most `limit` reasons, with a cap per rule so that one rule with many rows does not hide the others."""
    seen: Counter[str] = Counter()
    kept = []
    for reason in reasons:
        seen[reason.rule] += 1
        if seen[reason.rule] <= (limit // 2 if reason.level == reasons[0].level else limit // 5):
            kept.append(reason)
    return kept[:limit]


def _same_drop(row: Row, row_of: dict[selection.RowKey, Row]) -> Iterator[Row]:
    """The broader rows that account for this one: its task's overall row, or the score that its metric is part of."""
    overall, score = row_of.get((row.task, row.metric, OVERALL)), row_of.get((row.task, SCORE, row.slice))
    if overall and overall is not row and _fell_alike(row, overall):
        yield overall
    if score and score is not row and row.worse == score.worse:
        yield score


def _fell_alike(row: Row, overall: Row) -> bool:
    """Whether the slice's interval reaches the task's drop, and the rest of the task fell at least half as far."""
    if row.lo is None or row.hi is None:
        return False
    least_loss, task_loss = row.lo if row.lower_is_better else -row.hi, selection.loss(overall)
    lost_elsewhere = task_loss * overall.n - selection.loss(row) * row.n
    return least_loss <= task_loss and lost_elsewhere >= task_loss / 2 * (overall.n - row.n)


def _with_echoes(reason: Reason, names: list[str]) -> Reason:
    if not names:
        return reason
    rest = f" and {wording.count(len(names) - _MOST_NAMED, 'more row')}" if names[_MOST_NAMED:] else ""
    return replace(reason, message=f"{reason.message} The same drop shows in {', '.join(names[:_MOST_NAMED])}{rest}.")
