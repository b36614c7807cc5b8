"""Turns what a user typed into a typed value, or into an error that says where and why."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from slmgate.errors import ConfigError

T = TypeVar("T")


class Place(Struct, frozen=True):
    """Where a setting was written: `place / "key"` descends, and `str(place)` starts an error message."""

    file: Path | None = None
    keys: tuple[str, ...] = ()
    lines: Mapping[tuple[str, ...], int] = {}

    def __truediv__(self, key: str | int) -> "Place":
        return Place(self.file, (*self.keys, str(key)), self.lines)

    def __str__(self) -> str:
        parents = (self.keys[:depth] for depth in range(len(self.keys), 0, -1))
        line = next((self.lines[keys] for keys in parents if keys in self.lines), None)
        file = f"{self.file}, line {line}" if line else str(self.file or "")
        return ": ".join(filter(None, [file, ".".join(self.keys)])) or "the command line"

    @property
    def folder(self) -> Path:
        """The folder that relative paths in this setting are resolved against."""
        return self.file.parent if self.file else Path.cwd()

    def path(self, written: str) -> Path:
        return self.folder / Path(written).expanduser()


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:30])}." if names else "None is defined."


def convert(value: object, kind: type[T], place: Place, also_known: Iterable[str] = ()) -> T:
    """`also_known` are keys that were removed from `value` earlier. They are suggested for typos too."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `")
        for key in re.findall(r"\w+", path.rpartition("$")[2]):
            place /= key
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause):
            known = [*_field_names(msgspec.inspect.type_info(kind), place.keys), *also_known]
            raise ConfigError(f"{place / unknown[1]}: unknown key. {suggest(unknown[1], known)}") from None
        hint = ". Put it in quotes" if re.fullmatch(r"Expected `str.*got `(int|float|bool)`", cause) else ""
        raise ConfigError(f"{place}: {cause[0].lower()}{cause[1:]}{hint}.") from None


def _field_names(kind: Any, keys: tuple[str, ...]) -> Iterator[str]:
    """The keys of the innermost struct on the way to `keys`."""
    if isinstance(kind, msgspec.inspect.StructType):
        inner = [name for f in kind.fields if f.encode_name in keys for name in _field_names(f.type, keys)]
        yield from inner or (field.encode_name for field in kind.fields)
    else:
        parts = [getattr(kind, name, None) for name in ("type", "item_type", "value_type")]
        for part in filter(None, [*parts, *getattr(kind, "types", ())]):
            yield from _field_names(part, keys)
