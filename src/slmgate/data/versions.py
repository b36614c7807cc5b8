"""Derives a dataset's next version from the earlier ones."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec.structs import replace

from slmgate.data.chat import text_of
from slmgate.data.columns import PART_OF, keys_by_name
from slmgate.data.examples import spelled
from slmgate.data.hashing import content, content_hash
from slmgate.data.images import image_key
from slmgate.data.registry import Notes, Registry, to_row
from slmgate.data.selection import copy_key, draw, question_key, spelt_alike
from slmgate.errors import DataError
from slmgate.files.rows import column_name, lookup
from slmgate.heldout import is_revealed
from slmgate.progress import log
from slmgate.records import INCIDENT, Dataset, Example, digest
from slmgate.results.datasets import Diff, Edit, Published
from slmgate.settings import suggest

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
        examples = self._with_corrections(examples)
        examples = _with_splits(examples, self._released(), notes.heldout, notes.group)
        if notes.length_buckets:
            examples = [_with_length(example, notes.length_buckets) for example in examples]
        dataset = Dataset(self.name, self.previous.version, content_hash(examples), examples)
        new = dataset.sha256 != self.previous.sha256 or notes != self.notes
        version = (self.previous.version or 0) + (1 if new else 0)
        if new:
            _warn_of_slips(dataset, self.previous)
            self.registry.publish(self.name, version, examples, notes, origin)
        diff = compare(self.previous, dataset)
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

    def _with_corrections(self, examples: list[Example]) -> list[Example]:
        """A file that still has a label from before its correction does not bring that label back."""
        latest = {example.id: example for example in self.previous.examples}
        behind = {
            example.id: old
            for example in examples
            if (old := latest.get(example.id)) and example.label_version < old.label_version
            if question_key(old) == question_key(example)
        }
        earlier = {(one.id, _label(one)) for one in self._released() if one.id in behind} if behind else set()
        outdated = {e.id for e in examples if e.id in behind and (e.id, _label(e)) in earlier}
        _warn(
            "Corrected labels that are kept, though the file has the earlier ones (`data relabel` changes them)",
            (e.id for e in examples if e.id in outdated and _label(e) != _label(behind[e.id])),
        )
        return [_labelled_as(behind[e.id], e) if e.id in outdated else e for e in examples]

    def _released(self) -> Iterator[Example]:
        """The examples of every version so far, oldest first."""
        for version in self.versions:
            dataset = self.previous if version == self.previous.version else self.registry.load(self.name, version)
            yield from dataset.examples


def as_incident(example: Example) -> Example:
    return replace(example, slices=tuple(sorted({*example.slices, INCIDENT})))


def is_labelled(example: Example) -> bool:
    return example.expected is not None or "check" in example.extra


def _label(example: Example) -> str:
    return digest([example.expected, example.extra.get("check")])


def _labelled_as(corrected: Example, example: Example) -> Example:
    check = {"check": corrected.extra["check"]} if "check" in corrected.extra else {}
    return replace(
        example, expected=corrected.expected, extra=example.extra | check, label_version=corrected.label_version
    )


def _with_incidents(examples: list[Example], previous: Dataset) -> list[Example]:
    """The incident slice is permanent: a file that lacks its examples does not drop them."""
    incidents = {example.id: example for example in previous.examples if INCIDENT in example.slices}
    kept = []
    for example in examples:
        incident = incidents.pop(example.id, None)
        if incident and INCIDENT not in example.slices and question_key(incident) != question_key(example):
            raise DataError(
                f"{example.id!r} is an incident of {previous.versioned_name}, with another input. Use a new id."
            )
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
        "Corrected examples that this file changes",
        (e.id for e in examples if e.label_version < before.get(e.id, 0)),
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


def compare(before: Dataset, after: Dataset) -> Diff:
    old, new = ({example.id: example for example in dataset.examples} for dataset in (before, after))
    edits = (_edit(old[name], new[name]) for name in new if name in old and old[name] != new[name])
    return Diff(
        before=before.versioned_name,
        after=after.versioned_name,
        added=[name for name in new if name not in old],
        removed=[name for name in old if name not in new],
        changed=[edit for edit in edits if edit.keys],
    )


def _edit(before: Example, after: Example) -> Edit:
    old, new = ({**flat.pop("extra"), **flat} for flat in (content(before), content(after)))
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    shown = is_revealed() or before.split == after.split == "dev"
    values = [{key: side.get(key) for key in keys} if shown else None for side in (old, new)]
    return Edit(id=after.id, keys=keys, before=values[0], after=values[1])


# Which examples are held out

Side = Literal["dev", "heldout"]


def _with_splits(
    examples: list[Example], released: Iterable[Example], share: float, group: str | None
) -> list[Example]:
    """Gives each example its split. It keeps the one that its question, or else its id, has had.

    Args:
        examples: The next version's examples.
        released: The examples of all earlier versions, oldest first.
        share: The share of new questions and groups to hold out.
        group: The key whose value ties examples together, so that they get the same split.
    """
    if group and not any(_group_of(example, group) for example in examples):
        known = {key for example in examples for key in to_row(example)}
        raise DataError(f"--group: no example has a value for {group!r}. {suggest(group, known)}")
    by_question: dict[str, Side] = {}
    by_id: dict[str, Side] = {}
    by_tie: dict[str, set[Side]] = defaultdict(set)
    for example in released:
        by_question[question_key(example)] = by_id[example.id] = example.split
        for tie in _ties(example, group):
            by_tie[tie].add(example.split)
    sides: dict[str, Side] = {}
    divided = 0
    for family in _families(examples, group):
        kept = {e.id: side for e in family if (side := by_question.get(question_key(e)) or by_id.get(e.id))}
        ties = {tie for example in family for tie in _ties(example, group)}
        taken = set(kept.values()).union(*(by_tie[tie] for tie in ties))
        # Once part of a group has been seen, no more of it is worth holding out.
        side = min(taken) if taken else _drawn(family, min(ties, default=question_key(family[0])), share)
        sides |= {e.id: by_question.setdefault(question_key(e), kept.get(e.id, side)) for e in family}
        divided += len({sides[example.id] for example in family}) > 1
    if divided:
        fix = "Publish the file under a new name to split it again."
        log.warning("Groups that an earlier version put in both splits, and that stay so: %d. %s", divided, fix)
    return [replace(example, split=sides[example.id]) for example in examples]


def _group_of(example: Example, key: str) -> str | None:
    """The value of a column or dotted path, also where it became the slice `key:VALUE`."""
    row = to_row(example)
    value = lookup(row, keys_by_name(tuple(row)).get(column_name(key), key))
    if value is not None and value != "":
        return spelled(value)
    prefix = f"{column_name(key).rpartition('.')[2]}:"
    return next((name.removeprefix(prefix) for name in example.slices if name.startswith(prefix)), None)


def _ties(example: Example, group: str | None) -> list[str]:
    names = {"group": group and _group_of(example, group), "conversation": example.extra.get(PART_OF)}
    names["images"] = image_key(example)
    return [f"{kind}\0{name}" for kind, name in names.items() if name]


def _families(examples: list[Example], group: str | None) -> Iterable[list[Example]]:
    """The sets of examples that share a question, a group, a conversation or images, directly or through others."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    questions = list(map(question_key, examples))
    for example, question in zip(examples, questions, strict=True):
        for tie in _ties(example, group):
            parents[root(question)] = root(tie)
    families = defaultdict(list)
    for example, question in zip(examples, questions, strict=True):
        families[root(question)].append(example)
    return families.values()


def _drawn(family: list[Example], name: str, share: float) -> Side:
    """An incident is never drawn, since every gate must see it. The file may mark examples as held out."""
    drawn = all(INCIDENT not in example.slices for example in family) and draw("heldout", name) < share
    return "heldout" if drawn or any(example.split == "heldout" for example in family) else "dev"
