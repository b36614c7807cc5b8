"""Atomic writes, so that a reader or a crash never sees half a file."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds."""
    if path.exists() and not path.is_file() and not path.is_dir():
        yield path  # a pipe or a device, such as /dev/stdout, must not be replaced
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:12]}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
