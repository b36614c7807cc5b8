"""The terminal's house style."""

import io
import sys
from collections.abc import Iterable
from typing import IO, Any, cast

from rich.console import Console
from rich.table import Table
from rich.text import Text

from slmgate.report import wording
from slmgate.report.ci_logs import defused

STYLES = {
    "pass": "green",
    "warn": "yellow",
    "block": "red",
    "inconclusive": "magenta",
    "note": "dim",
    "improved": "green",
    "regressed": "red",
    "small-slice-drop": "red",
    "minor-regression": "yellow",
    "possible-regression": "yellow",
    "thin-evidence": "",
    "no-significant-change": "",
    "underpowered": "dim",
}


def _tidied(text: str) -> str:
    """Rich pads each line of a table, which doubles the lines in a narrower log.

    This works on finished output, because the start of each line is known only after wrapping.
    """
    return defused("\n".join(line.rstrip(" ") for line in text.split("\n")))


class _TidyFile:
    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def write(self, text: str) -> int:
        return self._file.write(_tidied(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with status 1, which means a block."""
        raise BrokenPipeError

    @property
    def file(self) -> IO[str]:
        return cast("IO[str]", _TidyFile(super().file))

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        raise AttributeError("The console always writes to standard output.")

    def end_capture(self) -> str:
        return _tidied(super().end_capture())


console = _Console(markup=False, emoji=False, highlight=False)
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="backslashreplace")


def plain(text: object, style: str = "") -> Text:
    """Text that is shown as it is: no markup, no escape codes, and nothing that the terminal cannot encode."""
    encoded = wording.visible(str(text)).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style)


def table(*headers: str, right: Iterable[str] = ()) -> Table:
    """A table in slmgate's standard style. The columns named in `right` hold numbers."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    numeric = set(right)
    for header in headers:
        result.add_column(plain(header), justify="right" if header in numeric else "left", overflow="fold")
    return result


def heading(title: str, aside: str = "") -> None:
    console.print()
    console.print(plain(title, "bold").append_text(plain(f"  {aside}" if aside else "", "not bold dim")))


def grid(rows: Iterable[Iterable[Text]]) -> Table:
    """Labels on the left, and text that wraps on the right."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def more(total: int, shown: int, noun: str) -> None:
    if total > shown:
        console.print(plain(f"{wording.count(total - shown, 'more ' + noun)} in --html and --json", "dim"))
