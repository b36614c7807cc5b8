"""Hugging Face's image folders: those with a table, and those with a subfolder for each class."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from slmgate.data.images import is_image_file
from slmgate.errors import DataError
from slmgate.files.rows import SourceRow

_SPLITS = ("train", "validation", "valid", "val", "dev", "eval", "test")
_SYSTEM_FILE = re.compile(r"\.|__MACOSX$|Thumbs\.db$|desktop\.ini$|(README|LICEN[CS]E)(\.md|\.txt)?$")
_FILES_TO_TELL = 200


def metadata_file(folder: Path) -> Path | None:
    """The table of an image folder."""
    return next(filter(Path.is_file, (folder / f"metadata.{kind}" for kind in ("jsonl", "csv", "parquet"))), None)


def with_image_column(row: SourceRow) -> SourceRow:
    """A row of that table. Its `text` is what the image says, unless the row has another gold."""
    names = {"file_name": "image", "file_names": "images"}
    if row.values.keys() <= {"id", "file_name", "text"}:
        names["text"] = "expected"
    return SourceRow(row.line, {names.get(key, key): value for key, value in row.values.items()}, row.typed, row.item)


def is_image_folder(path: Path) -> bool:
    """Whether a folder has such a table, or holds mostly images."""
    files = list(islice(_files_in(path), _FILES_TO_TELL))
    return bool(metadata_file(path)) or 2 * sum(map(is_image_file, files)) > len(files)


def image_rows(folder: Path) -> Iterator[SourceRow]:
    """A row for each image in a folder without a table. Where there are several subfolders, each names a class."""
    files = sorted(file.relative_to(folder) for file in _files_in(folder))
    classes = {file.parent.name for file in files}
    if stray := next((file for file in files if not is_image_file(file)), None):
        raise DataError(f"{folder / stray} is not an image. Name a file of examples, or a folder with images alone.")
    splits = sorted({file.parts[0] for file in files if file.parts[0].lower() in _SPLITS})
    # A class may be called `valid`.
    if {"train", "test"} & set(map(str.lower, splits)) or all(file.parts[0] in splits for file in files):
        raise DataError(f"{folder} holds splits. Name one: {', '.join(str(folder / split) for split in splits)}.")
    if len({(len(file.parts), file.parts[:-2]) for file in files}) > 1:
        raise DataError(f"{folder} has folders at several depths. Put each image in one folder, named after its class.")
    for number, file in enumerate(files, 1):
        gold = {"expected": file.parent.name} if len(classes) > 1 else {}
        yield SourceRow(number, {"id": file.as_posix(), "image": str(folder.absolute() / file), **gold})


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _SYSTEM_FILE.match(name)]
        yield from (Path(parent, name) for name in names if not _SYSTEM_FILE.match(name))
