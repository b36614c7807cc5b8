"""Datasets in the terminal."""

import os

from slmgate.records import as_text
from slmgate.report.console import console, heading, plain, table
from slmgate.report.wording import count, shorten, shorten_both
from slmgate.results.datasets import Catalog, Diff, Published, Sheet, SliceSize, Summary, Verification, Version
from slmgate.runs.review import preview_text

_MOST_IDS = 20
_MOST_EDITS = 30
_VALUE_LENGTH = 50


def _say(text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def show_published(published: Published) -> None:
    parts = [count(published.n, "example"), f"{published.heldout:,} held out"]
    parts += [count(published.incidents, "incident")] if published.incidents else []
    _say(f"{'Published' if published.new else 'Unchanged:'} {published.label}: {', '.join(parts)}", "bold")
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
        _say(f"Commit {os.path.relpath(published.path)} with its .meta.json.")
    if published.ready_task:
        _say(f"It comes with its task: slmgate run MODEL --data {published.label}")
    elif published.new:
        _say(f"In a task: `data: {published.label}`, or `data: {published.name}` for the latest version.")


def show_catalog(catalog: Catalog) -> None:
    if not catalog.datasets:
        _say("No dataset is released here. Publish one with: slmgate data add FILE --name NAME")
        return
    rows = table("dataset", "examples", "sha256", "from", right=["examples"])
    for version in catalog.datasets:
        rows.add_row(*map(plain, (version.label, f"{version.n:,}", version.sha256[:12], _origin(version))))
    console.print(rows)


def _origin(version: Version) -> str:
    origin = version.origin
    if "repository" in origin:
        revision = str(origin.get("revision") or "local copy")[:12]
        return f"{origin['repository']} ({revision}), seed {origin.get('seed')}"
    return f"{origin.get('command', '')} {origin.get('file', '')}".strip()


def show_summary(summary: Summary) -> None:
    unlabelled = f", {summary.unlabelled:,} without a label" if summary.unlabelled else ""
    _say(f"{summary.label}: {count(summary.n, 'example')}{unlabelled}", "bold")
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


def show_sheet(sheet: Sheet) -> None:
    left_out = count(sheet.duplicates, "duplicate") + (f", {sheet.excluded:,} excluded" if sheet.excluded else "")
    _say(f"Drew {sheet.n:,} of {count(sheet.read, 'input')} ({left_out})", "bold")
    if sheet.slices:
        rows = table("slice", "drawn", right=["drawn"])
        for name, drawn in sheet.slices.items():
            rows.add_row(plain(name), f"{drawn:,}")
        console.print(rows)
    _say(f"Fill in `expected`, then: slmgate data add {sheet.path} --name NAME [--append]")
