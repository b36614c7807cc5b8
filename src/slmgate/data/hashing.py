"""A dataset's content hash. It does not depend on the file's format or on the order of the examples."""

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
    """A table cannot distinguish 12 from "12", or an empty cell from a missing one, so the hash does not either."""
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
