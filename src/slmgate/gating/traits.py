"""Properties of an untagged example, as phrases that complete "N losses have".

A mark is present or absent. A measure is a number, keyed by its two phrases for "at most {}" and "more than {}".
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from slmgate.records import Example

Marks = Callable[[Example], set[str]]
Measures = Callable[[Example], dict[tuple[str, str], float]]

_WORD = re.compile(r"[^\W\d_]{2,30}")
_LONGEST_VALUE = 40
_LARGEST_NUMBER = 1e15


def _text(example: Example) -> str:
    if isinstance(example.input, str):
        return example.input
    return "\n".join(str(message.get("content") or "") for message in example.input)


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of an expected answer, each named with its article."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, path)
    elif path:
        yield f"{'an' if path[0].lower() in 'aeio' else 'a'} {path}", value
    elif value is not None:
        yield "an expected answer", value


def _lengths(example: Example) -> dict[tuple[str, str], float]:
    texts = [(name, value) for name, value in _fields(example.expected) if isinstance(value, str)]
    texts += [("an input", _text(example))] if example.input else []
    return {(f"{name} of at most {{}} characters", f"{name} longer than {{}} characters"): len(v) for name, v in texts}


def _amounts(example: Example) -> dict[tuple[str, str], float]:
    numbers = [(name, v) for name, v in _fields(example.expected) if type(v) in (int, float)]
    return {(f"{name} of at most {{}}", f"{name} above {{}}"): v for name, v in numbers if abs(v) < _LARGEST_NUMBER}


def _digits(example: Example) -> dict[tuple[str, str], float]:
    runs = [len(run) for run in re.findall(r"\d+", _text(example))]
    return {
        ("at most {} digits in the input", "more than {} digits in the input"): sum(runs),
        ("no number of more than {} digits", "a number of more than {} digits in the input"): max(runs, default=0),
    }


def _values(example: Example) -> set[str]:
    return {
        f"{name} that is null" if value is None else f"{name} of {value!r}"
        for name, value in _fields(example.expected)
        if len(str(value)) <= _LONGEST_VALUE
    }


def _characters(example: Example) -> set[str]:
    return {f"{kind} in the input" for kind in map(_kind, set(_text(example))) if kind}


@cache
def _kind(character: str) -> str | None:
    if character.isdigit():
        return "digits"
    if character == "\n":
        return "a line break"
    if not character.isalpha():
        return f"the character {character!r}" if unicodedata.category(character)[0] in "PS" else None
    script = unicodedata.name(character, "unnamed").split()[0]
    if script == "LATIN":
        return "Latin letters" if character.isascii() else "accented letters"
    return f"{script if script == 'CJK' else script.title()} characters"


def _words(example: Example) -> set[str]:
    return {f"the word {word!r} in the input" for word in _WORD.findall(_text(example).lower())}


MARKS: list[Marks] = [_values, _characters, _words]
MEASURES: list[Measures] = [_lengths, _amounts, _digits]
