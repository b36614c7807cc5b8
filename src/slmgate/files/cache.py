"""A per-user cache of values that are slow to compute. It is safe to delete."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from slmgate.files.writing import replacing
from slmgate.records import digest

T = TypeVar("T")


def cache_folder() -> Path:
    return Path(os.environ.get("SLMGATE_CACHE") or platformdirs.user_cache_path("slmgate"))


def remembered(key: object, kind: type[T], find: Callable[[], T]) -> T:
    """The cached result of `find`, which must depend only on `key`."""
    path = cache_folder() / "facts" / digest(key)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    value = find()
    with suppress(OSError), replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(value))
    return value
