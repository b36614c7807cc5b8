"""Corrects a dataset's labels, and adds to its incidents."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.api.datasets import PathLike, open_registry
from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.data.corrections import Corrections
from slmgate.data.examples import Columns, read_examples, spelled
from slmgate.data.loading import load_examples, written_rows
from slmgate.data.presentation import with_system
from slmgate.data.shapes import Cells, with_paths
from slmgate.data.variants import source_id
from slmgate.data.versions import Draft, as_incident, is_labelled
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import Reading, SourceRow, column_name, read_rows, row_error
from slmgate.records import INCIDENT, Example, digest
from slmgate.results.datasets import Published
from slmgate.results.decision import Change, Decision
from slmgate.settings import suggest


@verb
def data_relabel(
    file: PathLike,
    *,
    name: str,
    columns: Columns | None = None,
    reading: Reading | None = None,
    config: PathLike | None = None,
) -> Published:
    """Publishes corrections as the next version of a dataset.

    Args:
        file: Rows of an `id` and its new `expected` or `check`. `incident: true` adds the example to the incident
            slice. A row with none of these changes nothing. It may also be the file of the viewer's corrections.
        name: The dataset's name.
        columns: Where the file keeps the id and the gold, if not under the usual names.
        reading: The encoding, separator, sheet or header, where the file does not say them.
        config: The config file, beside which the datasets are kept.

    Example:
        >>> _ = slmgate.data_add("data.jsonl", name="words", heldout=0)
        >>> slmgate.data_relabel("corrections.jsonl", name="words").version
        2
    """
    path, draft = Path(file), _draft_of_existing(name, config)
    columns = replace(columns or Columns(), input=None, id=(columns and columns.id) or "id")
    if path.resolve() == (pending := Corrections(load_config(config).root, name)).path.resolve():
        with pending.publishing() as rows:
            return _relabel(path, rows, columns, draft)
    return _relabel(path, written_rows(path, reading or Reading()), columns, draft)


def _relabel(path: Path, written: Iterable[SourceRow], columns: Columns, draft: Draft) -> Published:
    examples = {example.id: example for example in draft.previous.examples}
    rows = [_with_any_input(path, row, columns) for row in with_paths(written, columns)]
    cells = {row.line: Cells(row.values, columns).part("expected") for row in rows if not row.typed}
    corrections = [(line, e) for line, e in read_examples(path, rows, columns) if is_labelled(e) or _marks_incident(e)]
    if not corrections:
        raise DataError(f"{path} holds no correction. Each row needs an `id`, and an `expected` or a `check`.")
    for line, correction in corrections:
        if correction.id not in examples:
            raise row_error(path, line, f"{draft.previous.versioned_name} has no example {correction.id!r}.")
        if line in cells and isinstance(examples[correction.id].expected, str) and correction.expected is not None:
            correction = replace(correction, expected=cells[line])  # A gold that was text stays text, even as JSON.
        corrected = _corrected(examples[correction.id], correction)
        examples[correction.id] = as_incident(corrected) if _marks_incident(correction) else corrected
    return draft.publish(list(examples.values()), {"command": "relabel", "file": path.name})


def _marks_incident(correction: Example) -> bool:
    return str(correction.extra.get(INCIDENT)).lower() in ("true", "yes", "1")


def _with_any_input(path: Path, row: SourceRow, columns: Columns) -> SourceRow:
    """A correction needs no input, but is otherwise read as an example is."""
    if {column_name(key): value for key, value in row.values.items()}.get(column_name(columns.id or "")) in (None, ""):
        raise row_error(path, row.line, f"the row has no {columns.id!r}, which says what it corrects.")
    return replace(row, values={**row.values, "input": "-"})


def _corrected(old: Example, correction: Example) -> Example:
    expected = [] if correction.expected == "[]" and "tools" in old.extra else correction.expected
    if expected is None or (old.expected is not None and spelled(expected) == spelled(old.expected)):
        expected = old.expected
    check = {"check": correction.extra["check"]} if "check" in correction.extra else {}
    new = replace(old, expected=expected, extra=old.extra | check)
    return old if digest(new) == digest(old) else replace(new, label_version=old.label_version + 1)


@verb
def data_incident(
    file: PathLike,
    *,
    name: str,
    task: str | None = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    config: PathLike | None = None,
) -> Published:
    """Adds examples to a dataset's permanent `incident` slice, as its next version.

    Args:
        file: A file of failing inputs, or a decision's JSON, from which the examples that got worse are taken.
        name: The dataset's name.
        task: The task to take from a decision that has several.
        columns: Where the file keeps the id, input, gold and slices, if not under the usual names.
        reading: The encoding, separator, sheet or header, where the file does not say them.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.data_add("data.jsonl", name="words", heldout=0)
        >>> slmgate.data_incident("incident.jsonl", name="words").version
        2
    """
    path, draft = Path(file), _draft_of_existing(name, config)
    examples = {example.id: example for example in draft.previous.examples}
    first = next(read_rows(path, reading or Reading()), None)
    if first and {"decision", "changed"} <= first.values.keys():
        incidents = [_from_change(path, change, examples) for change in _losses(path, first.values, draft, task)]
    elif task:
        raise UsageError(f"--task applies only to a gate's decision, and {path} is not one.")
    else:
        incidents = load_examples(path, columns or Columns(), reading or Reading())
    for incident in _settled(path, incidents, draft):
        examples[incident.id] = as_incident(incident)
    return draft.publish(list(examples.values()), {"command": "incident", "file": path.name})


def _losses(path: Path, values: dict[str, Any], draft: Draft, task: str | None) -> list[Change]:
    """The losses of the named task, or else of the tasks that ran on this dataset, or else of the only task."""
    try:
        decision = msgspec.convert(values, Decision)
    except msgspec.ValidationError as error:
        raise DataError(f"{path} is not a decision as `slmgate gate --json` prints it: {error}.") from None
    # A variant is generated for each run, and is not an example of the dataset.
    losses = [c for c in decision.changed if c.worse and source_id(Example(c.id, slices=tuple(c.slices))) is None]
    tasks = {row.task for row in decision.rows} | {change.task for change in losses}
    if task and task not in tasks:
        raise UsageError(f"{path} has no task {task!r}. {suggest(task, tasks)}")
    hashes = {draft.registry.meta(draft.name, version).sha256 for version in draft.versions}
    own = {name for name, manifest in decision.candidate.manifests.items() if manifest.dataset_sha256 in hashes}
    if not task and not own and len(tasks) > 1:
        raise UsageError(f"No task of {path} ran on {draft.name}. Name one with --task: {', '.join(sorted(tasks))}.")
    chosen = [change for change in losses if change.task in ({task} if task else own or tasks)]
    if not chosen:
        raise DataError(
            f"{path} shows no example that got worse in {', '.join(sorted({task} if task else own or tasks))}."
        )
    return chosen


def _from_change(path: Path, change: Change, examples: dict[str, Example]) -> Example:
    """Prefers the dataset's own example, because its label may have been corrected after the gate."""
    known = examples.get(change.id)
    if known and (not change.input or change.input in (known.input, with_system(known).input)):
        return known
    if not change.input:
        raise DataError(f"{path}: the example {change.id!r} is not in the dataset, and the decision lacks its input.")
    return Example(change.id, change.input, change.expected, tuple(sorted(change.slices)))


