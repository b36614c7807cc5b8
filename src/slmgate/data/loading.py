"""Finds the examples that a reference names: a released dataset, the built-in smoke set or a file."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.data.bfcl import is_bfcl, read_bfcl
from slmgate.data.columns import USUAL, Columns
from slmgate.data.examples import read_examples
from slmgate.data.hashing import content_hash
from slmgate.data.registry import Registry, released_at, to_row
from slmgate.data.shapes import shaped, with_paths
from slmgate.errors import DataError
from slmgate.files import conll_rows
from slmgate.files.rows import AS_FOUND, Reading, SourceRow, is_saved_dataset, read_rows
from slmgate.records import Dataset, Example
from slmgate.settings import suggest

SMOKE = "smoke"
_SMOKE_FILE = Path(__file__).with_name("smoke.jsonl")
_SMOKE_TASK = {"scorers": ["check"], "decoding": {"max_tokens": 64}, "smoke": True}


def load_dataset(reference: str, root: Path, columns: Columns = USUAL, reading: Reading = AS_FOUND) -> Dataset:
    """The examples that a reference names.

    Args:
        reference: `name@3`, `name` for its latest version, `smoke`, or the path of a file.
        root: The folder from which paths start, and which holds `datasets/`.
        columns: Columns to read in place of the usual ones. A released dataset keeps its ids and splits.
        reading: How to read a file that does not say it itself.
    """
    path = root / os.path.expanduser(reference)  # noqa: PTH111 (Path's raises for an unknown user)
    if released := _released(reference, root):
        registry, name, version = released
        dataset = registry.load(name, version)
        return dataset if columns == USUAL else _remapped(dataset, registry.path(name, version), columns)
    if reference == SMOKE:
        return _plain(SMOKE, load_examples(_SMOKE_FILE))
    if not path.exists() and not path.suffix:
        known = suggest(reference, [SMOKE, *Registry(root).names()])
        raise DataError(f"{reference!r} is neither a file nor a dataset in {Registry(root).folder}. {known}")
    return _plain(path.name.partition(".")[0] or path.name, load_examples(path, columns, reading))


def is_data_file(path: Path) -> bool:
    """Whether a path names rows: a file, or a folder that `save_to_disk` wrote."""
    return path.is_file() or is_saved_dataset(path)


def ready_task(reference: str, root: Path) -> dict[str, Any] | None:
    """The keys of the task that comes with a dataset: the smoke set, or one that `data fetch` froze."""
    if released := _released(reference, root):
        registry, name, version = released
        task = registry.meta(name, version).task
    else:
        task = _SMOKE_TASK if reference == SMOKE else None
    return task and {**task, "data": reference}


def load_examples(path: Path, columns: Columns = USUAL, reading: Reading = AS_FOUND) -> list[Example]:
    examples = [example for _, example in read_examples(path, source_rows(path, reading, columns), columns)]
    if not examples:
        raise DataError(f"{path} holds no examples.")
    return examples


def source_rows(path: Path, reading: Reading = AS_FOUND, columns: Columns = USUAL) -> Iterator[SourceRow]:
    """A file's rows, read as their shape says."""
    rows = conll_rows.read(path, reading) if conll_rows.is_conll(path, reading) else read_rows(path, reading)
    first = next(rows, None)
    if first and is_bfcl(first.values):
        return with_paths(read_bfcl(path), columns)
    return shaped(path, chain([first] if first else [], rows), columns)


def _remapped(dataset: Dataset, path: Path, columns: Columns) -> Dataset:
    rows = (SourceRow(line, to_row(example)) for line, example in enumerate(dataset.examples, 1))
    examples = [example for _, example in read_examples(path, with_paths(rows, columns), columns)]
    return replace(dataset, sha256=content_hash(examples), examples=examples)


def _released(reference: str, root: Path) -> tuple[Registry, str, int] | None:
    registry = Registry(root)
    found = None if (root / reference).is_file() else registry.find(reference)
    return (registry, *found) if found else released_at(root / reference)


def _plain(name: str, examples: list[Example]) -> Dataset:
    examples = [e if e.split == "dev" else replace(e, split="dev") for e in examples]
    return Dataset(name, None, content_hash(examples), examples)
