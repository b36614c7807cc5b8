"""A dataset's content hash, which names what the examples say and not how a file spelt or ordered them."""

import hashlib
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import msgspec

from slmgate.data.examples import spelled
from slmgate.records import Example

_encode = msgspec.json.Encoder(order="sorted").encode


def content_hash(examples: Iterable[Example]) -> str:
    hashed = hashlib.sha256()
    for example in sorted(examples, key=attrgetter("id")):
        hashed.update(_encode(content(example)))
    return hashed.hexdigest()


def content(example: Example) -> dict[str, Any]:
    """A table cannot tell 12 from "12", nor an empty cell from a missing one, so neither does this."""
    return {
        "id": example.id,
        "input": example.input,
        "expected": _untyped(example.expected),
        "slices": example.slices,
        "source": example.source,
        "label_version": example.label_version,
        "split": example.split,
        "extra": {key: _untyped(value) for key, value in example.extra.items() if value != ""},
    }


def _untyped(value: Any) -> Any:
    return spelled(value) if isinstance(value, int | float) else value
