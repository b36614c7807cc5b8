"""Atomic writes, so that a reader or a crash never sees half a file."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds. The mode stays, and so does a link."""
    if path.exists() and not path.is_file() and not path.is_dir():
        yield path  # a pipe or a device, such as /dev/stdout, must not be replaced
        return
    target = path.resolve() if path.is_symlink() else path
    target.parent.mkdir(parents=True, exist_ok=True)
    # A kill leaves the draft behind, so it lies in a private folder that git ignores.
    drafts = Path(tempfile.mkdtemp(prefix=".draft-", dir=target.parent))
    draft = drafts / f"new.{path.name}"
    try:
        (drafts / ".gitignore").write_text("*\n")
        yield draft
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
        shutil.rmtree(drafts, ignore_errors=True)
