"""The reports on several builds of one model: a trace along its exports, and a sweep of its quantizations."""

from collections import defaultdict
from collections.abc import Iterator

from slmgate.records import as_text
from slmgate.report import measures, wording
from slmgate.report.decision import by_cause, checklist, finding_items, forest
from slmgate.report.document import Document, Item, Items, Line, Section, Sized, SizePlot, Table
from slmgate.report.selection import leads
from slmgate.report.wording import QUOTE, percent, shorten
from slmgate.results.device import Resources
from slmgate.results.sweep import Rung, Sweep
from slmgate.results.trace import Cause, Fixed, Stage, Trace

TONES = {
    "start": "note",
    "sound": "pass",
    "changed": "warn",
    "harm": "block",
    "cumulative": "block",
    "inconclusive": "inconclusive",
}


def trace_document(trace: Trace) -> Document:
    """The report of a `trace`. It quotes no finding of the gate, since those speak of a baseline."""
    causes = [cause for stage in trace.stages if stage.name == trace.first_bad for cause in stage.causes]
    answers = []
    for one in trace.changed:
        before, after = wording.shorten_both(one.before, one.after, QUOTE)
        quotes = {"input": shorten(wording.without_middle(wording.asked(one.input), QUOTE - 10), QUOTE)}
        quotes |= {} if one.expected is None else {"gold": shorten(as_text(one.expected), QUOTE)}
        quotes |= {"before": before, "after": after}
        answers.append(Item("changed", f"{one.task}  {one.id}", "warn", quotes=list(quotes.items())))
    others = [
        Item(shorten(stage.name, 30), cause.message, TONES[stage.status], cause.kind)
        for stage in trace.stages
        for cause in stage.causes
        if not (cause.message in trace.summary or (cause in causes and (cause.before or cause.after)))
    ]
    untested = [one for one in trace.requirements if not (one.tested or one.is_settled)]
    return Document(
        ruling=trace.outcome,
        tone=TONES[trace.outcome],
        headline=trace.summary,
        summary=[
            *(_cause(one, trace.summary) for one in causes if one.before or one.after),
            *_told(trace),
        ],
        sections=[
            *([_mended(trace.fixed)] if trace.fixed else []),
            Section("warnings", "Warnings", [Items([Item("warn", w.message, "warn", w.kind) for w in trace.warnings])]),
            Section("causes", "Other causes", [Items(others)]),
            Section("stages", "Stages", [_chain(trace)], "each against the one before"),
            checklist(untested, has_findings=True),
            Section("answers", "Changed answers", [Items(answers)]),
            Section("scores", "First to last", [forest(trace.rows, trace.reasons, 4)], "in percent; changes in points"),
        ],
        closing=Document(fixed.outcome, TONES[fixed.outcome], fixed.summary) if (fixed := trace.fixed) else None,
    )


def _cause(cause: Cause, summary: str) -> Item:
    places = {"before": cause.before, "after": cause.after}
    quotes = [(side, shorten(text, 2 * QUOTE)) for side, text in places.items() if text]
    return Item(
        "cause", "Here they differ:" if cause.message in summary else cause.message, "block", cause.kind, quotes
    )


def _told(told: Trace | Fixed) -> Iterator[Item]:
    yield from (Item("found", line) for line in told.evidence)
    yield from (Item("note", note) for note in told.notes)
    yield from (Item("next", step, "next") for step in told.next)


def _mended(fixed: Fixed) -> Section:
    outcome = Item(fixed.outcome, fixed.summary, TONES[fixed.outcome])
    items = [outcome, *(Item("fix", change) for change in fixed.changes), *_told(fixed)]
    return Section("fixed", "The mended copy", [Items(items)], fixed.path)


