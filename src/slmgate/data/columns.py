"""Which column of a row holds which part of an example."""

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
    import ast
    import io
    import tokenize
    from itertools import pairwise

    try:
        # NumPy prints no commas, and Python would join such texts into one.
        tokens = (token for token in tokenize.generate_tokens(io.StringIO(value).readline) if token.string.strip())
        if any(one.type == other.type == tokenize.STRING for one, other in pairwise(tokens)):
            return value
        return from_json(msgspec.json.encode(ast.literal_eval(value)).decode())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
        return value