def _settled(path: Path, incidents: list[Example], draft: Draft) -> Iterator[Example]:
    """Each incident as the example that the dataset already has for it, or as a new one with a label."""
    dataset = draft.previous
    by_id = {example.id: example for example in dataset.examples}
    by_input = {digest(example.input): example for example in dataset.examples}
    needs_label = all(map(is_labelled, dataset.examples))
    for incident in incidents:
        known = by_id.get(incident.id) or by_input.get(digest(incident.input))
        if known and known.input != incident.input:
            raise DataError(f"{path}: the id {incident.id!r} belongs to another input in {dataset.versioned_name}.")
        if known and (known.id == incident.id or all(known.extra.get(k, v) == v for k, v in incident.extra.items())):
            if _corrected(known, incident) is not known:
                fix = "Correct it with `slmgate data relabel` first."
                raise DataError(
                    f"{path}: {dataset.versioned_name} has this input as {known.id!r}, with another label. {fix}"
                )
            yield known
        elif needs_label and not is_labelled(incident):
            raise DataError(f"{path}: the incident {incident.id!r} needs its right answer, as `expected` or `check`.")
        else:
            yield incident


def _draft_of_existing(name: str, config: PathLike | None) -> Draft:
    registry = open_registry(config)
    registry.resolve(name)
    return Draft(registry, name)
