"""Compares a JSON value with its gold, part by part. Fields and tool arguments share it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from slmgate.errors import ConfigError
from slmgate.scorers.comparators import Comparator, ComparatorSpec, Ignore, Unordered, load_comparator
from slmgate.scorers.text import shown
from slmgate.settings import Place

ANY = "$any"
OPTIONAL = "$optional"


class Fault(NamedTuple):
    """`kind` is missing, null, extra or wrong. A `path` joins keys with dots and passes through lists."""

    kind: str
    path: str
    gold: Any = None
    given: Any = None

    def __str__(self) -> str:
        name = self.path or "the answer"
        if self.kind == "missing":
            return f"{name} is missing"
        if self.kind == "extra":
            return f"{name[:80]} is not expected"
        return f"{name} is {shown(self.given)}, not {' or '.join(map(shown, alternatives(self.gold)))}"


def is_choice(gold: Any) -> bool:
    return isinstance(gold, dict) and (ANY in gold or OPTIONAL in gold)


def alternatives(gold: Any) -> list[Any]:
    return list(gold.get(ANY, ())) if is_choice(gold) else [gold]


def first_choice(gold: Any) -> Any:
    """One concrete value that the gold allows."""
    if is_choice(gold):
        return first_choice(gold[ANY][0])
    if isinstance(gold, dict):
        return {key: first_choice(value) for key, value in gold.items() if alternatives(value)}
    return [first_choice(item) for item in gold if alternatives(item)] if isinstance(gold, list) else gold


def joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def pair_off(golds: Sequence[Any], givens: Sequence[Any], fits: Callable[[Any, Any], bool]) -> bool:
    """Whether each given value can be matched to a different gold value, with no required gold value left over.

    Greedy matching would fail: a gold with alternatives may take the only value that another accepts.
    """
    required = sum(not _optional(gold) for gold in golds)
    if not required <= len(givens) <= len(golds):
        return False
    seats = _seated(golds, givens, fits)
    return len(seats) == len(givens) and sum(not _optional(golds[gold]) for gold in seats) == required


def _seated(golds: Sequence[Any], givens: Sequence[Any], fits: Callable[[Any, Any], bool]) -> list[int]:
    """The golds of a largest pairing, with as many required ones as can be."""
    fitting = [[index for index, given in enumerate(givens) if fits(gold, given)] for gold in golds]
    owners: dict[int, int] = {}

    def seat(gold: int, tried: set[int]) -> bool:
        for index in sorted(fitting[gold], key=owners.__contains__):
            if index not in tried:
                tried.add(index)
                if index not in owners or seat(owners[index], tried):
                    owners[index] = gold
                    return True
        return False

    required_first = sorted(range(len(golds)), key=lambda index: _optional(golds[index]))
    return [gold for gold in required_first if seat(gold, set())]


def _optional(gold: Any) -> bool:
    return isinstance(gold, dict) and gold.get(OPTIONAL) is True


class Matcher:
    """A comparator applies to its path and everything below it. `*` sets the default."""

    def __init__(self, specs: Mapping[str, ComparatorSpec], place: Place, *, allow_extra: bool = False) -> None:
        self._allow_extra = allow_extra
        self._comparators: dict[str, Comparator] = {}
        self._unordered: set[str] = set()
        for written, spec in specs.items():
            path = "" if written == "*" else written
            comparator = load_comparator(spec, place / written)
            if isinstance(comparator, Unordered):
                self._unordered.add(path)
                if comparator.items is None:
                    continue
                comparator = load_comparator(comparator.items, place / written / "items")
            self._comparators[path] = comparator
        self._root = self._comparators.get("", Comparator())
        if isinstance(self._root, Ignore):
            raise ConfigError(f"{place / '*'}: `ignore` is for single fields; this would pass every answer.")

    def ignores(self, path: str) -> bool:
        return isinstance(self._comparators.get(path), Ignore)

    def validate(self, gold: Any, path: str = "", inherited: Comparator | None = None) -> None:
        comparator = self._comparators.get(path, inherited or self._root)
        if isinstance(comparator, Ignore) or gold is None:
            return
        if is_choice(gold):
            listed = gold.get(ANY, [])
            if gold.keys() - {ANY, OPTIONAL} or not isinstance(listed, list) or not (listed or _optional(gold)):
                raise ValueError(f"{shown(gold)} must be a list under `$any`, with no other key except `$optional`")
            gold = listed
        if isinstance(gold, dict):
            for key, value in gold.items():
                self.validate(value, joined(path, key), comparator)
        elif isinstance(gold, list):
            for item in gold:
                self.validate(item, path, comparator)
        elif gold != "":
            try:
                comparator.validate(gold)
            except ValueError as error:
                raise ValueError(f"in {path or '`expected`'}, {error}") from None

    def canonical(self, given: Any, path: str = "", inherited: Comparator | None = None) -> str:
        """One text for all the values that have the same faults as `given` against every gold."""
        comparator = self._comparators.get(path, inherited or self._root)
        if isinstance(given, dict):
            paths = {key: joined(path, key) for key in sorted(given)}
            members = (
                f"{_json(key)}: {self.canonical(given[key], inner, comparator)}"
                for key, inner in paths.items()
                if not self.ignores(inner)
            )
            return "{" + ", ".join(members) + "}"
        if isinstance(given, list):
            items = [self.canonical(item, path, comparator) for item in given]
            return "[" + ", ".join(sorted(items) if self._is_unordered(path) else items) + "]"
        form = comparator.canonical(given)
        # A number or a date that was read is no object of the answer.
        return f"<{_json(form)[1:-1]}>" if isinstance(form, dict) else _json(form)

    def share_right(self, gold: list[Any], given: Any, path: str) -> float:
        """The share of a list's items that are right, in any order. A missing or an extra item is a wrong one."""
        if not isinstance(given, list):
            return 0.0
        above = (path[: dot.start()] for dot in re.finditer(r"\.|$", path))
        inherited = next(filter(None, map(self._comparators.get, [*above][::-1])), None)
        seats = _seated(gold, given, lambda one, item: self.matches(one, item, path, inherited))
        wanted = sum(index in seats or not _optional(one) for index, one in enumerate(gold))
        return len(seats) / max(wanted, len(given)) if wanted or given else 1.0

    def matches(self, gold: Any, given: Any, path: str = "", inherited: Comparator | None = None) -> bool:
        return next(self.faults(gold, given, path, inherited), None) is None

    def faults(self, gold: Any, given: Any, path: str = "", inherited: Comparator | None = None) -> Iterator[Fault]:
        comparator = self._comparators.get(path, inherited or self._root)
        if isinstance(comparator, Ignore):
            return
        if is_choice(gold):
            right = any(self.matches(one, given, path, comparator) for one in alternatives(gold))
        elif isinstance(gold, dict) and isinstance(given, dict):
            yield from self._object_faults(gold, given, path, comparator)
            return
        elif isinstance(gold, list) and isinstance(given, list):
            yield from self._list_faults(gold, given, path, comparator)
            return
        else:
            right = comparator.same(gold, given)
        if not right:
            yield Fault("null" if given is None else "wrong", path, gold, given)

    def _is_unordered(self, path: str) -> bool:
        return path in self._unordered or "" in self._unordered

    def _object_faults(
        self, gold: dict[str, Any], given: dict[str, Any], path: str, comparator: Comparator
    ) -> Iterator[Fault]:
        for key, value in gold.items():
            if key in given:
                yield from self.faults(value, given[key], joined(path, key), comparator)
            elif not _optional(value) and not self.ignores(joined(path, key)):
                yield Fault("missing", joined(path, key))
        if not self._allow_extra:
            extra = (joined(path, key) for key in given if key not in gold)
            yield from (Fault("extra", inner) for inner in extra if not self.ignores(inner))

    def _list_faults(self, gold: list[Any], given: list[Any], path: str, comparator: Comparator) -> Iterator[Fault]:
        def fits(one: Any, item: Any) -> bool:
            return self.matches(one, item, path, comparator)

        unordered = self._is_unordered(path)
        if not unordered and len(gold) == len(given):
            for one, item in zip(gold, given, strict=True):
                yield from self.faults(one, item, path, comparator)
        elif not (pair_off if unordered else _in_order)(gold, given, fits):
            yield Fault("wrong", path, gold, given)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _in_order(golds: Sequence[Any], givens: Sequence[Any], fits: Callable[[Any, Any], bool]) -> bool:
    """Whether leaving out optional golds can make the two lists alike."""
    matched = {0}
    for gold in golds:
        further = {count + 1 for count in matched if count < len(givens) and fits(gold, givens[count])}
        matched = further | matched if _optional(gold) else further
    return len(givens) in matched
