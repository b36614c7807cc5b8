"""Opens a user's file, packed or not, and turns its bytes into text."""

import importlib
import io
import math
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slmgate.errors import DataError, UsageError
from slmgate.limits import MAX_LINE_BYTES, MAX_UNPACKED_BYTES
from slmgate.progress import log

HEAD_BYTES = 4 * 2**20
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
UNPACKERS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD}
# What Windows and spreadsheets save. Among all encodings, a few accented letters fit too many.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "gb18030", "cp932", "cp949"]


def format_of(path: Path) -> str:
    """The suffix that names the content: `.jsonl` for `Train.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in UNPACKERS else path).suffix.lower()


def too_large(path: Path) -> DataError:
    return DataError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Take a sample of it.")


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
            raise too_large(self.path)
        return size


@contextmanager
def open_bytes(path: Path, bounded: bool = True) -> Iterator[io.BufferedReader]:
    """The unpacked bytes. Only a reader that keeps nothing in memory may go without the bound."""
    unpacker = UNPACKERS.get(path.suffix.lower())
    module: Any = importlib.import_module(unpacker or "io")
    damaged = [getattr(module, name) for name in ("LZMAError", "ZstdError") if hasattr(module, name)]
    try:
        with module.open(path, "rb") as stream:
            yield io.BufferedReader(_Bounded(stream, path) if unpacker and bounded else stream, HEAD_BYTES)
    except (OSError, EOFError, zlib.error, *damaged) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise UsageError(f"{name!r} is not an encoding. Examples: utf-8, utf-16, cp1252, gbk.") from None
    return name


def encoding_of(path: Path, head: bytes) -> str:
    """The encoding of a file, from up to `HEAD_BYTES` of its start. Valid UTF-8 is never taken for another."""
    from charset_normalizer import from_bytes

    if len(head) >= HEAD_BYTES:  # end on a whole character, in any of the encodings
        head = head[: next((end for end in range(HEAD_BYTES, 0, -4) if head[end - 1] < 128), 0)]
    matches = from_bytes(head, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise DataError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    match = max(matches, key=_preference)
    encoding = "cp1252" if _preference(match) == (False, True) else match.encoding
    if not encoding.startswith("utf"):
        sample = next((word[:40] for word in str(match).split() if not word.isascii()), "")
        log.warning("%s was read as %s. If %r looks wrong, save the file as UTF-8.", path, encoding, sample)
    return encoding


def _preference(match: Any) -> tuple[bool, bool]:
    """A few accented letters are also valid Chinese or Japanese, so a tie goes to the likelier encoding."""
    return "utf_8" in match.could_be_from_charset, "cp1252" in match.could_be_from_charset and match.chaos < 0.1


def text_lines(path: Path, encoding: str | None = None, bounded: bool = True) -> Iterator[str]:
    """A text's lines, with no byte-order mark and `\\n` for every line end."""
    with open_bytes(path, bounded) as stream:
        yield from decoded_lines(path, stream, encoding or encoding_of(path, stream.peek(HEAD_BYTES)))


def decoded_lines(path: Path, stream: io.BufferedReader, encoding: str, longest: int = MAX_LINE_BYTES) -> Iterator[str]:
    # Bytes that do not decode are kept for a moment, so that the message can name their line.
    text = io.TextIOWrapper(stream, known_encoding(encoding), errors="surrogateescape")
    number = 0
    try:
        while line := text.readline(longest + 1):
            if len(line) > longest:
                raise DataError(f"{path}, line {number + 1}: the line is longer than {longest:,} bytes.")
            if not line.isascii():
                line.encode()
                line = line.removeprefix("\ufeff")  # files that were joined have marks in the middle too
            number += 1
            yield line
    except UnicodeError:
        raise DataError(f"{path}, line {number + 1}: the text is not {encoding}. Save the file as UTF-8.") from None


def read_text(path: str | Path) -> str:
    return "".join(text_lines(Path(path)))
