"""The words and number formats that every report shares."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from slmgate.files.images import content_text
from slmgate.records import OVERALL, SCORE, as_text
from slmgate.report.selection import shown_verdict
from slmgate.results.decision import Change, Decision, Row, Side, SideAnswer
from slmgate.results.waiver import Waiver
from slmgate.wording import count as count

# Control characters except tab and newline, bidirectional marks, and characters that XML forbids.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LEAD_IN = 20

VERDICTS = {
    "underpowered": "underpowered",
    "unknown": "not known",
    "improved": "improved",
    "regressed": "regressed",
    "small-slice-drop": "small-slice drop",
    "minor-regression": "minor drop",
    "possible-regression": "possible drop",
    "thin-evidence": "thin evidence",
    "no-significant-change": "no clear change",
}
QUOTE = 130
"""How much of an input or output a short report shows: two lines of a terminal."""


def visible(text: str) -> str:
    """Escapes the characters that a terminal or a browser would interpret."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def without_middle(text: str, length: int) -> str:
    """A prompt's question comes at its end, so a long one keeps both ends."""
    half = (length - 5) // 2
    return text if len(text) <= length else f"{text[:half]} ... {text[-half:]}"


def shorten(value: object, length: int) -> str:
    """A value on one line of at most `length` characters."""
    return cut(visible(as_text(value)[: length + 1]).replace("\n", "\\n").replace("\t", "\\t"), length)


def from_first_difference(first: str, second: str, length: int) -> tuple[str, str]:
    """Trims the shared prefix of two texts so that their first difference is within `length`."""
    from rapidfuzz.distance import Prefix

    start = Prefix.similarity(first, second) - _LEAD_IN
    if first == second or max(len(first), len(second)) <= length or start < max(length // 3, _LEAD_IN):
        return first, second
    return "..." + first[start:], "..." + second[start:]


def shorten_both(first: object, second: object, length: int) -> tuple[str, str]:
    """Two values on one line each, with their first difference in view."""
    texts = from_first_difference(as_text(first), as_text(second), length)
    return shorten(texts[0], length), shorten(texts[1], length)


def told_apart(names: Iterable[str], length: int) -> dict[str, str]:
    """Each of the `names` on one line. A long one keeps its end, or stays whole if another would read the same."""
    whole = {name: shorten(name, 2000) for name in names}
    ends = {name: text if len(text) <= length else "..." + text[3 - length :] for name, text in whole.items()}
    uses = Counter(ends.values())
    return {name: end if uses[end] == 1 else whole[name] for name, end in ends.items()}


def some(names: Sequence[str], most: int) -> str:
    """The first `most` of the `names`, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def minute(time: str | None) -> str:
    return (time or "")[:16].replace("T", " ")


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction * 100:z.1f}"


def points(change: float | None) -> str:
    return "-" if change is None else f"{change * 100:+.1f}" if round(change * 100, 1) else "0.0"


def upper_bound(drop: float) -> str:
    """A bound on a `drop`, in points. It is rounded up, so that it never claims more than was shown."""
    return f"{math.ceil(round(drop * 1000, 6)) / 10:g} points"


def interval(row: Row, between: str = " to ") -> str:
    return "-" if row.lo is None else f"{points(row.lo)}{between}{points(row.hi)}"


def p_value(p: float | None) -> str:
    return "-" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def figures(row: Row, between: str = " to ") -> list[str]:
    """A row's size, both scores, its change, its interval and McNemar's p."""
    scores = [percent(row.baseline), percent(row.candidate), points(row.delta)]
    return [f"{row.n:,}", *scores, interval(row, between), p_value(row.mcnemar_p)]


def waiver(accepted: Waiver) -> str:
    """What was accepted, by whom and why."""
    place = ", ".join(filter(None, [accepted.task, accepted.metric, accepted.slice]))
    finding = (
        f"The {accepted.rule} block" if accepted.state == "failed" else f"The open requirement {accepted.check}"
    ) + (f" ({place})" if place else "")
    return f"{finding} was accepted on {accepted.time[:10]} by {accepted.by}: {accepted.reason}"


def verdict(row: Row) -> str:
    return VERDICTS[shown_verdict(row)] + (" (marginal)" if row.marginal else "")


def row_name(row: Row) -> str:
    if row.metric == SCORE:
        return row.slice
    return row.metric if row.slice == OVERALL else f"{row.metric} in {row.slice}"


def sides(decision: Decision) -> dict[str, Side]:
    return {"baseline": decision.baseline, "candidate": decision.candidate}


def output(answer: SideAnswer) -> str:
    """Nothing for a side that has only scores."""
    return "" if answer.output is None else answer.output or "(empty)"


def score(answer: SideAnswer) -> str:
    return "none" if answer.score is None else f"{answer.score:.3g}"


def remark(answer: SideAnswer) -> str:
    """Why an answer has its score."""
    ending = {"length": "cut off at the token limit", "context_overflow": "the prompt overflows the context"}
    return "; ".join(filter(None, [answer.reason, ending.get(answer.finish_reason or "")]))


def asked(given: object) -> str:
    """An input as text. That of a conversation has a line for each turn."""
    if isinstance(given, list) and all(isinstance(turn, dict) for turn in given):
        return "\n".join(f"{turn.get('role')}: {content_text(turn)}" for turn in given)
    return "" if given is None else as_text(given)


def change_lines(change: Change, length: int) -> dict[str, str]:
    """A changed example in a few labelled lines."""
    lines = {"input": without_middle(asked(change.input), length - length // 8), "expected": change.expected}
    if change.baseline.output is None and change.candidate.output is None:
        lines["score"] = f"{score(change.baseline)} to {score(change.candidate)}"
    else:
        lines["baseline"], lines["candidate"] = shorten_both(output(change.baseline), output(change.candidate), length)
    lines["why"] = remark(change.candidate if change.worse else change.baseline)
    return {label: shorten(value, length) for label, value in lines.items() if value not in (None, "")}
