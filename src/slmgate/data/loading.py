"""Finds the examples that a reference names: a released dataset, the built-in smoke set or a file."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.data.bfcl import is_bfcl, read_bfcl
from slmgate.data.examples import USUAL, Columns, read_examples
from slmgate.data.hashing import content_hash
from slmgate.data.registry import Registry, released_at
from slmgate.errors import DataError
from slmgate.files.rows import AS_FOUND, Reading, SourceRow, read_rows
from slmgate.records import Dataset, Example
from slmgate.settings import suggest

SMOKE = "smoke"
_SMOKE_FILE = Path(__file__).with_name("smoke.jsonl")
_SMOKE_TASK = {"scorers": ["check"], "decoding": {"max_tokens": 64}, "smoke": True}


def load_dataset(reference: str, root: Path) -> Dataset:
    """`name@3`, `name` for its latest version, `smoke`, or a file's path from `root`."""
    path = root / os.path.expanduser(reference)  # noqa: PTH111 (Path's raises for an unknown user)
    if released := _released(reference, root):
        registry, name, version = released
        return registry.load(name, version)
    if reference == SMOKE:
        return _plain(_SMOKE_FILE, SMOKE)
    if not path.exists() and not path.suffix:
        known = suggest(reference, [SMOKE, *Registry(root).names()])
        raise DataError(f"{reference!r} is neither a file nor a dataset in {Registry(root).folder}. {known}")
    return _plain(path, path.name.partition(".")[0] or path.name)


def ready_task(reference: str, root: Path) -> dict[str, Any] | None:
    """The keys of the task that comes with a dataset: the smoke set, or one that `data fetch` froze."""
    if released := _released(reference, root):
        registry, name, version = released
        task = registry.meta(name, version).task
    else:
        task = _SMOKE_TASK if reference == SMOKE else None
    return task and {**task, "data": reference}


def load_examples(path: Path, columns: Columns = USUAL, reading: Reading = AS_FOUND) -> list[Example]:
    examples = [example for _, example in read_examples(path, source_rows(path, reading), columns)]
    if not examples:
        raise DataError(f"{path} holds no examples.")
    return examples


def source_rows(path: Path, reading: Reading = AS_FOUND) -> Iterator[SourceRow]:
    rows = read_rows(path, reading)
    first = next(rows, None)
    if first and is_bfcl(first.values):
        return read_bfcl(path)
    return chain([first], rows) if first else rows


def _released(reference: str, root: Path) -> tuple[Registry, str, int] | None:
    registry = Registry(root)
    found = None if (root / reference).is_file() else registry.find(reference)
    return (registry, *found) if found else released_at(root / reference)


def _plain(path: Path, name: str) -> Dataset:
    examples = [e if e.split == "dev" else replace(e, split="dev") for e in load_examples(path)]
    return Dataset(name, None, content_hash(examples), examples)
