"""A document as GitHub-flavoured Markdown that fits a pull-request comment."""

import re
from collections.abc import Iterator, Sequence

from slmgate.report import wording
from slmgate.report.document import Document, Item, Items, Line, Table
from slmgate.report.documents import document_of

# A comment on GitHub holds 65,536 characters.
_MOST_BYTES = 60_000
_SCALES = (4, 2, 1, 0.5, 0)
_LINE = 300

_SIGNS = {"pass": "✅", "warn": "⚠️", "block": "⛔", "inconclusive": "❔", "note": "\N{INFORMATION SOURCE}"}
_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
_MENTION = re.compile(r"[@#](?=\w)|:(?=[\w+-]+:)")
_SIMPLE = re.compile(r"\w[\w .,:=/+()-]*")
_STRONG = ("block", "regressed", "small-slice-drop")


def render_markdown(result: object) -> str:
    """The report of a `result`, with fewer entries in each list until it fits."""
    document = document_of(result)
    for scale in _SCALES:
        text = "\n\n".join(filter(None, _paragraphs(document.shortened(scale)))) + "\n"
        if len(text.encode()) <= _MOST_BYTES:
            break
    return text


def _paragraphs(document: Document) -> Iterator[str]:
    ruling = f"{_SIGNS[document.tone]} {document.ruling.upper()}: " if document.ruling else ""
    yield f"## {ruling}{_prose(document.headline)}"
    yield _items(document.summary)
    yield "\n".join(f"{side.label}: {_code(side.text)}, {side.tag}  " for side in document.sides)
    for section in document.sections:
        yield f"### {_prose(section.title)}"
        yield section.aside and f"({_prose(section.aside)})"
        for block in section.blocks:
            for basic in block.basic():
                yield basic.title and f"#### {_code(basic.title)}"
                yield _items(basic.entries) if isinstance(basic, Items) else _table(basic)
            yield block.more and f"_{block.more}._"
        yield from map(_prose, section.notes)


def _items(items: Sequence[Item]) -> str:
    lines = []
    for item in items:
        label = f"**{_prose(item.label)}**" if item.label else ""
        label += f" ({_code(item.tag)})" if item.tag else ""
        text = item.text if item.is_advice else _prose(item.text)
        lines.append(f"- {label}: {text}" if label else f"- \u2060{text}")  # The joiner keeps it from opening a block.
        lines += [f"  - {_prose(name)}: {_code(quote)}" for name, quote in item.quotes]
        if item.command:
            lines.append(f"  - {_code(item.command, len(item.command))}")
    return "\n".join(lines)


def _table(table: Table) -> str:
    def cells(line: Line) -> list[str]:
        first, *others = line.cells
        shown = [_code(first) if first else "", *map(_prose, others)]
        return [*shown[:-1], f"**{shown[-1]}**"] if line.tone in _STRONG else shown

    sides = ["--:" if name in table.numbers else "---" for name in table.headers]
    lines = [list(map(_prose, table.headers)), sides, *map(cells, table.entries)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    return _SYNTAX.sub(lambda found: f"&#{ord(found[0])};", text)


def _prose(text: str) -> str:
    """A word joiner stops GitHub from turning the text into mentions, issue links and emoji."""
    return _escaped(_MENTION.sub("\\g<0>\u2060", wording.shorten(text, 4 * _LINE)))


def _code(value: object, length: int = _LINE) -> str:
    text = wording.shorten(value, length)
    return f"`{text}`" if _SIMPLE.fullmatch(text) else f"<code>{_escaped(text)}</code>"
