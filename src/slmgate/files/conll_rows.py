"""Sentences of a CoNLL file: a token and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from slmgate.files.rows import Reading, SourceRow, row_error
from slmgate.files.text import format_of, text_lines

TAG = re.compile(r"O|[BIESLU]-\S+")

_COMMENT = re.compile(r"-DOCSTART-|# ?[\w.]+ ?[=:] |# id ")
_SAMPLE_LINES = 200
_SUFFIXES = (".txt", ".tsv", ".train", ".dev", ".test", ".testa", ".testb", "")


def is_conll(path: Path, reading: Reading) -> bool:
    """Whether a text file starts as CoNLL does. These files seldom have a suffix of their own."""
    if format_of(path) not in _SUFFIXES or not path.is_file() or reading.columns:
        return False
    lines = islice(text_lines(path, reading.encoding), _SAMPLE_LINES)
    fields = [line.split() for line in lines if line.strip() and not _COMMENT.match(line)]
    column = _tag_column(fields)
    return column is not None and any(line[column] != "O" for line in fields)


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    """A row of `tokens` and `ner_tags` for each sentence."""
    numbered = enumerate(text_lines(path, reading.encoding, reading.bounded), 1)
    lines = ((number, line.split()) for number, line in numbered if not _COMMENT.match(line))
    for filled, group in groupby(lines, key=lambda line: bool(line[1])):
        if not filled:
            continue
        numbers, fields = zip(*group, strict=True)
        column = _tag_column(list(fields))
        if column is None:
            raise row_error(path, numbers[0], "each line of this sentence needs a token, and a tag such as O or B-LOC.")
        counted = all(len(line) > 2 and line[0] == str(place) for place, line in enumerate(fields, 1))
        tokens = [line[1 if counted or column == 0 else 0] for line in fields]
        yield SourceRow(numbers[0], {"tokens": tokens, "ner_tags": [line[column] for line in fields]})


def _tag_column(fields: list[list[str]]) -> int | None:
    """The last column that holds only tags."""
    width = min(map(len, fields), default=0)
    columns = range(-1, -width, -1) if width > 2 else (-1, 0) if width == 2 else ()
    return next((column for column in columns if all(TAG.fullmatch(line[column]) for line in fields)), None)
