"""The record that lies beside each build."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from slmgate.errors import DataError
from slmgate.files.digests import file_sha256, folder_sha256
from slmgate.files.text import read_text
from slmgate.files.writing import replacing
from slmgate.results.build import Build


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.build.json")


def content_sha256(path: Path) -> str:
    """The hash of a file, or of the files in a folder. Hidden files, such as those of a file browser, do not count."""
    return folder_sha256(path, ["[!.]*"]) if path.is_dir() else file_sha256(path)


def read_record(path: Path) -> Build | None:
    """The record of the build at `path`, or None if it has none."""
    if not os.path.isfile(file := record_path(path)):  # noqa: PTH113  A source may be too long for a path.
        return None
    try:
        return replace(msgspec.json.decode(read_text(file), type=Build), path=str(path))
    except msgspec.DecodeError as error:
        raise DataError(f"{file}: this is not a record of a build: {error}.") from None


def write_record(built: Build) -> None:
    path = Path(built.path)
    with replacing(record_path(path)) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(replace(built, path=path.name))) + b"\n")
