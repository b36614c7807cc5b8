"""The one document that every format renders.

A builder says what there is to say, in blocks whose entries come most important first. A format only draws them.
`Items` and `Table` are the basic blocks. Any other can turn into those, for a format that cannot draw it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from slmgate.report import selection, wording
from slmgate.results.decision import Change, Row

T = TypeVar("T")

TERMS = {
    "critical": "A row that is held to the tolerance. Any other row blocks only if it collapses.",
    "tolerance": "The largest drop that the policy accepts (max_drop).",
    "95% interval": "The range of true changes that fit these examples. More examples make it narrower.",
    "underpowered": "The slice has too few examples for a verdict (min_slice).",
    "small-slice drop": "The slice has few examples, but so many of them got worse that chance is unlikely.",
    "thin evidence": "The score did not fall, but the examples cannot rule out a drop.",
    "marginal": "The change looks real by itself, but among this many rows it may be chance.",
    "McNemar p": "How often two equal models would split this unevenly into worse and better examples.",
    "mixed": "The example's score is the same, but one metric got better and another got worse.",
    "manifest": "The record of every input of a run: weights, runtime, settings, prompt, data and scorers.",
}


@dataclass(frozen=True)
class Block(Generic[T]):
    """A list of things of one kind.

    Attributes:
        noun: What one entry is called.
        most: How many entries the shortest format shows. None means all.
        left_out: How many more there are.
    """

    kind: ClassVar[str]
    entries: Sequence[T]
    _: KW_ONLY
    noun: str = "line"
    title: str = ""
    most: int | None = None
    left_out: int = 0

    def shortened(self, scale: float) -> Self:
        """The block with `scale` times `most` entries."""
        kept = self.entries if self.most is None else self.entries[: max(int(self.most * scale), 1)]
        return replace(self, entries=kept, left_out=self.left_out + len(self.entries) - len(kept))

    def basic(self) -> Iterator["Items | Table"]:
        """The same figures in basic blocks."""
        raise NotImplementedError

    @property
    def more(self) -> str:
        """A line on the entries that are left out, if there are any."""
        return f"{wording.count(self.left_out, 'more ' + self.noun)} in --html and --json" if self.left_out else ""


class Link(NamedTuple):
    """The changed examples behind a finding: those of a metric in a slice, or of one class."""

    task: str
    metric: str
    slice: str
    of_class: str | None = None


class Item(NamedTuple):
    """A labelled statement. Its texts may be a user's or a model's, and stay text.

    Attributes:
        tone: A level or a verdict, which gives its colour.
        tag: The rule or kind, as the JSON names it.
        quotes: Labelled texts that it is about, such as an input and two outputs.
        command: A command to run. No format breaks or cuts it.
        is_advice: Whether `text` is slmgate's own, so that backticks in it mark code.
    """

    label: str
    text: str
    tone: str = ""
    tag: str = ""
    quotes: Sequence[tuple[str, str]] = ()
    command: str | None = None
    link: Link | None = None
    is_advice: bool = False


@dataclass(frozen=True)
class Items(Block[Item]):
    kind = "items"

    def basic(self) -> Iterator["Items"]:
        yield self


@dataclass(frozen=True)
class Facts(Items):
    """Short labelled values, which a page can set side by side."""

    kind = "facts"


class Line(NamedTuple):
    """A table's row. `tone` colours its last cell."""

    cells: Sequence[str]
    tone: str = ""


@dataclass(frozen=True)
class Table(Block[Line]):
    """The columns named in `numbers` are set to the right."""

    kind = "table"
    headers: Sequence[str] = ()
    numbers: Sequence[str] = ()

    def basic(self) -> Iterator["Table"]:
        yield self

    def filled(self) -> "Table":
        """The table without its empty columns."""
        used = [at for at in range(len(self.headers)) if any(line.cells[at] for line in self.entries)]
        lines = [Line([line.cells[at] for at in used], line.tone) for line in self.entries]
        return replace(self, entries=lines, headers=[self.headers[at] for at in used])


class Share(NamedTuple):
    """A rate with its 95% interval, if it has one."""

    name: str
    rate: float
    lo: float | None
    hi: float | None
    note: str

    @property
    def interval(self) -> str:
        return "" if self.lo is None else f"{wording.percent(self.lo)} to {wording.percent(self.hi)}"


@dataclass(frozen=True)
class Shares(Block[Share]):
    """`guide` is a rate to compare them with."""

    kind = "shares"
    guide: float | None = None

    def basic(self) -> Iterator[Table]:
        lines = [Line([one.name, wording.percent(one.rate), one.interval, one.note]) for one in self.entries]
        yield Table(lines, ["", "%", "95% interval", ""], ["%", "95% interval"], title=self.title)


@dataclass(frozen=True)
class Curve(Block[tuple[float, float]]):
    """A figure after so many seconds."""

    kind = "curve"

    def basic(self) -> Iterator[Facts]:
        (start, first), (end, last) = self.entries[0], self.entries[-1]
        yield Facts([Item(self.title, f"{first:,.1f} after {start:.3g} s, and {last:,.1f} after {end:.3g} s")])


