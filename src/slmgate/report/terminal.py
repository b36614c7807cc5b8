"""The terminal: its house style, and a document in it."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, cast

from rich.console import Console
from rich.table import Table
from rich.text import Text

from slmgate.report import selection, wording
from slmgate.report.ci_logs import defused
from slmgate.report.document import Block, Document, Forest, Item, Items, Section
from slmgate.report.document import Table as Tabled
from slmgate.report.documents import document_of
from slmgate.report.selection import Axis
from slmgate.results.decision import Row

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
    "unknown": "dim",
    "worse": "red",
    "better": "green",
    "mixed": "yellow",
    "next": "bold",
    "": "dim",
}
_NARROWEST_BAR, _WIDEST_BAR = 7, 41
_WIDE = 100
_FEW_SECTIONS = 2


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


def grid(rows: Iterable[Iterable[Text]], width: int | None = None) -> Table:
    """Labels on the left, and text that wraps on the right."""
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(no_wrap=width is None, width=width, overflow="fold")
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def show(result: object) -> None:
    """Prints the report of a `result`. A long one ends with its ruling again, which has scrolled away by then."""
    document = document_of(result).shortened()
    _show_document(document)
    if document.ruling and len(document.sections) > _FEW_SECTIONS:
        console.print()
        console.print(_banner(document.closing or document))


def render_text(result: object) -> str:
    """What the command line prints of a `result`, without colours."""
    with console.capture() as captured:
        _show_document(document_of(result).shortened())
    return Text.from_ansi(captured.get()).plain


def _show_document(document: Document) -> None:
    console.print(_banner(document))
    width = max((min(len(side.text), 30) for side in document.sides), default=0)
    sides = [[plain(side.label, "dim"), _side(side, width)] for side in document.sides]
    if sides:
        console.print(grid(sides))
    if document.summary:
        console.print()
        show_items(document.summary)
    for section in document.sections:
        _show_section(section)


def _banner(document: Document) -> Text:
    badge = Text(document.ruling.upper(), f"bold reverse {STYLES[document.tone]}")
    return Text.assemble(badge, "  " if document.ruling else "", plain(document.headline, "bold"))


def _side(side: Item, width: int) -> Text:
    return Text.assemble(plain(side.text.ljust(width)), plain(f"  {side.tag}", STYLES[side.tone]))


def _show_section(section: Section) -> None:
    heading(section.title, section.aside)
    for block in section.blocks:
        show_block(block)
    for note in section.notes:
        console.print(plain(note))


def show_block(block: Block[Any]) -> None:
    """Prints one `block` of a document."""
    if isinstance(block, Forest):
        _show_forest(block)
    else:
        for basic in block.basic():
            if basic.title:
                console.print(plain(basic.title, "bold"))
            if isinstance(basic, Items):
                show_items(basic.entries)
            else:
                _show_table(basic)
    if block.more:
        console.print(plain(block.more, "dim"))


def show_items(items: Sequence[Item]) -> None:
    """Prints the `items`. A command stays on one line, so that it can be copied."""
    labels = [label for item in items for label in (item.label, *(f"  {name}" for name, _ in item.quotes))]
    width = min(max((plain(label).cell_len for label in labels), default=0), console.width // 2)
    for item in items:
        text = Text.assemble(plain(item.text), plain(f" [{item.tag}]" if item.tag else "", "dim"))
        quotes = [[plain(f"  {label}", "dim"), plain(quote)] for label, quote in item.quotes]
        console.print(grid([[plain(item.label, STYLES[item.tone]), text], *quotes], width) if width else text)
        if item.command:
            console.print(plain(" " * (width + 2) + item.command, "cyan"), soft_wrap=True)


def _show_table(block: Tabled) -> None:
    """A table that is too wide becomes a list, because narrow columns break words."""
    rows = [[plain(cell) for cell in line.cells] for line in block.entries]
    widths = [max(text.cell_len for text in column) for column in zip(map(plain, block.headers), *rows, strict=True)]
    gap = min(2, (console.width - sum(widths)) // (len(widths) - 1))
    if gap < 1:
        items = []
        for (first, *others), tone in block.entries:
            cells = [f"{name} {cell}".strip() for name, cell in zip(block.headers[1:], others, strict=True) if cell]
            items.append(Item(first, "; ".join(cells), tone))
        show_items(items)
        return
    shown = table(*block.headers, right=block.numbers)
    shown.padding = (0, gap, 0, 0)
    for texts, line in zip(rows, block.entries, strict=True):
        texts[-1].style = STYLES[line.tone] if line.tone else ""
        shown.add_row(*texts)
    console.print(shown)


def _show_forest(forest: Forest) -> None:
    for title, rows in forest.tasks.items():
        console.print(Text("\n").join(_lines(title, rows)))
    _, _, zero, limit = _glyphs()
    marginal = "  ? marginal" if "marginal" in forest.terms else ""
    console.print(plain(f"{zero} zero  {limit} tolerance  * critical{marginal}", "dim"))
    for term, meaning in forest.terms.items():
        console.print(plain(f"{term.capitalize()}: {meaning}", "dim"))


def _lines(title: str, rows: list[Row]) -> Iterator[Text]:
    """The bars take the room that the other columns leave. A name that would take theirs gets a line of its own."""
    headers = ["n", "base", "cand", "diff", "95% interval", "McNemar p"][: 6 if console.width >= _WIDE else 5]
    figures = [headers, *(wording.figures(row, "..")[: len(headers)] for row in rows)]
    names, verdicts = [plain(wording.shorten(title, 80))], [plain("verdict")]
    for row in rows:
        label = wording.shorten(wording.row_name(row), 80) + ("*" if row.critical else "")
        names.append(plain(label, "bold" if selection.leads(row) else ""))
        shown = selection.shown_verdict(row)
        verdicts.append(plain(wording.VERDICTS[shown] + ("?" if row.marginal else ""), STYLES[shown]))
    taken = [max(map(len, column)) for column in zip(*figures, strict=True)]
    room = console.width - sum(taken) - len(taken) - max(map(len, verdicts)) - 2
    name_width = max((name.cell_len for name in names if name.cell_len <= room - _NARROWEST_BAR), default=0)
    bar_width, axis = max(min(room - name_width, _WIDEST_BAR), 3), Axis.around(rows)
    bars = [Text(), *(_bar(row, axis, bar_width) for row in rows)]
    for name, cells, bar, verdict in zip(names, figures, bars, verdicts, strict=True):
        style = "bold" if cells is headers else ""
        if name.cell_len > name_width:
            yield Text.assemble(name, style=style)
            name = Text()
        name.align("left", name_width)
        bar.align("left", bar_width)
        yield Text(" ", style).join([name, *map(Text, map(str.rjust, cells, taken)), bar, verdict])


def _glyphs() -> tuple[str, str, str, str]:
    """The interval, the estimate, zero and the tolerance."""
    return ("=", "o", "|", ":") if console.options.ascii_only else ("━", "●", "│", "┊")


def _bar(row: Row, axis: Axis, width: int) -> Text:
    def column(value: float) -> int:
        return round(axis.share(value) * (width - 1))

    if row.lo is None or row.hi is None:
        return Text()
    line, dot, zero, limit = _glyphs()
    style = STYLES[selection.shown_verdict(row)]
    beside_zero = column(0) + (1 if row.lower_is_better else -1)
    bound = column(selection.tolerance(row))
    marks = {beside_zero if row.max_drop and bound == column(0) else bound: (limit, "dim")}
    marks |= dict.fromkeys(range(column(row.lo), column(row.hi) + 1), (line, style))
    marks[column(0)] = (zero, "dim")
    if row.delta is not None:
        marks[column(row.delta)] = (dot, style)
    return Text.assemble(*(marks.get(at, " ") for at in range(width)))
