"""Which column of a row holds which part of an example."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.files.json_rows import too_deep
from slmgate.files.rows import column_name

INPUT_KEYS = ("input", "messages", "conversations", "prompt", "question", "text")
EXPECTED_KEYS = ("expected", "gold", "answer")
CHAT_KEYS = ("messages", "conversations")

# Keys that shapes add to an example.
RAW_INPUT = "input_column"  # what `{{ input }}` is in a task's own prompt, where the input joins several columns
PART_OF = "part_of"  # the conversation that gave this example and others
CALL = "call_number"  # which call of that conversation the example stops at; its last turn has none

_QUOTED = re.compile(r"""('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
_NUMPY_WORDS = re.compile(r"\barray(?=\()|,\s*dtype=\w+")


class Columns(Struct, frozen=True, kw_only=True):
    """Where a file keeps the parts of an example, if not under the usual names. A dot descends into an object."""

    id: str | None = None
    input: str | None = None
    expected: str | None = None
    slices: tuple[str, ...] = ()

    @property
    def named(self) -> list[str]:
        """Every column that is named here."""
        return [name for name in (self.id, self.input, self.expected, *self.slices) if name]


USUAL = Columns()


@lru_cache(maxsize=256)
def keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    """Each key under its `column_name`. Where two differ only in spelling, the one that is spelt as usual wins."""
    return {column_name(key): key for key in sorted(keys, key=lambda key: key == column_name(key))}


def texts_in(value: Any) -> Iterator[str]:
    """Every text in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


def from_json(value: Any) -> Any:
    """The object or list that a text spells, or else the value as it is."""
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        decoded = msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return value
    return value if too_deep(decoded) else decoded


def from_cell(value: Any) -> Any:
    """As `from_json`, and also for a list or object that pandas wrote into a cell in Python's notation."""
    value = from_json(value)
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        return from_json(msgspec.json.encode(ast.literal_eval(_without_numpy(value))).decode())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return value


def _without_numpy(text: str) -> str:
    """NumPy prints `['a' 'b']` or `array(['a', 'b'], dtype=object)`. Python would read the first as one text."""
    pieces = _QUOTED.split(text)
    for place in range(0, len(pieces), 2):
        between_texts = 0 < place < len(pieces) - 1 and pieces[place].isspace()
        pieces[place] = "," if between_texts else _NUMPY_WORDS.sub("", pieces[place])
    return "".join(pieces)
