"""Released datasets: `NAME/vN.jsonl` holds the examples, `vN.meta.json` their hash and origin, `images/` the rest."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slmgate.data.hashing import content_hash
from slmgate.errors import DataError, UsageError
from slmgate.files.images import FOLDER, images_in, keep_images, look_in, read_image
from slmgate.files.rows import read_rows
from slmgate.files.text import open_bytes
from slmgate.records import Dataset, Example
from slmgate.settings import suggest

FORMAT = 2  # Only a version with images needs it. The others are written as format 1.
# Python would import a folder `datasets` in place of Hugging Face's package. Projects that have one go on using it.
FOLDERS = ("slmgate-datasets", "datasets")
_DRAFTS = ".slmgate/drafts"
_NAME = r"\w(?:[\w.-]{0,98}\w)?"
_LOCATOR = re.compile(rf"({_NAME})(?:@v?([0-9]{{1,9}}|latest))?")
_FILE = re.compile(r"v([1-9][0-9]*)\.(jsonl|meta\.json)")
_FIELDS = ("id", "input", "expected", "slices", "source", "label_version")


class Notes(Struct, frozen=True, kw_only=True):
    """What the next version inherits: how examples are split and sliced, and the task that fits them."""

    heldout: float = 0.2
    length_buckets: tuple[int, ...] = ()
    task: dict[str, Any] | None = None
    group: str | None = None


class Meta(Notes, frozen=True, kw_only=True):
    format: int = 1
    name: str
    version: int
    sha256: str
    n: int
    origin: dict[str, Any] = {}


class Registry:
    def __init__(self, root: Path) -> None:
        self._drafts = root / _DRAFTS
        self._folders = [root / name for name in FOLDERS if any((root / name).glob("*/v*.meta.json"))]
        self.folder = self._folders[0] if self._folders else root / FOLDERS[0]

    def names(self) -> list[str]:
        return sorted(path.name for path in self._homes() if self.versions(path.name))

    def _homes(self) -> set[Path]:
        return {self._home(path.name) for folder in (self.folder, *self._folders) for path in folder.glob("*")}

    def _home(self, name: str) -> Path:
        return next((folder / name for folder in self._folders if (folder / name).is_dir()), self.folder / name)

    def versions(self, name: str) -> list[int]:
        """A version exists if either of its files does. An incomplete version is then an error, and is not skipped."""
        found = (_FILE.fullmatch(path.name) for path in self._home(name).glob("v*"))
        return sorted({int(match[1]) for match in found if match})

    def path(self, name: str, version: int) -> Path:
        return self._home(name) / f"v{version}.jsonl"

    def find(self, locator: str) -> tuple[str, int] | None:
        """The name and version meant by `name@3` or `name`, if there is a dataset of that name."""
        match = _LOCATOR.fullmatch(locator)
        versions = self.versions(match[1]) if match else []
        if not match or not versions:
            return None
        version = int(match[2]) if match[2] and match[2].isdigit() else versions[-1]
        if version not in versions:
            raise DataError(f"{match[1]} has no version {version}. Its versions: {', '.join(map(str, versions))}.")
        return match[1], version

    def resolve(self, locator: str) -> tuple[str, int]:
        if found := self.find(locator):
            return found
        raise DataError(f"{self.folder} has no dataset {locator!r}. {suggest(locator, self.names())}")

    def meta(self, name: str, version: int) -> Meta:
        path = _meta_path(self.path(name, version))
        if not path.exists() and (self._drafts / name / path.name).exists():
            with self._drafting(name):
                pass
        try:
            with open_bytes(path) as stream:
                meta = msgspec.json.decode(stream.read().removeprefix(b"\xef\xbb\xbf"), type=Meta)
        except (msgspec.DecodeError, UnicodeError, DataError) as error:
            raise _edited(name, version, path, f"its record is unreadable ({error})") from None
        if meta.format > FORMAT:
            raise DataError(f"{path} was written by a newer slmgate. Upgrade to read it.")
        if meta.version != version:
            raise _edited(name, version, path, f"it is the record of version {meta.version}")
        return meta

    def load(self, name: str, version: int) -> Dataset:
        """Checks the hash every time."""
        path, meta = self.path(name, version), self.meta(name, version)
        try:
            examples = [_from_row(row.values) for row in read_rows(path)]
            for image in _images(examples):
                read_image(image, [path.parent / FOLDER])
        except (DataError, msgspec.ValidationError) as error:
            raise _edited(name, version, path, f"it is unreadable ({error})") from None
        if content_hash(examples) != meta.sha256:
            raise _edited(name, version, path, "its content no longer has the hash that was recorded")
        look_in(path.parent / FOLDER)
        return Dataset(name, version, meta.sha256, examples)

    def publish(self, name: str, version: int, examples: list[Example], notes: Notes, origin: dict[str, Any]) -> Meta:
        self.check_name(name)
        handed_on = {field: getattr(notes, field) for field in Notes.__struct_fields__}
        meta = Meta(
            name=name, version=version, sha256=content_hash(examples), n=len(examples), origin=origin, **handed_on
        )
        path = self.path(name, version)
        if images := _images(examples):
            keep_images(images, path.parent / FOLDER)
            meta = replace(meta, format=FORMAT)
        with self._drafting(name) as drafts:
            if path.exists():
                raise DataError(f"{name}@{version} was just published by another process. Run the command again.")
            draft = drafts / path.name
            with draft.open("wb") as file:
                file.writelines(msgspec.json.format(msgspec.json.encode(to_row(e)), indent=0) + b"\n" for e in examples)
            _meta_path(draft).write_bytes(msgspec.json.format(msgspec.json.encode(meta), indent=2) + b"\n")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, path)
        return meta

    @contextmanager
    def _drafting(self, name: str) -> Iterator[Path]:
        """A dataset's folder of drafts, which git ignores, for one process at a time.

        A version is published when its examples leave that folder. Its record follows them here, also after a kill.
        """
        from filelock import FileLock

        drafts = self._drafts / name
        drafts.mkdir(parents=True, exist_ok=True)
        (self._drafts / ".gitignore").write_text("*\n")

        def settle() -> None:
            for record in drafts.glob("v*.meta.json"):
                examples, target = record.name.replace("meta.json", "jsonl"), self._home(name) / record.name
                if not (drafts / examples).exists() and target.with_name(examples).exists() and not target.exists():
                    shutil.move(record, target)
                record.unlink(missing_ok=True)
            for unpublished in drafts.glob("v*.jsonl"):
                unpublished.unlink()

        with FileLock(drafts / "lock"):
            settle()
            try:
                yield drafts
            finally:
                settle()

    def check_name(self, name: str) -> None:
        if not re.fullmatch(_NAME, name):
            raise UsageError(f"{name!r} cannot name a dataset. Use up to 100 letters, digits, '-', '_' and '.'.")
        for other in self.names():
            if other != name and other.casefold() == name.casefold():
                raise UsageError(f"{name!r} and {other!r} would share a folder on Windows and macOS. Use {other!r}.")


def released_at(path: Path) -> tuple[Registry, str, int] | None:
    """A released file gets its hash check and its splits even when it is given by path."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)
    match = _FILE.fullmatch(path.name)
    if match and path.parent.parent.name in FOLDERS and _has_record(path):
        return Registry(path.parents[2]), path.parent.name, int(match[1])
    return None


def _has_record(path: Path) -> bool:
    record = _meta_path(path)
    return record.exists() or (path.parents[2] / _DRAFTS / path.parent.name / record.name).exists()


def to_row(example: Example) -> dict[str, Any]:
    row = {field: value for field in _FIELDS if (value := getattr(example, field)) is not None}
    return row | ({"heldout": True} if example.split == "heldout" else {}) | dict(sorted(example.extra.items()))


def _from_row(values: dict[str, Any]) -> Example:
    known = {field: values.pop(field) for field in _FIELDS if field in values}
    split = "heldout" if values.pop("heldout", False) else "dev"
    return msgspec.convert({**known, "split": split, "extra": values}, Example)


def _images(examples: list[Example]) -> set[str]:
    return set(images_in(*(example.input for example in examples)))


def _meta_path(path: Path) -> Path:
    return path.with_suffix(".meta.json")


def _edited(name: str, version: int, path: Path, cause: str) -> DataError:
    fix = f"Restore it from version control, and publish changes with `slmgate data add FILE --name {name}`."
    return DataError(f"{name}@{version} was edited after its release: {path}: {cause}. {fix}")
