"""Which column of a row holds which part of an example."""

import ast
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.files.rows import column_name
from slmgate.files.rows import from_json as from_json
from slmgate.records import as_text

INPUT_KEYS = ("input", "messages", "conversations", "prompt", "question", "text")
EXPECTED_KEYS = ("expected", "gold", "answer")
CHAT_KEYS = ("messages", "conversations")
# Names that only a right answer has, and those that a model's own answer has too.
RIGHT_KEYS = (
    *("target", "reference", "ideal", "ground_truth", "label"),
    *("expected_output", "expected_answer", "correct_answer", "reference_answer", "gold_answer", "ground_truths"),
)
COMPLETION_KEYS = ("completion", "output", "response")
ANNOTATION_KEYS = ("labels", "cats", "intent", "entities", "spans")
LOGGED_KEYS = ("output", "logged_output", "response", "completion", "predict", "prediction")

# Keys that shapes add to an example.
RAW_INPUT = "input_column"  # what `{{ input }}` is in a task's own prompt, where the input joins several columns
PART_OF = "part_of"  # the conversation that gave this example and others
CALL = "call_number"  # which call of that conversation the example stops at; its last turn has none

_SHOWN_COLUMNS = 20
_SHOWN_CANDIDATES = 5
_QUOTED = re.compile(r"""('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
_NUMPY_WORDS = re.compile(r"\barray(?=\()|,\s*dtype=\w+")


class Columns(Struct, frozen=True, kw_only=True):
    """Where a file keeps the parts of an example, if not under the usual names. Each is a column or a path."""

    id: str | None = None
    input: str | None = None
    expected: str | None = None
    slices: tuple[str, ...] = ()
    images: bool = True  # whether a column `image` or `images` is a part of the input

    @property
    def named(self) -> list[str]:
        """Every column that is named here."""
        return [name for name in (self.id, self.input, self.expected, *self.slices) if name]


USUAL = Columns()


@lru_cache(maxsize=256)
def keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    """Each key under its `column_name`. Where two differ only in spelling, the one that is spelt as usual wins."""
    return {column_name(key): key for key in sorted(keys, key=lambda key: key == column_name(key))}


def gold_candidates(keys: tuple[str, ...]) -> list[str]:
    """The columns that could be the gold in a row that has none of the `EXPECTED_KEYS`."""
    named = keys_by_name(keys)
    usual = [named[name] for name in (*RIGHT_KEYS, *COMPLETION_KEYS) if name in named]
    return usual or [named[name] for name in ANNOTATION_KEYS if name in named]


def shown_row(row: dict[str, Any]) -> str:
    """A line for each column. Each stands behind a bar, so that a CI log cannot take it for a command."""
    cells = [(key[:30], as_text(value)[:80]) for key, value in islice(row.items(), _SHOWN_COLUMNS)]
    width = max((len(key) for key, _ in cells), default=0)
    return "\n".join(f"  | {' '.join(key.split()):<{width}} | {' '.join(text.split())}" for key, text in cells)


def asking(cause: str, row: dict[str, Any], part: str, candidates: Sequence[str]) -> str:
    """The message for what only the user can settle: the cause, the row, and how to name a part of it.

    Args:
        cause: What is unclear, as a sentence.
        row: A row that shows it.
        part: The option that settles it, such as `expected`.
        candidates: The values that the option could take.
    """
    lines = [cause, shown_row(row)]
    lines.append("Say which is meant, with an option of `slmgate init` or `data add`, or with a key of the task:")
    for name in candidates[:_SHOWN_CANDIDATES] or ["COLUMN"]:
        written = name if re.fullmatch(r"\w[\w.-]*", name) else json.dumps(name, ensure_ascii=False)
        lines.append(f"  --{part} {shlex.quote(name)}    or    columns: {{{part}: {written}}}")
    return "\n".join(lines)


def texts_in(value: Any) -> Iterator[str]:
    """Every text in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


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
