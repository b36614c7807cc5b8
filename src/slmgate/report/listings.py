"""The results that are only ever printed in a terminal: runs, lists, datasets and plans."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from rich.text import Text

from slmgate.records import OVERALL, SCORE, Run, as_text, digest
from slmgate.report import wording
from slmgate.report.document import Item
from slmgate.report.terminal import STYLES, console, heading, plain, show_items, table
from slmgate.report.wording import count, minute, percent, shorten, shorten_both, upper_bound
from slmgate.results.build import Build
from slmgate.results.datasets import (
    Catalog,
    Diff,
    DrawnSample,
    Match,
    OverlapReport,
    Published,
    SliceSize,
    Summary,
    Verification,
    Version,
)
from slmgate.results.decision import Rank
from slmgate.results.history import Bisection, Fall, History, ListedRun, Point, QueryResult, RunList
from slmgate.results.judging import JudgeSample
from slmgate.results.ledger import LEDGER_FOLDER, DecisionList, Entry, Lock
from slmgate.results.plan import Plan, SlicePlan
from slmgate.results.runs import RunDetail, RunReport, RunSummary, ShownExample
from slmgate.results.waiver import Waiver
from slmgate.runs.review import preview_text

_MOST_SLICES = 25
_MOST_CONFUSIONS = 8
_MOST_EXAMPLES = 5
_MOST_CLASSES = 6
_NOTHING = "No stored run matches. `slmgate run` and `slmgate gate` store their runs."
_SHORT_ID = 8
_PLOT_HEIGHT = 8
_PLOT_MARGIN = 8
_LEAST_SPAN = 0.07
_MOST_QUERY_ROWS = 1000
_PROBE_STYLES = {"good": "green", "bad": "red", "unknown": "magenta"}
_MOST_IDS = 20
_MOST_EDITS = 30
_VALUE_LENGTH = 50
_TEXT_LENGTH = 100
_HEADERS = ("slice", "n", "churn", "detects", "misses", "to detect", "to rule out", "shadow")
_LONGEST_NAME = 50
_MOST_DISTINCTIONS = 3
_SAID_OTHERWISE = ("selection.n", "selection.ids_sha256", "model.attempt")


# Runs and builds


def show_runs(report: RunReport) -> None:
    for run in report.runs:
        _show_summary(run)
    for task, ranks in groupby(report.ranking, key=lambda rank: rank.task):
        _show_ranking(task, list(ranks))


def show_run(detail: RunDetail, whole: bool) -> None:
    """`whole` shows every example of the detail, uncut."""
    _show_summary(detail.run)
    heading("Manifest")
    manifest = table("input", "value")
    for key, value in _flat(msgspec.to_builtins(detail.run.manifest)):
        manifest.add_row(plain(key, "dim"), plain(wording.shorten(value, 100)))
    console.print(manifest)
    for example in detail.examples if whole else detail.examples[:_MOST_EXAMPLES]:
        _show_example(example, whole)
    if not whole and (more := len(detail.examples) - _MOST_EXAMPLES) > 0:
        console.print(plain(f"\n{more:,} more without a full score are in --html and `slmgate view`.", "dim"))


def show_build(build: Build) -> None:
    types = ", ".join(f"{count} {name}" for name, count in build.tensor_types.items())
    console.print(plain(build.path, "bold"), soft_wrap=True)
    console.print(plain(f"{build.size_bytes / 1e6:,.0f} MB, {build.bits_per_weight} bits per weight; tensors: {types}"))
    console.print(plain(f"from weights {build.recipe.source_sha256[:12]}, by {build.recipe.tools['quantizer']}", "dim"))


def _show_summary(run: RunSummary) -> None:
    counts = f", {run.generated:,} generated, {run.reused:,} reused" if run.generated or run.reused else ""
    heading(f"{run.model} on {run.task}", f"run {run.id}{counts}")
    slices = table("slice", "n", "score %", "95% interval", right=["n", "score %", "95% interval"])
    overall, *others = run.slices
    if len(others) > _MOST_SLICES:
        others = sorted(others, key=lambda row: row.score or 0)[:_MOST_SLICES]
    for row in (overall, *others):
        interval = "-" if row.lo is None else f"{wording.percent(row.lo)}..{wording.percent(row.hi)}"
        score = " to ".join(map(wording.percent, row.possible)) if row.possible else wording.percent(row.score)
        slices.add_row(plain(wording.shorten(row.slice, 60)), str(row.n), score, "-" if row.possible else interval)
    console.print(slices)
    for text, style in _remarks(run):
        console.print(plain(text, style))


def _remarks(run: RunSummary) -> Iterator[tuple[str, str]]:
    if len(run.slices) - 1 > _MOST_SLICES:
        yield f"The lowest {_MOST_SLICES} of {len(run.slices) - 1} slices; --json has all.", "dim"
    shown = {name: f"{name} {wording.percent(value)}" for name, value in run.metrics.items()}
    if details := [text for name, text in shown.items() if name not in (SCORE, *run.class_metrics)]:
        yield "Metrics: " + ", ".join(details), ""
    if lowest := sorted(run.class_metrics, key=run.metrics.__getitem__)[:_MOST_CLASSES]:
        rest = len(run.class_metrics) - len(lowest)
        yield (
            "Lowest by class: "
            + ", ".join(map(shown.__getitem__, lowest))
            + (f"; {rest:,} more in --json" if rest else ""),
            "",
        )
    if held := [f"{kind.kind} {kind.held:,} of {kind.n:,}" for kind in run.robustness]:
        yield "Right answers that hold in a variant: " + ", ".join(held), ""
    if run.failures:
        yield "Failures: " + ", ".join(f"{kind} ({count:,})" for kind, count in run.failures.items()), ""
    cells = [(n, gold, said) for gold, row in (run.confusion or {}).items() for said, n in row.items() if said != gold]
    for n, gold, said in sorted(cells, reverse=True)[:_MOST_CONFUSIONS]:
        yield f"  {n:,} expected {wording.shorten(gold, 40)}, got {wording.shorten(said, 40)}", "dim"
    if run.cut_off:
        yield f"Cut off at the token limit: {wording.count(run.cut_off, 'output')}.", "yellow"
    if run.ran_on:
        yield (
            f"{wording.count(run.ran_on, 'output')} ran on to a new question. A `stop` text can end them sooner.",
            "yellow",
        )
    if run.context_overflows:
        yield f"Too long for the context, and scored 0: {wording.count(run.context_overflows, 'prompt')}.", "yellow"
    if run.manifest and run.manifest.model.pinned != "verified":
        yield f"The weights are NOT VERIFIED: {run.manifest.model.pinned}.", "yellow"
    if run.errors:
        first = wording.shorten(run.first_error, 200)
        yield f"No score for {wording.count(run.errors, 'example')}, so the score is a range. The first: {first}", "red"


def _show_ranking(task: str, ranks: list[Rank]) -> None:
    heading(f"Ranking on {task}", "paired differences from the best model, in points")
    ranking = table(
        "#", "model", "score %", "diff", "95% interval", "verdict", right=["score %", "diff", "95% interval"]
    )
    for rank in ranks:
        cells = [str(rank.rank), plain(rank.model), wording.percent(rank.score)]
        if row := rank.against_best:
            cells += [
                wording.points(row.delta),
                wording.interval(row, ".."),
                plain(wording.verdict(row), STYLES[row.verdict]),
            ]
        ranking.add_row(*cells)  # type: ignore[arg-type]
    console.print(ranking)


def _show_example(example: ShownExample, whole: bool) -> None:
    heading(example.id, "  ".join(example.slices))
    lines = table("", "")
    lines.show_header = False
    for label in ("input", "expected", "output", "scores", "reason"):
        if (value := getattr(example, label)) is not None:
            lines.add_row(plain(label, "dim"), plain(as_text(value) if whole else wording.shorten(value, 200)))
    console.print(lines)


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and key.count(".") < 2 and not key.endswith("schema"):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}".lstrip("."))
    elif value not in (None, [], (), {}):
        yield key, value


# The store


def show_list(listed: RunList) -> None:
    if not listed.runs:
        console.print(plain(_NOTHING))
    names = wording.told_apart((run.model for run in listed.runs), _LONGEST_NAME)
    items = []
    for run, distinction in zip(listed.runs, distinctions(listed.runs), strict=True):
        unverified = " (NOT VERIFIED)" if run.manifest and run.manifest.model.pinned != "verified" else ""
        data = run.task if run.dataset == run.task else f"{run.task} ({run.dataset})"
        size = _size(run.n - run.errors, run.errors)
        score = f"{run.n:,} unscored" if run.score is None else f"{percent(run.score)}% of {size}"
        parts = [f"{names[run.model]}{unverified} on {data}: {score}", distinction]
        items.append(Item(f"{run.id[:_SHORT_ID]}  {minute(run.time)}", "; ".join(filter(None, parts))))
    show_items(items)


def distinctions(runs: Sequence[Run | ListedRun]) -> list[str]:
    """For each of the `runs`, the inputs in which it differs from the others of the same model and task."""
    twins: dict[tuple[str, str], list[int]] = defaultdict(list)
    for place, run in enumerate(runs):
        twins[run.model, run.task].append(place)
    said = [""] * len(runs)
    for places in (places for places in twins.values() if len(places) > 1):
        inputs = [
            {key: as_text(value) for key, value in _flat(msgspec.to_builtins(runs[at].manifest))} for at in places
        ]
        keys = dict.fromkeys(key for own in inputs for key in own if key not in _SAID_OTHERWISE)
        varying = [key for key in keys if len({own.get(key) for own in inputs}) > 1][:_MOST_DISTINCTIONS]
        for place, own in zip(places, inputs, strict=True):
            said[place] = ", ".join(_input(key, own.get(key, "none")) for key in varying)
    return said


def _input(key: str, value: str) -> str:
    """A hash stands for a text that is too long to tell apart at a glance."""
    name = key.rpartition(".")[2]
    if name.endswith("_sha256"):
        return f"{name.removesuffix('_sha256')} {value[:_SHORT_ID]}"
    return f"{name} {shorten(value, 40) if len(value) <= 40 else digest(value)[:_SHORT_ID]}"


def show_query(result: QueryResult) -> None:
    first = result.rows[0] if result.rows else {}
    rows = table(*result.columns, right=[name for name, value in first.items() if isinstance(value, int | float)])
    for row in result.rows[:_MOST_QUERY_ROWS]:
        rows.add_row(*map(_cell, row.values()))
    console.print(rows)
    if len(result.rows) > _MOST_QUERY_ROWS:
        console.print(plain(f"The first {_MOST_QUERY_ROWS:,} of {len(result.rows):,} rows; --json and -o give all."))


def show_history(history: History) -> None:
    if not history.points:
        console.print(plain(_NOTHING))
    where = f" of {history.example}" if history.example else "" if history.slice == OVERALL else f" in {history.slice}"
    for task in dict.fromkeys(point.task for point in history.points):
        points = [point for point in history.points if point.task == task]
        fall = next((fall for fall in history.falls if fall.task == task), None)
        heading(f"{task}: {history.metric}{where}", wording.count(len(points), "run"))
        _show_points(points, fall, with_outputs=history.example is not None)
        if len(points) > 1:
            console.print()
            for line in _plot(points, fall):
                console.print(line, no_wrap=True)
            console.print()
            console.print(_first_fall(points, fall, tested=history.example is None))
        if any(point.scorers_changed for point in points):
            console.print(
                plain(
                    "Runs with different scorers were not compared. --rescore scores them all with the same scorer.",
                    "yellow",
                )
            )


def show_bisection(found: Bisection) -> None:
    probes = table("#", "model", "verdict", "why", right=["#"])
    probes.add_row("1", plain(found.models[0]), plain("good", "dim"), plain("taken to be", "dim"))
    for probe in sorted(found.probes, key=lambda probe: probe.position):
        verdict = plain(probe.verdict, _PROBE_STYLES[probe.verdict])
        probes.add_row(str(probe.position), plain(probe.model), verdict, plain("\n".join(probe.why[:2])))
    console.print(probes)
    if found.first_bad:
        place = f"{found.models.index(found.first_bad) + 1} of {len(found.models)}"
        text = f"The first bad one is {found.first_bad} ({place}); {found.last_good} is the last good one."
    elif found.suspects:
        text = f"Good up to {found.last_good}. The first bad one is among these: {', '.join(found.suspects)}."
    else:
        text = f"The last one, {found.last_good}, is good. --metric and --slice look at a row that does not block."
    console.print()
    console.print(plain(text, "bold"))


def _cell(value: object) -> Text:
    if value is None:
        return plain("-", "dim")
    return plain(f"{value:.6g}" if isinstance(value, float) else wording.shorten(value, 200))


def _size(scored: int, unscored: int) -> str:
    return f"{scored:,} (+{unscored:,} unscored)" if unscored else f"{scored:,}"


def _show_points(points: list[Point], fall: Fall | None, with_outputs: bool) -> None:
    last = ["output"] if with_outputs else ["n", "diff"]
    rows = table("#", "run", "time (UTC)", "model", "%", *last, "", right=["#", "%", "n", "diff"])
    for number, point in enumerate(points, 1):
        cells = [number, point.run[:_SHORT_ID], minute(point.time), point.model, wording.percent(point.value)]
        if with_outputs:
            cells.append("-" if point.output is None else wording.shorten(point.output, 120))
        else:
            cells += [_size(point.n, point.missing), wording.points(point.change.delta if point.change else None)]
        fell = fall is not None and fall.run == point.run
        marks = {"FELL": fell, f"data: {point.dataset}": point.dataset_changed, "new scorers": point.scorers_changed}
        cells.append(", ".join(mark for mark, applies in marks.items() if applies))
        rows.add_row(*map(plain, cells), style="red" if fell else None)
    console.print(rows)


def _plot(points: list[Point], fall: Fall | None) -> Iterator[Text]:
    """The newest runs that fit the terminal, each in a column above its number."""
    step = 4 if len(points) * 4 <= console.width - _PLOT_MARGIN else 1
    shown = list(enumerate(points, 1))[-max(1, (console.width - _PLOT_MARGIN) // step) :]
    values = [point.value for point in points if point.value is not None]
    span = max(max(values) - min(values), _LEAST_SPAN)
    bottom, unit = max(max(values) - span, min(0, *values)), span / (_PLOT_HEIGHT - 1)

    def mark(point: Point, level: int) -> str:
        if point.value is not None and round((point.value - bottom) / unit) == level:
            return "X" if fall and fall.run == point.run else "o"
        return ":" if point.dataset_changed else " "

    for level in reversed(range(_PLOT_HEIGHT)):
        marks = "".join(mark(point, level).rjust(step) for _, point in shown)
        line = Text.assemble((f"{wording.percent(bottom + level * unit):>5} |", "dim"), marks)
        line.highlight_words("X", "bold red")
        yield line
    ends = f"{shown[0][0]:<{len(shown) // 2}}{shown[-1][0]:>{(len(shown) + 1) // 2}}"
    yield Text("      +" + ("".join(f"{number:->{step}}" for number, _ in shown) if step > 1 else ends), "dim")


def _first_fall(points: list[Point], fall: Fall | None, tested: bool) -> Text:
    if fall is None:
        return plain("No drop is statistically significant." if tested else "It never fell.")
    numbers = {point.run: f"#{number} ({point.model})" for number, point in enumerate(points, 1)}
    text = f"It first fell at {numbers[fall.run]}, run {fall.run}"
    if row := fall.row:
        text += (
            f": {wording.points(row.delta)} points against {numbers[fall.against]}, 95% interval "
            f"{wording.interval(row)}; {row.worse:,} worse and {row.better:,} better of {row.n:,}; "
            f"corrected p {wording.p_value(fall.p)}"
        )
    return plain(f"{text}.", "bold")


# The ledger


def show_decisions(listed: DecisionList) -> None:
    if not listed.decisions:
        console.print(plain("No decision is stored. `slmgate gate MODEL` makes one."))
        return
    names = wording.told_apart(
        (name for one in listed.decisions for name in (one.candidate, one.baseline)), _LONGEST_NAME
    )
    items = []
    for entry in listed.decisions:
        sides = f"{entry.command} of {names[entry.candidate]} against {names[entry.baseline]}"
        text = f"{entry.decision} ({_why(entry)})  {minute(entry.time)}  {sides}\n{work_of(entry)}"
        items.append(Item(entry.id[:_SHORT_ID], text, entry.decision))
    show_items(items)
    console.print(plain("Times are in UTC. `slmgate show ID` prints a decision again.", "dim"))


def work_of(entry: Entry) -> str:
    """The tasks of a ledger's `entry`, each with its examples and both scores."""
    tasks = []
    for name, task in entry.tasks.items():
        examples = f"{task.n:,} of a log" if task.traffic else f"{task.n:,}, split {task.split}"
        scores = "" if task.score is None else f" {percent(task.baseline_score)}% to {percent(task.score)}%"
        tasks.append(f"{name} ({examples}){scores}")
    return wording.some(tasks, 3)


