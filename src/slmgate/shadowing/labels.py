"""The labels of a task's traffic, in a JSON Lines file for the team to commit."""

import getpass
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from msgspec import Struct

from slmgate.files.rows import read_rows, row_error
from slmgate.files.writing import replacing
from slmgate.records import digest
from slmgate.scorers.base import Answer

FOLDER = "shadow-labels"


class Label(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What someone said of one input, which `key` names by its hash.

    It gives the gold, or says which answers are right and wrong, or which were skipped. `model` marks a judge's
    label, and holds the key of that judge's calibration.
    """

    id: str
    key: str
    expected: Any = None
    right: list[Answer] = []
    wrong: list[Answer] = []
    skipped: list[Answer] = []
    by: str = ""
    model: str | None = None
    time: str = ""

    @property
    def content(self) -> str:
        """The same for two labels that say the same."""
        marked = [sorted(map(digest, answers)) for answers in (self.right, self.wrong, self.skipped)]
        return digest([self.expected, marked, self.model])


def current_user() -> str:
    """Who gave a label that names nobody."""
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return "unknown"


class LabelFile:
    """Rows are only added, and a later label corrects an earlier one. Several processes may use one file at once."""

    def __init__(self, root: Path, task: str, locks: Path) -> None:
        name = re.sub(r"[^\w.-]", "_", task)
        self.path = root / FOLDER / f"{name}.jsonl"
        self._lock = FileLock(locks / f"{FOLDER}-{name}.lock")

    def stamp(self) -> tuple[int, ...]:
        """Changes whenever the file does."""
        status = self.path.stat() if self.path.exists() else None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()

    def read(self) -> dict[str, list[Label]]:
        """Each input's labels, oldest first."""
        labels = defaultdict(list)
        for label in self._rows():
            labels[label.key].append(label)
        return dict(labels)

    def add(self, labels: Sequence[Label]) -> None:
        """Returns once the labels are on the disk. One that repeats its input's last label is left out."""
        if not labels:
            return
        with self._editing() as rows:
            last = {(row.key, row.model): row for row in rows}
            for label in labels:
                if (earlier := last.get((label.key, label.model))) is None or earlier.content != label.content:
                    rows.append(label)
                    last[label.key, label.model] = label

    def undo(self, key: str) -> bool:
        """Removes the last label that a person gave this input, and says whether there was one."""
        with self._editing() as rows:
            places = [place for place, row in enumerate(rows) if row.key == key and not row.model]
            if places:
                del rows[places[-1]]
        return bool(places)

    def _rows(self) -> Iterator[Label]:
        for row in read_rows(self.path) if self.path.exists() and self.path.stat().st_size else ():
            try:
                yield msgspec.convert(row.values, Label)
            except msgspec.ValidationError as error:
                raise row_error(self.path, row.line, f"this is not a label: {error}.") from None

    @contextmanager
    def _editing(self) -> Iterator[list[Label]]:
        """The file is replaced whole, so that neither a reader nor a crash finds half a row."""
        with self._lock:
            rows = list(self._rows())
            before = len(rows)
            yield rows
            if len(rows) != before:
                with replacing(self.path) as draft, draft.open("wb") as file:
                    file.write(msgspec.json.Encoder().encode_lines(rows))
                    file.flush()
                    os.fsync(file.fileno())
