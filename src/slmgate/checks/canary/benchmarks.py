"""The data exchanged between slmgate and the harness process."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from slmgate.files.digests import file_sha256
from slmgate.records import Example, Identity, Manifest, Prompting, Request, Selection, digest


class Order(Struct, frozen=True, kw_only=True):
    """The benchmarks to load. Relative paths in a task's file start from `root`."""

    names: tuple[str, ...]
    limit: int | None
    fewshot: int | None
    metric: str | None
    folder: str | None
    root: str


class Pin(Struct, frozen=True, kw_only=True):
    """A benchmark's part of a manifest: its items, their requests, and the scoring code."""

    name: str
    prompting: Prompting
    dataset_sha256: str
    selection: Selection
    scorer: dict[str, Any]

    def manifest(self, model: Identity) -> Manifest:
        return Manifest(
            model=model,
            prompting=self.prompting,
            dataset_sha256=self.dataset_sha256,
            selection=self.selection,
            scorers=[self.scorer],
        )


class Benchmark(Struct, frozen=True):
    """A task, or a group with its tasks as slices. Each example has its own list of `requests`."""

    pin: Pin
    examples: list[Example]
    requests: list[list[Request]]


def files_sha256(paths: list[Path]) -> str:
    """One hash over the content of files, and of all files in folders."""
    files = {file for path in paths for file in (path, *path.rglob("*")) if file.is_file()}
    return digest([file_sha256(file) for file in sorted(files) if "__pycache__" not in file.parts])
