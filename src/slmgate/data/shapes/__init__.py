"""Well-known shapes of data, each with a small reader that gives rows with an `input` and an `expected`.

A reader keeps the columns that a prompt could use. To add a shape, write its reader and add a line to `SHAPES`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from slmgate.data.columns import Columns
from slmgate.data.shapes import conversations, promptfoo, questions, tagging
from slmgate.data.shapes.row import LeftOutError, Row
from slmgate.files.rows import SourceRow, lookup, row_error
from slmgate.progress import log


class Shape(NamedTuple):
    """`fits` looks only at the names of a row's columns. `read` raises ValueError, with the cause, for a bad row."""

    name: str
    fits: Callable[[Row], bool]
    read: Callable[[Row], Iterable[Row]]


# Each shape that fits is applied to what those above it gave: a request log may hold a tool conversation.
SHAPES = (
    Shape("OpenAI request log", conversations.is_request, conversations.read_request),
    Shape("xLAM", conversations.is_xlam, conversations.read_xlam),
    Shape("MT-bench", conversations.is_mt_bench, conversations.read_mt_bench),
    Shape("promptfoo tests", promptfoo.fits, promptfoo.read),
    Shape("tagged tokens", tagging.fits, tagging.read),
    Shape("SQuAD", questions.is_squad_article, questions.read_squad_article),
    Shape("extractive question", questions.is_extractive, questions.read_extractive),
    Shape("Alpaca", questions.is_alpaca, questions.read_alpaca),
    Shape("multiple choice", questions.is_multiple_choice, questions.read_multiple_choice),
    Shape("preference", conversations.is_preference, conversations.read_preference),
    Shape("KTO", conversations.is_kto, conversations.read_kto),
    Shape("prompt and completion", questions.is_completion, questions.read_completion),
    Shape("tool conversation", conversations.is_tool_conversation, conversations.read_tool_conversation),
)


def shaped(path: Path, rows: Iterable[SourceRow], columns: Columns) -> Iterator[SourceRow]:
    """The rows as their shapes read them. Rows that are left out are counted in a warning."""
    fitting: dict[tuple[str, ...], list[int]] = {}
    left_out: Counter[str] = Counter()

    def read(row: Row, first: int) -> Iterator[Row]:
        keys = tuple(row.values)
        if keys not in fitting:
            fitting[keys] = [place for place, shape in enumerate(SHAPES) if shape.fits(row)]
        place = next((place for place in fitting[keys] if place >= first), None)
        if place is None:
            yield row
            return
        shape = SHAPES[place]
        try:
            parts = list(shape.read(row))
        except LeftOutError as cause:
            left_out[str(cause)] += 1
            return
        except (AttributeError, LookupError, TypeError):
            raise ValueError(f"the columns are those of the shape {shape.name!r}, but the values are not.") from None
        for part in parts:
            yield from read(part, place + 1)

    for source in with_paths(rows, columns):
        if fitting.get(tuple(source.values)) == []:
            yield source
            continue
        try:
            for row in read(Row(source.values, columns), 0):
                yield SourceRow(source.line, row.values, source.typed)
        except ValueError as error:
            raise row_error(path, source.line, str(error)) from None
    for cause, count in left_out.items():
        log.warning("%s: %s left out because %s.", path, "1 row was" if count == 1 else f"{count:,} rows were", cause)


def with_paths(rows: Iterable[SourceRow], columns: Columns) -> Iterator[SourceRow]:
    """The rows with a column for each dotted path that the user named."""
    paths = [name for name in columns.named if "." in name]
    if not paths:
        yield from rows
        return
    for row in rows:
        found = {path: lookup(row.values, path) for path in paths if not Row(row.values, columns).has(path.lower())}
        nested = {path: value for path, value in found.items() if value is not None}
        yield SourceRow(row.line, row.values | nested, row.typed) if nested else row