def show_waiver(waiver: Waiver) -> None:
    console.print(plain(f"Waived for {waiver.model}: {_finding(waiver)}. Commit the folder {LEDGER_FOLDER}."))


def show_lock(lock: Lock) -> None:
    weights = f"{lock.pinned} {(lock.weights_sha256 or '')[:12]}".strip()
    console.print(plain(f"{lock.model} ({weights}) replaces {lock.replaces} as the baseline. Commit slmgate.lock."))
    if lock.pack:
        keep = (
            "With it, a fresh clone or CI job needs neither this model's weights nor the store. It holds the examples"
        )
        console.print(
            plain(f"Commit {lock.pack} too, or keep it as an artifact. {keep}, so keep it as private as they are.")
        )
    for waiver in lock.waivers:
        console.print(plain(f"Waived by {waiver.by}: {_finding(waiver)}. {waiver.reason}", "yellow"))


def _why(entry: Entry) -> str:
    if entry.reasons:
        return entry.reasons[0].rule
    return "proven" if entry.proven else f"{upper_bound(entry.open_drop)} open" if entry.open_drop else "unproved"


def _finding(waiver: Waiver) -> str:
    where = ", ".join(filter(None, [waiver.task, waiver.metric, waiver.slice]))
    return f"{waiver.check or waiver.rule} ({where})" if where else waiver.check or waiver.rule


