"""Derives a dataset's next version from the earlier ones."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from slmgate.data.chat import text_of
from slmgate.data.hashing import content, content_hash
from slmgate.data.registry import Notes, Registry
from slmgate.data.selection import copy_key, question_key, spelt_alike
from slmgate.data.splits import with_splits
from slmgate.errors import DataError
from slmgate.progress import log
from slmgate.records import INCIDENT, Dataset, Example
from slmgate.results.datasets import Diff, Edit, Published

_LENGTH_SLICE = re.compile(r"length:\d+(-\d+|\+)")


class Draft:
    """The next version of a dataset. `previous` is the latest one, which is empty for a new name."""

    def __init__(self, registry: Registry, name: str) -> None:
        registry.check_name(name)
        self.registry, self.name = registry, name
        self.versions = registry.versions(name)
        self.previous = registry.load(name, self.versions[-1]) if self.versions else Dataset(name, None, "", [])
        self.notes = registry.meta(name, self.versions[-1]) if self.versions else Notes()

    def publish(self, examples: list[Example], origin: dict[str, Any], **changed_notes: Any) -> Published:
        """No new version is made if the content and notes equal those of the latest version."""
        notes = replace(self.notes, **{key: value for key, value in changed_notes.items() if value is not None})
        examples = _with_incidents(examples, self.previous)
        examples = with_splits(examples, self._released(), notes.heldout, notes.group)
        if notes.length_buckets:
            examples = [_with_length(example, notes.length_buckets) for example in examples]
        dataset = Dataset(self.name, self.previous.version, content_hash(examples), examples)
        new = dataset.sha256 != self.previous.sha256 or notes != self.notes
        version = (self.previous.version or 0) + new
        if new:
            _warn_of_slips(dataset, self.previous)
            self.registry.publish(self.name, version, examples, notes, origin)
        diff = compare(self.previous, dataset, show_heldout=False)
        return Published(
            name=self.name,
            version=version,
            sha256=dataset.sha256,
            n=len(examples),
            origin=self.registry.meta(self.name, version).origin,
            new=new,
            path=str(self.registry.path(self.name, version)),
            heldout=sum(example.split == "heldout" for example in examples),
            incidents=sum(INCIDENT in example.slices for example in examples),
            copies=len(examples) - len(set(map(copy_key, examples))),
            ready_task=notes.task is not None,
            added=len(diff.added),
            removed=len(diff.removed),
            changed=len(diff.changed),
        )

    def _released(self) -> Iterator[Example]:
        """The examples of every version so far, oldest first."""
        for version in self.versions:
            dataset = self.previous if version == self.previous.version else self.registry.load(self.name, version)
            yield from dataset.examples


def as_incident(example: Example) -> Example:
    return replace(example, slices=tuple(sorted({*example.slices, INCIDENT})))


def is_labelled(example: Example) -> bool:
    return example.expected is not None or "check" in example.extra


def _with_incidents(examples: list[Example], previous: Dataset) -> list[Example]:
    """The incident slice is permanent: a file that lacks its examples does not drop them."""
    incidents = {example.id: example for example in previous.examples if INCIDENT in example.slices}
    kept = []
    for example in examples:
        incident = incidents.pop(example.id, None)
        if incident and INCIDENT not in example.slices and question_key(incident) != question_key(example):
            raise DataError(f"{example.id!r} is an incident of {previous.label}, with another input. Use a new id.")
        kept.append(as_incident(example) if incident else example)
    return [*kept, *incidents.values()]


def _with_length(example: Example, edges: tuple[int, ...]) -> Example:
    """Lengths are in characters, so they do not depend on a tokenizer or on spaces between words."""
    length = len(example.input) if isinstance(example.input, str) else sum(len(text_of(t)) for t in example.input)
    bucket = bisect_right(edges, length)
    name = f"length:{(0, *edges)[bucket]}" + (f"-{edges[bucket] - 1}" if bucket < len(edges) else "+")
    others = (other for other in example.slices if not _LENGTH_SLICE.fullmatch(other))
    return replace(example, slices=tuple(sorted([*others, name])))


def _warn_of_slips(dataset: Dataset, previous: Dataset) -> None:
    before = {example.id: example.label_version for example in previous.examples}
    examples = dataset.examples
    _warn("Examples with neither `expected` nor `check`", (e.id for e in examples if not is_labelled(e)))
    _warn(
        "Corrected labels that this version undoes", (e.id for e in examples if e.label_version < before.get(e.id, 0))
    )
    _warn(
        "Incidents that stay held out (only a suite with that split checks them)",
        (e.id for e in examples if INCIDENT in e.slices and e.split == "heldout"),
    )
    slices = {name for example in examples for name in example.slices}
    _warn("Slices spelt in several ways", map(" and ".join, spelt_alike(slices)))


def _warn(what: str, cases: Iterable[str]) -> None:
    if found := list(cases):
        log.warning("%s: %s (%s%s).", what, f"{len(found):,}", ", ".join(found[:3]), ", ..." if found[3:] else "")


def compare(before: Dataset, after: Dataset, show_heldout: bool) -> Diff:
    old, new = ({example.id: example for example in dataset.examples} for dataset in (before, after))
    edits = (_edit(old[name], new[name], show_heldout) for name in new if name in old and old[name] != new[name])
    return Diff(
        before=before.label,
        after=after.label,
        added=[name for name in new if name not in old],
        removed=[name for name in old if name not in new],
        changed=[edit for edit in edits if edit.keys],
    )


def _edit(before: Example, after: Example, show_heldout: bool) -> Edit:
    old, new = ({**flat.pop("extra"), **flat} for flat in (content(before), content(after)))
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    shown = show_heldout or before.split == after.split == "dev"
    values = [{key: side.get(key) for key in keys} if shown else None for side in (old, new)]
    return Edit(id=after.id, keys=keys, before=values[0], after=values[1])
