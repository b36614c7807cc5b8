"""Opens a user's file, packed or not, and turns its bytes into text."""

import importlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slmgate.errors import DataError, UsageError
from slmgate.limits import MAX_UNPACKED_BYTES
from slmgate.progress import log

UNPACKERS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstandard"}
# What Windows and spreadsheets save. Among all encodings, a few accented letters fit too many.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "gb18030", "cp932", "cp949"]


def format_of(path: Path) -> str:
    """The suffix that names the content: `.jsonl` for `Train.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in UNPACKERS else path).suffix.lower()


class _Bounded(io.RawIOBase):
    """Stops a small archive that unpacks without end."""

    def __init__(self, stream: Any, path: Path) -> None:
        self.stream, self.path, self.left = stream, path, MAX_UNPACKED_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self.stream.readinto(buffer)
        self.left -= size
        if self.left < 0:
            raise DataError(f"{self.path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Take a sample of it.")
        return size


@contextmanager
def open_bytes(path: Path, bounded: bool = True) -> Iterator[io.BufferedReader]:
    """The unpacked bytes. Only a reader that keeps nothing in memory may go without the bound."""
    unpacker = UNPACKERS.get(path.suffix.lower())
    module: Any = importlib.import_module(unpacker or "io")
    damaged = [getattr(module, name) for name in ("LZMAError", "ZstdError") if hasattr(module, name)]
    try:
        with module.open(path, "rb") as stream:
            yield io.BufferedReader(_Bounded(stream, path) if unpacker and bounded else stream, 2**16)
    except (OSError, EOFError, zlib.error, *damaged) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise UsageError(f"{name!r} is not an encoding. Examples: utf-8, utf-16, cp1252, gbk.") from None
    return name


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """The whole text, with no byte-order mark and `\\n` for every line end."""
    from charset_normalizer import from_bytes

    with open_bytes(Path(path)) as stream:
        data = stream.read()
    allowed = [known_encoding(encoding)] if encoding else _ENCODINGS
    match = from_bytes(data, cp_isolation=allowed, threshold=99, preemptive_behaviour=False).best()
    if match is None:
        raise DataError(f"{path} is not {encoding or 'plain'} text. Save it as UTF-8.")
    if not encoding and not match.encoding.startswith("utf"):
        log.warning("%s is not UTF-8, and was read as %s. If that is wrong, save it as UTF-8.", path, match.encoding)
    return unix_lines(str(match).removeprefix("\ufeff"))


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
