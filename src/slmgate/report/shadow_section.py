"""What a shadow found and what it needs, in the words that every report shares."""

from collections.abc import Iterator

from slmgate.report.wording import count, percent
from slmgate.results.decision import Decision
from slmgate.results.shadow import Differing, Shadow

TITLE = "Where the answers differ"

_MOST_NAMED = 6
_AFTER_BLOCK = (
    "Read the inputs that got worse. If a label is wrong, give the right one with `--labels`. Otherwise fix the model "
    "and keep the losses with `--incidents DATASET`, or accept the drop with `slmgate waive`."
)


def shadow_lines(shadow: Shadow, local: bool = True) -> list[tuple[str, str]]:
    """Labelled lines. A report that is not `local` leaves out the paths of this machine."""
    has_labels = shadow.labelled or shadow.skipped or shadow.judged
    kept = [("kept in", f"{shadow.labels_file} (commit it)")] if local and has_labels else []
    return [(label, text) for label, text in _lines(shadow) if text] + kept


def shadow_step(decision: Decision) -> str | None:
    """What to do next, where that differs from a gate."""
    if (shadow := decision.shadow) is None:
        return None
    if decision.decision == "block":
        return _AFTER_BLOCK if any(change.worse for change in decision.changed) else None
    if shadow.state == "labels" and shadow.sheet:
        return (
            "In the sheet, fill in `right` (A, B, both, neither or skip) or type the gold in `expected`. "
            "Then run the same command again."
        )
    if shadow.state == "labels":
        return "Add `--sheet FILE.csv` for a blind sheet of the next disagreements, or label them in `slmgate view`."
    if shadow.state == "traffic":
        return "Run the same command on a longer log. The outputs and labels so far are kept."
    return None


def _lines(shadow: Shadow) -> Iterator[tuple[str, str]]:
    overall, *slices = shadow.slices
    yield "traffic", f"{shadow.visited:,} of {count(shadow.rows, 'row')} read, {count(shadow.inputs, 'input')} asked"
    if overall.n:
        agree = overall.n - overall.differ
        yield "agreement", f"{percent(agree / overall.n)}% ({agree:,} of {count(overall.n, 'row')})"
    yield "labels", _labels(shadow)
    yield "differ by slice", _shares(slices)
    yield "differ by field", _shares(shadow.fields)
    # A change seen once is not a pattern, and showing it would reveal who gave which answer on the sheet.
    for one in [one for one in shadow.transitions if one.count > 1][:_MOST_NAMED]:
        yield count(one.count, "time"), f"{one.baseline} -> {one.candidate}"
    yield "group", shadow.group or ""
    for floor in shadow.floors:
        rates = f"{percent(floor.baseline)}% -> {percent(floor.candidate)}%"
        yield floor.metric, f"{rates}, with a floor of {percent(floor.floor)}%"
    yield ("sheet", shadow.sheet) if shadow.sheet else ("label next", ", ".join(shadow.next))


def _labels(shadow: Shadow) -> str:
    parts = [f"{shadow.labelled:,} of {count(shadow.differ, 'disagreement')} labelled by a person"]
    parts += [f"{n:,} {what}" for what, n in {"by the judge": shadow.judged, "skipped": shadow.skipped}.items() if n]
    if shadow.state == "labels" and shadow.labels_left:
        parts.append(f"about {shadow.labels_left:,} more needed")
    return ", ".join(parts)


def _shares(parts: list[Differing]) -> str:
    """The highest shares of disagreement. One disagreement in a tiny slice does not come first."""
    ranked = sorted((part for part in parts if part.n), key=lambda part: -part.differ / (part.n + 10))
    named = [f"{part.name} {percent(part.differ / part.n)}% ({part.differ:,} of {part.n:,})" for part in ranked]
    rest = len(named) - _MOST_NAMED
    return ", ".join(named[:_MOST_NAMED]) + f", and {rest:,} more" * (rest > 0)
