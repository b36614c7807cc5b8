"""A per-user cache of facts that are slow to find. Deleting it loses only time."""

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
    """The result of `find`, which must follow from `key` alone."""
    path = cache_folder() / "facts" / digest(key)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    value = find()
    with suppress(OSError), replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(value))
    return value
