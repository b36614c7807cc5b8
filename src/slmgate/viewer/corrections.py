"""Corrected labels and incidents, gathered in a file for `slmgate data relabel` until they are published."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from slmgate.data.registry import Registry
from slmgate.data.variants import source_id
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table
from slmgate.records import Example, Run, as_text
from slmgate.release.labels import data_relabel
from slmgate.report import wording
from slmgate.store import excerpts
from slmgate.viewer.visit import Page, Redirect, Visit, address

Corrections = dict[str, dict[str, Any]]
"""Rows of `{id, expected, incident}`, by id."""


def dataset_of(visit: Visit, run: Run) -> str | None:
    """The released dataset that the run was on. A plain file has no versions, and is corrected in an editor."""
    name, at, _ = run.dataset.rpartition("@")
    return name if at and name in Registry(visit.config.root).names() else None


def of_dataset(visit: Visit, dataset: str | None) -> Corrections:
    return _read(_path(visit, dataset)) if dataset else {}


def pending(visit: Visit) -> Page:
    """Each correction beside the example as the latest version has it."""
    registry, datasets = Registry(visit.config.root), {}
    for name in registry.names():
        if rows := of_dataset(visit, name):
            examples = {example.id: example for example in registry.load(*registry.resolve(name)).examples}
            datasets[name] = [(row, examples.get(row["id"])) for row in rows.values()]
    return Page("corrections.html", {"datasets": datasets})


def correct(visit: Visit) -> Redirect:
    run = visit.catalog.run(visit["run"])
    if (dataset := dataset_of(visit, run)) is None:
        raise UsageError(f"{run.dataset} is not a released dataset. Publish it with `slmgate data add` first.")
    example = _example(visit, run, visit["example"])
    row: dict[str, Any] = {"incident": True} if visit["incident"] else {}
    if (expected := _typed_label(visit["expected"], example.expected)) is not None:
        row["expected"] = expected
    with _editing(_path(visit, dataset)) as rows:
        rows.pop(example.id, None)
        rows |= {example.id: {"id": example.id, **row}} if row else {}
    # Only the query comes from the form, so it cannot lead anywhere else.
    return Redirect(f"./run?{visit['back'].partition('?')[2]}")


def withdraw(visit: Visit) -> Redirect:
    with _editing(_path(visit, visit["dataset"])) as rows:
        rows.pop(visit["example"], None)
    return Redirect(address("corrections"))


def publish(visit: Visit) -> Redirect:
    path = _path(visit, visit["dataset"])
    with _editing(path) as rows:
        if not rows:
            raise UsageError("There is nothing to publish. Another tab may have published these corrections.")
        published = data_relabel(path, name=visit["dataset"], config=visit.site.config)
        rows.clear()
    version = f"{published.name}@{published.version}"
    said = f"Published {version}. A task whose `data` names a version uses it once you change that number."
    return Redirect(address("corrections", said=said if published.new else f"{version} already has these labels."))


def _example(visit: Visit, run: Run, example_id: str) -> Example:
    found = [e for e in visit.catalog.entries(run) if e.id == example_id and (visit.site.show_heldout or not e.heldout)]
    if not found:
        raise UsageError(f"Run {run.id} shows no example {example_id!r}.")
    example = excerpts.outcomes_at(visit.catalog.store, run, [found[0].position])[0].example
    if source := source_id(example):
        raise UsageError(f"This example is a variant that is made for each run. Correct {source!r} instead.")
    return example


def _typed_label(text: str, old: object) -> object:
    """A label that was text stays text, whatever it looks like. Any other is typed as JSON.

    None means that the label was left as the page showed it.
    """
    if not text.strip() or text == wording.visible(as_text(old)):
        return None
    if old is None or isinstance(old, str):
        return text.strip()
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise DataError(f"This example's label is JSON, and the correction is not: {error}.") from None


def _path(visit: Visit, dataset: str) -> Path:
    if dataset not in Registry(visit.config.root).names():
        raise UsageError(f"The project has no dataset {dataset!r}.")
    return visit.config.store_folder / "corrections" / f"{dataset}.jsonl"


def _read(path: Path) -> Corrections:
    return {row.values["id"]: row.values for row in read_rows(path)} if path.exists() else {}


@contextmanager
def _editing(path: Path) -> Iterator[Corrections]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        rows = _read(path)
        yield rows
        if rows:
            write_table(path, rows.values())
        else:
            path.unlink(missing_ok=True)
