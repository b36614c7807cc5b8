"""Which examples of a new version are held out."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from slmgate.data.columns import PART_OF, keys_by_name
from slmgate.data.examples import spelled
from slmgate.data.registry import to_row
from slmgate.data.selection import draw, question_key
from slmgate.errors import DataError
from slmgate.files.rows import column_name, lookup
from slmgate.progress import log
from slmgate.records import INCIDENT, Example
from slmgate.settings import suggest

Side = Literal["dev", "heldout"]


def with_splits(examples: list[Example], released: Iterable[Example], share: float, group: str | None) -> list[Example]:
    """Gives each example its split. It keeps the one that its question, or else its id, has had.

    Args:
        examples: The next version's examples.
        released: The examples of all earlier versions, oldest first.
        share: The share of new questions and groups to hold out.
        group: The key whose value ties examples together, so that they get the same split.
    """
    if group and not any(group_of(example, group) for example in examples):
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


def group_of(example: Example, key: str) -> str | None:
    """The value of a column or dotted path, also where it became the slice `key:VALUE`."""
    row = to_row(example)
    value = lookup(row, keys_by_name(tuple(row)).get(column_name(key), key))
    if value is not None and value != "":
        return spelled(value)
    prefix = f"{column_name(key).rpartition('.')[2]}:"
    return next((name.removeprefix(prefix) for name in example.slices if name.startswith(prefix)), None)


def _ties(example: Example, group: str | None) -> list[str]:
    names = {"group": group and group_of(example, group), "conversation": example.extra.get(PART_OF)}
    return [f"{kind}\0{name}" for kind, name in names.items() if name]


def _families(examples: list[Example], group: str | None) -> Iterable[list[Example]]:
    """The sets of examples that share a question, a group or a conversation, directly or through others."""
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
