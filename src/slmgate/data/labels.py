"""The one store of labels: JSON Lines files that only grow, and that merge in git line by line."""

import getpass
import os
import re
import secrets
import socket
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import msgspec
from filelock import FileLock
from msgspec import Struct
from msgspec.structs import replace

from slmgate.errors import DataError
from slmgate.files.rows import parse_json, row_error
from slmgate.files.text import text_lines
from slmgate.files.writing import replacing
from slmgate.progress import log
from slmgate.records import Answer, as_text, digest

SHADOWS, SHEETS, CORRECTIONS = "shadow-labels", "slmgate-labels/sheets", "slmgate-labels/corrections"
_GIT_FILES = {".gitattributes": "*.jsonl merge=union", ".gitignore": ".lock"}
# Both sides of a conflict are labels, so a merge that was made without the attribute needs no repair.
_NO_ENTRY = re.compile(r"\s*$|([<|=>])\1{6}")


class Label(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What someone said of one input. One that says nothing is a skip.

    Attributes:
        id: The input's id, for people who read the file.
        key: What names the input in every log, sheet and clone.
        expected: The gold, or a person's verdict on a row of a judge's sheet.
        right: The answers that were marked as right. `wrong` and `skipped` are the others that were shown.
        incident: Whether the example is to become an incident.
        model: For a judge's label, the key of its calibration.
        entry: This line's own id. A line that an earlier release wrote has none, and gets its hash.
        revision: One more than that of any entry that its author had for this key, so that no clock decides the order.
        source: The file that it was typed into.
        over: The entry that its cell showed before.
        undoes: The entry that this one takes back.
        publishes: The entry that has gone into a version of a dataset.
    """

    id: str
    key: str
    expected: Any = None
    right: list[Answer] = []
    wrong: list[Answer] = []
    skipped: list[Answer] = []
    incident: bool = False
    by: str = ""
    model: str | None = None
    time: str = ""
    entry: str = ""
    revision: int = 0
    source: str = ""
    over: str = ""
    undoes: str = ""
    publishes: str = ""

    @property
    def is_skip(self) -> bool:
        return self.expected is None and not (self.right or self.wrong or self.incident)

    @property
    def content(self) -> str:
        """The same for two labels that say the same, also after a spreadsheet has saved one of them."""
        gold = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", as_text(self.expected)))
        marked = [sorted(map(digest, answers)) for answers in (self.right, self.wrong, self.skipped)]
        return digest([self.expected is None, gold, marked, self.incident, self.model])

    def contradicts(self, other: "Label") -> bool:
        """Whether the two cannot both hold. Marks on different answers can."""
        if self.is_skip or other.is_skip or self.content == other.content:
            return False
        if self.expected is None and other.expected is None:
            return any(one in other.wrong for one in self.right) or any(one in other.right for one in self.wrong)
        return True


class LabelledMeanwhileError(DataError):
    """Someone gave this input another label, which the person has not seen."""


def current_user() -> str:
    """Who gave a label that names nobody."""
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return "unknown"


class LabelFile:
    """The labels of one task's traffic, one sheet or one dataset's corrections. Several processes may use it at once.

    Args:
        folder: Where the file is, or will be.
        name: What the labels are of.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / (re.sub(r"[^\w.-]", "_", name) + ".jsonl")
        self._lock = FileLock(folder / ".lock")
        self._stamp: tuple[int, ...] = ()
        self._history: dict[str, list[Label]] = {}
        self._standing: dict[str, list[Label]] = {}

    def read(self) -> dict[str, list[Label]]:
        """Each key's labels that are neither undone nor published, oldest first. It is one object until they change."""
        if (stamp := stamp_of(self.path)) != self._stamp:
            self._history = _in_order(self._lines())
            ended = {one.undoes or one.publishes for entries in self._history.values() for one in entries}
            self._standing = {
                key: [one for one in entries if not (one.undoes or one.publishes or one.entry in ended)]
                for key, entries in self._history.items()
            }
            self._stamp = stamp
        return self._standing

    def current(self) -> dict[str, Label]:
        """Each key's latest label by a person, other than a skip."""
        return {key: one for key, labels in self.read().items() for one in labels if not (one.model or one.is_skip)}

    def add(self, labels: Sequence[Label]) -> list[Label]:
        """Appends the `labels`, all or none, and returns them as entries once they are on the disk."""
        if not labels:
            return []
        with self.locked():
            self.read()
            time, added = datetime.now(UTC).isoformat(timespec="milliseconds"), []
            revisions = {key: max(one.revision for one in entries) for key, entries in self._history.items()}
            for label in labels:
                revision = revisions[label.key] = revisions.get(label.key, 0) + 1
                # The letter keeps a spreadsheet from taking the id for a number.
                entry, by = f"k{secrets.token_hex(6)}", label.by or current_user()
                added.append(replace(label, entry=entry, revision=revision, time=time, by=by))
            before = self.path.read_bytes() if self.path.exists() else b""
            # The file is replaced whole, so that neither a reader nor a crash finds half a line.
            with replacing(self.path) as draft, draft.open("wb") as file:
                file.write(_with_line_end(before) + msgspec.json.Encoder().encode_lines(added))
                file.flush()
                os.fsync(file.fileno())
        return added

    def give(self, label: Label, seen: str) -> Label:
        """Adds a `label`, unless it contradicts another than the entry that its author has `seen`."""
        with self.locked():
            if (other := self.current().get(label.key)) and other.entry != seen and label.contradicts(other):
                raise LabelledMeanwhileError(f"{other.by} has labelled this differently in the meantime.")
            return self.add([label])[0]

    def undo(self, entry: str, by: str = "") -> bool:
        """Takes back one `entry` in the name of `by`, and says whether it still stood."""
        with self.locked():
            found = (one for labels in self.read().values() for one in labels if one.entry == entry)
            return bool(self.add([Label(id=one.id, key=one.key, by=by, undoes=entry) for one in found]))

    def unread(self, typed: Sequence[Label], path: Path, *, is_sheet: bool = True) -> list[Label]:
        """Those labels that are news, among all that are `typed` in the file at `path`.

        A cell that was read before is none, so an old file undoes no correction. A sheet's cell is also known
        from any copy of that sheet, and it can be changed back only where it was changed.
        """
        source = digest([socket.gethostname(), str(path.resolve())])[:8] if is_sheet else path.name
        current = self.current()

        def is_news(label: Label) -> bool:
            history = self._history.get(label.key, [])
            if not is_sheet:
                return label.content not in [one.content for one in history if one.source == source][-1:]
            if any(one.entry == label.over and one.content == label.content for one in history):
                return False
            in_this_cell = [one for one in history if one.over == label.over and (one.source or not one.revision)]
            now = current.get(label.key)
            if now in in_this_cell and now and now.source == source and not label.is_skip:
                return now.content != label.content
            return all(one.content != label.content for one in in_this_cell)

        return [replace(label, source=source) for label in typed if is_news(label)]

    def keep(self, typed: Sequence[Label], path: Path, *, is_sheet: bool = True) -> list[Label]:
        """Adds what is `unread`, and says where the file and the store disagreed."""
        if not typed:
            return []
        with self.locked():
            before, news = self.current(), self.unread(typed, path, is_sheet=is_sheet)
            added, after = self.add(news), self.current()
        others = ((one, before[one.key]) for one in added if one.key in before and before[one.key].entry != one.over)
        overruled = [old for new, old in others if old.source != new.source and new.contradicts(old)]
        _warn(f"{path} replaces the labels that were given elsewhere for", overruled)
        older = [after[one.key] for one in typed if one.key in after and one.contradicts(after[one.key])]
        _warn(f"{path} holds older labels than {self.path}, whose later ones count, for", older)
        return added

    def warn_of_disputes(self) -> None:
        """Names the inputs that two clones labelled differently before they were merged."""
        latest = ([one for one in labels if not (one.model or one.is_skip)][-2:] for labels in self.read().values())
        pairs = (pair for pair in latest if len(pair) == 2)
        disputed = [new for old, new in pairs if 0 < old.revision == new.revision and new.contradicts(old)]
        _warn(f"{self.path} holds different labels from two clones. The later one counts for", disputed)

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Keeps other processes from adding between a look and an addition."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            for name, line in _GIT_FILES.items():
                path = self.path.with_name(name)
                if line.encode() not in (text := path.read_bytes() if path.exists() else b"").splitlines():
                    with replacing(path) as draft:
                        draft.write_bytes(_with_line_end(text) + f"{line}\n".encode())
            yield self

    def _lines(self) -> Iterator[Label]:
        for number, line in enumerate(text_lines(self.path, "utf-8-sig") if self.path.exists() else (), 1):
            if not _NO_ENTRY.match(line):
                try:
                    yield msgspec.convert(parse_json(self.path, number, line), Label)
                except msgspec.ValidationError as error:
                    raise row_error(self.path, number, f"this is not a label: {error}.") from None


def stamp_of(path: Path) -> tuple[int, ...]:
    """Changes whenever the file at `path` does."""
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


def _in_order(lines: Iterator[Label]) -> dict[str, list[Label]]:
    """Each key's entries, in an order that no merge changes. A line with no id follows all that stands above it."""
    placed: dict[str, dict[str, tuple[tuple[int, bool, str, str], Label]]] = defaultdict(dict)
    copies: Counter[str] = Counter()
    for label in lines:
        own = placed[label.key]
        if label.entry:
            own[label.entry] = (label.revision, False, label.time, label.entry), label
        else:
            copies[content := digest(label)] += 1
            entry, revision = f"k{digest([content, copies[content]])[:12]}", (one.revision for _, one in own.values())
            own[entry] = (max(revision, default=0), True, "", ""), replace(label, entry=entry)
    return {key: [label for _, label in sorted(own.values(), key=lambda pair: pair[0])] for key, own in placed.items()}


def _with_line_end(text: bytes) -> bytes:
    return text + b"\n" if text and not text.endswith(b"\n") else text


def _warn(problem: str, labels: Sequence[Label]) -> None:
    if labels:
        more = f" and {len(labels) - 5:,} more" if len(labels) > 5 else ""
        log.warning("%s %s%s.", problem, ", ".join(f"{one.id} (by {one.by})" for one in labels[:5]), more)
