"""What every result can do. The views are in `report`, and are imported only when one is asked for."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from slmgate.errors import MissingExtraError, UsageError
from slmgate.settings import suggest

_LONGEST_VALUE = 40


class Result(Struct, frozen=True, kw_only=True):
    """What a verb returns."""

    _main_table: ClassVar[str | None] = None

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the result to a file.

        Args:
            path: Its suffix chooses the format. Every result can be `.json`, with the keys that `--json` prints.
                A decision can also be `.html`, `.md` or `.xml` (JUnit), and a sweep can be `.html`.
        """
        from slmgate.report.saving import save

        save(self, path)

    def to_pandas(self, table: str | None = None) -> Any:
        """One of the result's lists as a pandas frame. Nested keys become columns such as `candidate.output`.

        Args:
            table: The list's name, such as `reasons` or `changed`. The default is the main one: a decision's `rows`.
        """
        try:
            import pandas
        except ImportError:
            raise MissingExtraError.naming("to_pandas", "pandas") from None
        return pandas.json_normalize(self._records(table), max_level=1)

    def _records(self, table: str | None = None) -> list[dict[str, Any]]:
        lists = [name for name in self.__struct_fields__ if isinstance(getattr(self, name), list)]
        if table is not None and table not in lists:
            raise UsageError(f"A {type(self).__name__} has no table {table!r}. {suggest(table, lists)}")
        name = table or self._main_table
        items = msgspec.to_builtins(getattr(self, name) if name else [self], enc_hook=str)
        return [item if isinstance(item, dict) else {str(name): item} for item in items]

    def _facts(self) -> dict[str, str]:
        """What the repr shows. It counts the items of a list, and leaves nested values out."""
        values = {name: getattr(self, name) for name in self.__struct_fields__ if name != "format"}
        shown = {name: value for name, value in values.items() if not isinstance(value, Struct | dict | None)}
        return {name: _briefly(value) for name, value in shown.items()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {', '.join(f'{name}={value}' for name, value in self._facts().items())}>"

    def _repr_html_(self) -> str:
        from slmgate.report.notebook import notebook_html

        return notebook_html(self, self._records())


class Check(Result, frozen=True, kw_only=True):
    """A result that passes or fails. It passes exactly when its command exits with status 0."""

    @property
    def passed(self) -> bool:
        """Whether the check passed. This is also the result's truth value."""
        return not self._faults()

    def __bool__(self) -> bool:
        return self.passed

    def require(self) -> None:
        """Raises an `AssertionError` that says what is wrong, unless the check passed."""
        __tracebackhide__ = True  # pytest then points at the caller's line.
        if faults := self._faults():
            raise AssertionError("\n".join(faults))

    def _faults(self) -> Sequence[str]:
        """Why the check failed, in lines for people. Empty if it passed."""
        raise NotImplementedError


def _briefly(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{len(value):,} item{'s' * (len(value) != 1)}]"
    text = f"{value:.4g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