# Datasets


def _say(text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def show_published(published: Published) -> None:
    parts = [count(published.n, "example"), f"{published.heldout:,} held out"]
    parts += [count(published.incidents, "incident")] if published.incidents else []
    _say(f"{'Published' if published.new else 'Unchanged:'} {published.versioned_name}: {', '.join(parts)}", "bold")
    if published.new and published.version != 1:
        _say(f"{published.added:,} added, {published.removed:,} removed, {published.changed:,} changed")
    _say(f"sha256 {published.sha256}", "dim")
    if published.copies:
        distinct = count(published.n - published.copies, "distinct question")
        copies = f"Copies of another example's question: {published.copies:,}, which leaves {distinct}."
        _say(f"{copies} The gate counts the copies of a question as one cluster.", "yellow")
    if published.preview:
        _say("")
        _say(preview_text(published.preview) + "\n")
    if published.new:
        _say(f"Commit the folder {os.path.relpath(Path(published.path).parent)}.")
    if published.ready_task:
        _say(f"It comes with its task: slmgate run MODEL --data {published.versioned_name}")
    elif published.new:
        _say(f"In a task: `data: {published.versioned_name}`, or `data: {published.name}` for the latest version.")
        _say("The dataset has the usual names, so take the file's `id`, `input` and `expected` out of `columns`.")


def show_catalog(catalog: Catalog) -> None:
    if not catalog.datasets:
        _say("No dataset is released here. Publish one with: slmgate data add FILE --name NAME")
        return
    rows = table("dataset", "examples", "sha256", "from", right=["examples"])
    for version in catalog.datasets:
        rows.add_row(*map(plain, (version.versioned_name, f"{version.n:,}", version.sha256[:12], _origin(version))))
    console.print(rows)


def _origin(version: Version) -> str:
    origin = version.origin
    if "repository" in origin:
        revision = str(origin.get("revision") or "local copy")[:12]
        return f"{origin['repository']} ({revision}), seed {origin.get('seed')}"
    return f"{origin.get('command', '')} {origin.get('file', '')}".strip()


def show_summary(summary: Summary) -> None:
    unlabelled = f", {summary.unlabelled:,} without a label" if summary.unlabelled else ""
    _say(f"{summary.versioned_name}: {count(summary.n, 'example')}{unlabelled}", "bold")
    _say(f"sha256 {summary.sha256}", "dim")
    if summary.origin:
        _say(f"from {_origin(summary)}", "dim")
    rows = table("slice", "n", "dev", "held out", "size", right=["n", "dev", "held out"])
    for size in summary.slices:
        numbers = (f"{number:,}" for number in (size.n, size.dev, size.heldout))
        rows.add_row(plain(size.slice), *numbers, plain(_mark(size), "red" if size.dev_under == 50 else "yellow"))
    console.print()
    console.print(rows)
    if any(size.dev_under for size in summary.slices):
        console.print()
        _say("Under 50, a slice gets no verdict. Under 300, a drop of a few points is usually missed.", "dim")
    if summary.task:
        heading("Its task")
        for key, value in summary.task.items():
            _say(f"{key}: {shorten(as_text(value), 400)}")


def _mark(size: SliceSize) -> str:
    marks = [f"under {size.under}"] if size.under else []
    return ", ".join(marks + ([f"dev under {size.dev_under}"] if size.dev_under != size.under else []))


def show_diff(diff: Diff) -> None:
    sizes = f"{len(diff.added):,} added, {len(diff.removed):,} removed, {len(diff.changed):,} changed"
    _say(f"{diff.before} to {diff.after}: {sizes}", "bold")
    for title, ids in (("Added", diff.added), ("Removed", diff.removed)):
        if ids:
            heading(title, _rest(len(ids), _MOST_IDS))
            console.print(plain(", ".join(ids[:_MOST_IDS])))
    if not diff.changed:
        return
    heading("Changed", _rest(len(diff.changed), _MOST_EDITS))
    rows = table("id", "key", "before", "after")
    for edit in diff.changed[:_MOST_EDITS]:
        for key in edit.keys:
            shown = (
                shorten_both(edit.before[key], edit.after[key], _VALUE_LENGTH) if edit.before and edit.after else None
            )
            rows.add_row(*map(plain, (edit.id if key == edit.keys[0] else "", key, *(shown or ("(held out)", "")))))
    console.print(rows)


def _rest(total: int, shown: int) -> str:
    return f"the first {shown}; --json has all" if total > shown else ""


def show_verification(verification: Verification) -> None:
    for entry in verification.datasets:
        _say(
            entry.problem or f"{entry.name}@{entry.version} is unchanged since its release",
            "red" if entry.problem else "",
        )
    if not verification.datasets:
        _say("No dataset is released here.")


def show_sheet(sheet: DrawnSample) -> None:
    left_out = count(sheet.duplicates, "duplicate") + (f", {sheet.excluded:,} excluded" if sheet.excluded else "")
    _say(f"Drew {sheet.n:,} of {count(sheet.read, 'input')} ({left_out})", "bold")
    if sheet.slices:
        rows = table("slice", "drawn", right=["drawn"])
        for name, drawn in sheet.slices.items():
            rows.add_row(plain(name), f"{drawn:,}")
        console.print(rows)
    _say(f"Fill in `expected`, then: slmgate data add {sheet.path} --name NAME [--append]")


def show_judge_sheet(sheet: JudgeSample) -> None:
    labels = "A, B or tie" if sheet.mode == "pairwise" else "pass or fail"
    console.print(
        plain(f"Wrote {count(sheet.n, 'row')} to {sheet.file}. Have people fill in `human` with {labels}, then:")
    )
    console.print(plain(f"  slmgate judge calibrate {sheet.file} --judge NAME"), soft_wrap=True)


def show_overlap(report: OverlapReport) -> None:
    for checked in report.datasets:
        heading(checked.dataset, f"{checked.flagged:,} of {count(checked.n, 'example')} found")
        for match in report.flagged:
            if match.dataset == checked.dataset:
                _show_match(match)
    total, files = sum(checked.n for checked in report.datasets), count(len(report.training), "training file")
    found = f"{len(report.flagged):,}" if report.flagged else "None"
    summary = f"{found} of {count(total, 'example')} found in {files}, by {report.ngram}-grams."
    console.print()
    console.print(plain(summary, "bold red" if report.flagged else "bold green"), soft_wrap=True)
    if report.cleaned:
        console.print(
            plain(f"Wrote {report.cleaned.file} without {count(report.cleaned.removed, 'row')}."), soft_wrap=True
        )


def _show_match(match: Match) -> None:
    places = [f"{match.file}:{match.line}", *(f"{other.file}:{other.line}" for other in match.others[:2])]
    more = f" and {match.count - len(places):,} more" if match.count > len(places) else ""
    console.print(plain(f"  {match.id}  {', '.join(places)}{more}"), soft_wrap=True)
    console.print(plain(f"    {shorten(match.text or '(held out)', _TEXT_LENGTH)}", "dim"), soft_wrap=True)


# Plans


def show_plan(plan: Plan) -> None:
    drop = f"{percent(plan.drop)} points"
    console.print(
        plain(f"An equally good model is blocked {percent(plan.chance_of_false_block)}% of the time.", "bold")
    )
    console.print(
        plain(f"One that is {drop} worse everywhere is missed {percent(plan.chance_of_missing)}% of the time.", "bold")
    )
    for (task, metric), rows in groupby(plan.slices, lambda row: (row.task, row.metric)):
        heading(task, "" if metric == SCORE else metric)
        shown = table(*_HEADERS, right=_HEADERS[1:])
        for row in rows:
            shown.add_row(*map(plain, _cells(row)))
        console.print(shown)
    legend = (
        f"churn        % of examples that change either way, {'assumed' if plan.assumed_rates else 'as measured'}",
        "detects      the smallest drop, in points, that is found 80% of the time",
        f"misses       % of the time that a drop of {drop} in this slice alone is missed",
        "to detect    more labels needed to detect that drop 80% of the time",
        "to rule out  more labels needed for an equally good model to rule out max_drop.  * critical",
        "shadow       labels with which `slmgate shadow` does that on unlabelled traffic",
    )
    console.print(plain("\n" + "\n".join(legend), "dim"))


def _cells(row: SlicePlan) -> tuple[str, ...]:
    counts = (row.labels_to_detect, row.labels_to_rule_out, row.shadow_labels)
    labels = ("never" if more is None else f"{more:,}" for more in counts)
    shares = map(percent, (row.churn, row.smallest_detectable_drop, row.chance_of_missing))
    return f"{row.slice}*" if row.critical else row.slice, f"{row.n:,}", *shares, *labels