class Sized(NamedTuple):
    name: str
    megabytes: float
    row: Row


@dataclass(frozen=True)
class SizePlot(Block[Sized]):
    """The change in one task's score against the size of each build."""

    kind = "sizes"

    def basic(self) -> Iterator[Table]:
        headers = ["build", "MB", "score %", "change", "95% interval", "verdict"]
        lines = []
        for name, megabytes, row in self.entries:
            scores = [wording.percent(row.candidate), wording.points(row.delta), wording.interval(row)]
            lines.append(Line([name, f"{megabytes:,.0f}", *scores, wording.verdict(row)], selection.shown_verdict(row)))
        yield Table(lines, headers, headers[1:-1], title=self.title)


@dataclass(frozen=True)
class Forest(Block[Row]):
    """Rows with their intervals, of any number of tasks. `quiet` ones are only for a format with room for all."""

    kind = "forest"
    quiet: Sequence[Row] = ()
    noun: str = field(default="row", kw_only=True)

    def shortened(self, scale: float) -> Self:
        short = super().shortened(scale)
        return replace(short, quiet=(), left_out=short.left_out + len(self.quiet))

    @property
    def tasks(self) -> dict[str, list[Row]]:
        """The rows under each task's title."""
        groups = selection.by_task(self.entries).items()
        return {f"{task} (canary)" if rows[0].canary else task: rows for task, rows in groups}

    @property
    def terms(self) -> dict[str, str]:
        """The verdicts of these rows that need explaining."""
        used = {wording.VERDICTS[selection.shown_verdict(row)] for row in self.entries}
        used |= {"marginal" for row in self.entries if row.marginal}
        return {term: meaning for term, meaning in TERMS.items() if term in used}

    def basic(self) -> Iterator[Table | Facts]:
        headers = ["slice", "n", "baseline %", "candidate %", "change", "95% interval", "McNemar p", "verdict"]
        for title, rows in self.tasks.items():
            yield Table([self._line(row) for row in rows], headers, headers[1:-1], title=title)
        yield Facts([Item(term, meaning) for term, meaning in self.terms.items()])

    @staticmethod
    def _line(row: Row) -> Line:
        name = f"{wording.row_name(row)} (critical)" if row.critical else wording.row_name(row)
        return Line([name, *wording.figures(row), wording.verdict(row)], selection.shown_verdict(row))


@dataclass(frozen=True)
class Examples(Block[Change]):
    """Changed examples. `inverted` holds each task and metric of which less is better."""

    kind = "examples"
    inverted: frozenset[tuple[str, str]] = frozenset()
    noun: str = field(default="example", kw_only=True)

    def basic(self) -> Iterator[Items]:
        yield Items([self._item(change) for change in self.entries])

    def _item(self, change: Change) -> Item:
        direction, names = selection.direction(change, self.inverted), [change.task, change.id, *change.slices]
        quotes = list(wording.change_lines(change, wording.QUOTE).items())
        return Item(direction, wording.shorten("  ".join(names), wording.QUOTE), direction, quotes=quotes)


@dataclass(frozen=True)
class Section:
    """`id` is its anchor in a page, `aside` follows its title, and `notes` follow its blocks."""

    id: str
    title: str
    blocks: Sequence[Block[Any]]
    aside: str = ""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", [block for block in self.blocks if block.entries])


class Tile(NamedTuple):
    """A figure of some section, which a page repeats in large type."""

    label: str
    value: str
    note: str = ""
    tone: str = ""


@dataclass(frozen=True)
class Document:
    """A report. Its first screen is the ruling, the headline, the sides and the summary.

    Attributes:
        ruling: One word, such as `block` or `sound`. It is empty in a report that only measures.
        tone: The level that the ruling amounts to.
        sides: The models, each with a `tag` on its weights.
        summary: The worst that was found, what was proved, and the next step.
        records: Data in full, such as manifests, which only a page holds.
        closing: The ruling that a long report ends with, if that is not its own.
    """

    ruling: str
    tone: str
    headline: str
    sides: Sequence[Item] = ()
    summary: Sequence[Item] = ()
    sections: Sequence[Section] = ()
    tiles: Sequence[Tile] = ()
    records: dict[str, object] = field(default_factory=dict)
    closing: "Document | None" = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sections", [one for one in self.sections if one.blocks or one.notes])

    def shortened(self, scale: float = 1) -> "Document":
        """The document with every section, and with `scale` times as many entries as the shortest format shows."""
        sections = [replace(one, blocks=[block.shortened(scale) for block in one.blocks]) for one in self.sections]
        return replace(self, sections=sections)


def facts(lines: Sequence[tuple[str, str | None]]) -> Facts:
    """A block of those labelled `lines` that have a text."""
    return Facts([Item(label, text) for label, text in lines if text])