def _chain(trace: Trace) -> Table:
    names = wording.told_apart((stage.name for stage in trace.stages), 28)

    def line(stage: Stage) -> Line:
        # A stage that does harm shows the task that it broke, and the others the one that broke first.
        task = (stage.task if stage.status == "harm" else trace.task) or ""
        change = next((wording.points(row.delta) for row in stage.rows if row.task == task and leads(row)), "")
        same, floor = (one.rate if one else None for one in (stage.agreement, stage.noise_floor))
        kept, score, same_share, floor_share = (
            "" if share is None else percent(share) for share in (stage.kept, stage.scores.get(task), same, floor)
        )
        result = ", ".join([stage.status, *(one.kind for one in stage.causes)])
        cells = [names[stage.name], stage.kind, task, kept, score, change, same_share, floor_share, result]
        return Line(cells, TONES[stage.status])

    numbers = ["kept %", "score %", "change", "same %", "noise floor %"]
    return Table(list(map(line, trace.stages)), ["stage", "kind", "task", *numbers, "result"], numbers).filled()


def sweep_document(sweep: Sweep) -> Document:
    """The report of a `sweep`."""
    numbers = ["MB", "bits", "tokens/s", "memory, MB", "same %"]
    builds = [Line([sweep.reference, *_sizes(sweep.reference_resources), "", ""])]
    points = defaultdict(list)
    for rung in sweep.rungs:
        name = f"{rung.quantization} (remedy)" if rung.remedy_for else rung.quantization
        builds.append(Line([name, *_sizes(rung.resources), percent(rung.agreement), rung.decision], rung.decision))
        for row in rung.rows:
            if leads(row) and row.lo is not None and rung.resources.file_bytes:
                points[row.task].append(Sized(rung.quantization, rung.resources.file_bytes / 1e6, row))
    sections = [
        Section("builds", "Builds", [Table(builds, ["build", *numbers, "decision"], numbers)]),
        Section("sizes", "Size against quality", [SizePlot(own, title=task) for task, own in points.items()]),
        *map(_rung, sweep.rungs),
    ]
    sides = [Item("checkpoint", sweep.checkpoint), Item("reference", sweep.reference)]
    chosen = next((rung for rung in sweep.rungs if rung.quantization == sweep.smallest), None)
    if chosen is None:
        return Document("block", "block", "No build passes.", sides, (), sections)
    proof = "Every critical row rules out a drop beyond the tolerance."
    doubt = "Not enough: a critical row has too few examples to rule out a drop beyond the tolerance."
    summary = [Item("proved", f"{proof if sweep.proven else doubt} {_confirmation(chosen)}"), Item("file", chosen.path)]
    headline = (
        f"The smallest that passes is {chosen.quantization}, at {measures.megabytes(chosen.resources.file_bytes)}."
    )
    return Document("pass", "pass" if sweep.proven else "warn", headline, sides, summary, sections)


def _sizes(resources: Resources) -> list[str]:
    file, memory = (size and size / 1e6 for size in (resources.file_bytes, resources.peak_memory_bytes))
    figures = (
        (file, ",.0f"),
        (resources.bits_per_weight, ".2f"),
        (resources.decode_tokens_per_second, ",.0f"),
        (memory, ",.0f"),
    )
    return ["-" if value is None else format(value, form) for value, form in figures]


def _rung(rung: Rung) -> Section:
    """The findings behind a build's decision. One that the held-out split overturned shows those of that split."""
    judged = rung.heldout if rung.heldout and not rung.passes else rung
    findings = Items(finding_items(by_cause(judged.reasons, judged.rows)), noun="finding", most=1)
    slices = forest([row for row in judged.rows if judged is not rung or not leads(row)], judged.reasons, 2)
    targets = [measures.side_by_side(rung.targets)] if len(rung.targets) > 1 else []
    aside = rung.path if judged is rung else f"on the held-out split; {rung.path}"
    return Section("", rung.quantization, [findings, slices, *targets], aside)


def _confirmation(chosen: Rung) -> str:
    if chosen.heldout is None:
        return "No separate held-out split confirms it. Picking one of several builds makes it look a little better."
    rows = filter(leads, chosen.heldout.rows)
    changes = [f"{row.task} {wording.points(row.delta)} points ({wording.interval(row)})" for row in rows]
    return "It also passes on the held-out split" + (f": {', '.join(changes)}." if changes else ".")
