"""Runs and builds in the terminal."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from slmgate.records import SCORE, as_text
from slmgate.report import wording
from slmgate.report.console import STYLES, console, heading, plain, table
from slmgate.results.build import Build
from slmgate.results.decision import Rank
from slmgate.results.runs import RunDetail, RunReport, RunSummary, ShownExample

_MOST_SLICES = 25
_MOST_CONFUSIONS = 8
_MOST_EXAMPLES = 5
_MOST_CLASSES = 6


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
            "Lowest by class: " + ", ".join(map(shown.__getitem__, lowest)) + f"; {rest:,} more in --json" * (rest > 0),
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
