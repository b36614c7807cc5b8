"""The words and number formats that every report shares."""

import math
import re
from pathlib import PurePath

from slmgate.gating.wording import count as count
from slmgate.records import OVERALL, SCORE, as_text
from slmgate.report.selection import has_fallen, key, leads, loss, standing
from slmgate.results.decision import Answer, Change, Decision, Difference, Row, Side
from slmgate.results.waiver import Waiver

# Control characters except tab and newline, bidirectional marks, and characters that XML forbids.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LEAD_IN = 20

VERDICTS = {
    "underpowered": "underpowered",
    "improved": "improved",
    "regressed": "regressed",
    "small-slice-drop": "small-slice drop",
    "minor-regression": "minor drop",
    "possible-regression": "possible drop",
    "thin-evidence": "thin evidence",
    "no-significant-change": "no clear change",
}
_STOPS = {None: "", "smoke": " (stopped at the smoke test)", "early": " (stopped early)"}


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


def names(decision: Decision) -> tuple[str, str]:
    """What to call the baseline and the candidate. Files get the shortest path that distinguishes them."""
    old, new = decision.baseline, decision.candidate
    if old.model == new.model:
        return f"the promoted {shorten(old.model, 200)}", shorten(new.model, 200)

    def ending(side: Side, parts: int) -> str:
        is_file = not side.manifests or PurePath(side.model).is_absolute()
        return str(PurePath(*PurePath(side.model).parts[-parts:])) if is_file else side.model

    depths = range(1, max(len(PurePath(side.model).parts) for side in (old, new)) + 1)
    endings = ((ending(old, parts), ending(new, parts)) for parts in depths)
    baseline, candidate = next((both for both in endings if both[0] != both[1]), (old.model, new.model))
    return shorten(baseline, 200), shorten(candidate, 200)


def headline(decision: Decision) -> str:
    """The decision, and what it proved. Only a proof lets it say that the candidate may replace the baseline."""
    baseline, candidate = names(decision)
    if decision.decision == "block":
        ruling = f"{candidate} may not replace {baseline}"
    elif decision.decision == "inconclusive":
        ruling = f"The evidence does not show whether {candidate} may replace {baseline}"
    elif any(reason.waiver for reason in decision.reasons):
        ruling = f"{candidate} passes against {baseline} only by waiver"
    elif decision.proven:
        ruling = f"{candidate} may replace {baseline}" + ", with warnings" * (decision.decision == "warn")
    elif any(has_fallen(row) for row in decision.rows if row.critical or row.metric == SCORE):
        ruling = f"{candidate} is not blocked, though it scores below {baseline} in places"
    else:
        ruling = f"{candidate} is not shown to be worse than {baseline}"
    return "; ".join(filter(None, [ruling, _proof(decision)])) + _STOPS[decision.stopped]


def _proof(decision: Decision) -> str | None:
    """For a block, the largest drop that blocks. Otherwise the largest that the critical rows leave open."""
    if decision.decision == "block":
        blocks = {key(reason) for reason in decision.reasons if reason.level == "block" and not reason.standing}
        rows = [row for row in decision.rows if key(row) in blocks and has_fallen(row)]
        if not rows:
            return None
        worst = max(rows, key=lambda row: (leads(row), loss(row)))
        name = worst.task if leads(worst) else row_name(worst)
        return f"it is {percent(loss(worst))} points worse on {shorten(name, 60)}"
    if decision.open_drop is None:
        return "no drop is ruled out"
    drop = upper_bound(decision.open_drop)
    if not decision.proven:
        return f"a drop of up to {drop} remains possible"
    return f"a drop of more than {drop} is ruled out" if decision.open_drop else "a drop is ruled out"


def waiver(accepted: Waiver) -> str:
    """What was accepted, by whom and why."""
    place = ", ".join(filter(None, [accepted.task, accepted.metric, accepted.slice]))
    finding = f"The {accepted.rule} block" + (f" ({place})" if place else "")
    return f"{finding} was accepted on {accepted.time[:10]} by {accepted.by}: {accepted.reason}"


def verdict(row: Row) -> str:
    return VERDICTS[standing(row)] + (" (marginal)" if row.marginal else "")


def row_name(row: Row) -> str:
    if row.metric == SCORE:
        return row.slice
    return row.metric if row.slice == OVERALL else f"{row.metric} in {row.slice}"


def sides(decision: Decision) -> dict[str, Side]:
    return {"baseline": decision.baseline, "candidate": decision.candidate}


def weights(side: Side) -> str:
    """The verification status of a side's weights. Every status except verified is marked."""
    digest = (side.weights_sha256 or "")[:12]
    if side.pinned == "verified":
        return f"verified {digest}".strip()
    return f"NOT VERIFIED: {side.pinned or 'no manifest'} {digest}".strip()


def output(answer: Answer) -> str:
    """Nothing for a side that has only scores."""
    return "" if answer.output is None else answer.output or "(empty)"


def score(answer: Answer) -> str:
    return "none" if answer.score is None else f"{answer.score:.3g}"


def remark(answer: Answer) -> str:
    """Why an answer has its score."""
    ending = {"length": "cut off at the token limit", "context_overflow": "the prompt overflows the context"}
    return "; ".join(filter(None, [answer.reason, ending.get(answer.finish_reason or "")]))


def question(change: Change) -> str:
    if isinstance(change.input, list):
        return "\n".join(f"{turn.get('role')}: {as_text(turn.get('content'))}" for turn in change.input)
    return change.input or ""


def change_lines(change: Change, length: int) -> dict[str, str]:
    """A changed example in a few labelled lines."""
    lines = {"input": without_middle(question(change), length - length // 8), "expected": change.expected}
    if change.baseline.output is None and change.candidate.output is None:
        lines["score"] = f"{score(change.baseline)} to {score(change.candidate)}"
    else:
        lines["baseline"], lines["candidate"] = shorten_both(output(change.baseline), output(change.candidate), length)
    lines["why"] = remark(change.candidate if change.worse else change.baseline)
    return {label: shorten(value, length) for label, value in lines.items() if value not in (None, "")}


def difference_name(difference: Difference) -> str:
    return f"{difference.key} ({difference.task})" if difference.task else difference.key


def difference_values(difference: Difference, length: int) -> tuple[str, str]:
    values = ["(none)" if value is None else value for value in (difference.baseline, difference.candidate)]
    if difference.key.endswith("sha256"):
        return shorten(values[0], 15), shorten(values[1], 15)
    return shorten_both(values[0], values[1], length)


def changed_counts(decision: Decision) -> list[str]:
    """Worse and better count the score as the overall rows do, with the held-out examples."""
    scored = [change.worse for change in decision.changed if change.baseline.score != change.candidate.score]
    overall = list(filter(leads, decision.rows))
    worse = max(sum(row.worse for row in overall), sum(scored))
    better = max(sum(row.better for row in overall), scored.count(False))
    others = {"in other metrics only": len(decision.changed) - len(scored), "held out": decision.heldout_changed}
    counts = {"worse": worse, "better": better} | {what: n for what, n in others.items() if n}
    return [f"{n:,} {what}" for what, n in counts.items()]


def changed_summary(decision: Decision) -> str:
    counts = changed_counts(decision)
    return f"{', '.join(counts[:-1])} ({counts[-1]} and not shown)" if decision.heldout_changed else ", ".join(counts)
