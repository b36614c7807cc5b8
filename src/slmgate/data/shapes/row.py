"""What the reader of a shape is given."""

from typing import Any, Self

from msgspec import Struct

from slmgate.data.columns import EXPECTED_KEYS, INPUT_KEYS, Columns, from_cell, keys_by_name
from slmgate.files.rows import column_name, lookup

_USUAL = {"id": ("id",), "input": INPUT_KEYS, "expected": EXPECTED_KEYS}


class LeftOutError(Exception):
    """A row that gives no example. The message completes "rows were left out because"."""


class Row(Struct, frozen=True):
    """A row's values under any spelling of their columns. A column that the user named always wins."""

    values: dict[str, Any]
    columns: Columns

    def key(self, *names: str) -> str | None:
        """The row's own spelling of the first of these columns that it has."""
        keys = keys_by_name(tuple(self.values))
        return next((keys[name] for name in names if name in keys), None)

    def has(self, *names: str) -> bool:
        """Whether the row has any of these columns."""
        return self.key(*names) is not None

    def get(self, *paths: str) -> Any:
        """The first of these columns or dotted paths that is not empty."""
        found = (lookup(self.values, self.key(path) or path) for path in paths)
        return next((value for value in found if value is not None and value != ""), None)

    def parsed(self, *paths: str) -> Any:
        """As `get`, for a list or object, which a table holds as text."""
        return from_cell(self.get(*paths))

    def column(self, part: str) -> str | None:
        """The name of the column that is read as the `id`, the `input` or `expected`."""
        if named := getattr(self.columns, part):
            return column_name(named)
        return next((name for name in _USUAL[part] if self.has(name)), None)

    def part(self, part: str) -> Any:
        """The value that is read as the `id`, the `input` or `expected`."""
        column = self.column(part)
        return self.get(column) if column else None

    def put(self, **parts: Any) -> Self:
        """The row with these values as its `id`, `input`, `expected` or further columns."""
        values = dict(self.values)
        for name, value in parts.items():
            column = (name in _USUAL and self.column(name)) or name
            values[self.key(column) or column] = value
        return type(self)(values, self.columns)

    def fill(self, **parts: Any) -> Self:
        """As `put`, for those of `id`, `input` and `expected` that have no column yet."""
        return self.put(**{part: v for part, v in parts.items() if v is not None and not self.column(part)})

    def without(self, *names: str) -> Self:
        """The row without these columns, unless the user named them."""
        kept = set(map(column_name, self.columns.named))
        dropped = {self.key(name) for name in names if name not in kept}
        return type(self)({key: value for key, value in self.values.items() if key not in dropped}, self.columns)
