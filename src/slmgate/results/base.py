"""What every result can do. Whatever renders one is declared in the entry-point group `slmgate.reports`."""

import os
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from msgspec import Struct

from slmgate.errors import MissingExtraError, UsageError
from slmgate.progress import log
from slmgate.settings import suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

_LONGEST_VALUE = 40
_NEVER_A_REPORT = re.compile(r"\.(jsonl|[ct]sv|xlsx|parquet|gz|ya?ml|lock|slmpack|gguf|py)")


class Result(Struct, frozen=True, kw_only=True):
    """What a verb returns."""

    _main_table: ClassVar[str | None] = None

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the result to a file.

        Args:
            path: Its suffix chooses the format. Every result can be `.json`, with the keys that `--json` prints.
                A decision, a status, a trace or a sweep can also be `.html` or `.md`, and a decision `.xml` (JUnit).
        """
        path = Path(path).expanduser()
        write_report(path, rendered(self, path))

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
        return _renderers()["notebook"].load()(self)  # type: ignore[no-any-return]

    def _text(self) -> str:
        """What the command line prints."""
        return _renderers()["text"].load()(self)  # type: ignore[no-any-return]


class PassOrFail(Result, frozen=True, kw_only=True):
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


def _renderers() -> "EntryPoints":
    """Each is a function from a result to text. That of a file is named by its suffix, such as `suffix.html`."""
    from importlib.metadata import entry_points

    return entry_points(group="slmgate.reports")


def rendered(result: Result, path: Path) -> str:
    """The `result` in the format that the suffix of `path` asks for."""
    if (suffix := path.suffix.lower()) == ".json":
        return msgspec.json.format(msgspec.json.encode(result, enc_hook=os.fspath)).decode() + "\n"
    known = {one.name.removeprefix("suffix"): one for one in _renderers() if one.name.startswith("suffix.")}
    if suffix not in known:
        raise UsageError(f"{path}: the suffix of a saved result must be one of .json, {', '.join(known)}.")
    return known[suffix].load()(result)  # type: ignore[no-any-return]


def write_report(path: Path, text: str) -> None:
    """Writes in place, since the path may be a job summary or a pipe that another program holds open."""
    suffix = path.suffix.lower()
    if path.is_file() and (_NEVER_A_REPORT.fullmatch(suffix) or (suffix == ".json" and not text.startswith("{"))):
        raise UsageError(f"{path} exists, and its name is not that of such a report. Name another file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"{path}: the report cannot be written: {error.strerror}.") from None
    log.info("Wrote %s", path)


def _briefly(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{len(value):,} {'item' if len(value) == 1 else 'items'}]"
    text = f"{value:.4g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
