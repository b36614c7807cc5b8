"""Opens a user's file, compressed or not, and decodes it as text."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slmgate.errors import DataError, UsageError
from slmgate.limits import MAX_LINE_BYTES, MAX_UNPACKED_BYTES
from slmgate.progress import log

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Opener = Callable[..., Any]

HEAD_BYTES = 4 * 2**20
UNPACKERS: dict[str, Opener] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_SMALL_BYTES = 48 * 2**20
_SMALL_LINES = 50_000


def format_of(path: Path) -> str:
    """The suffix that names the content: `.jsonl` for `Train.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in UNPACKERS else path).suffix.lower()


def too_large(path: Path) -> DataError:
    return DataError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Take a sample of it.")


def opener_of(path: Path) -> Opener:
    """The function that opens this file, and packs or unpacks it as its suffix says."""
    return UNPACKERS.get(path.suffix.lower(), open)


class _Bounded(io.RawIOBase):
    """Stops a small archive that expands to a huge size.

    Parsing is far slower than unpacking, and keeps what it reads. So a file that turns out
    not to be small is measured to its end before any more of it is parsed.
    """

    def __init__(self, stream: Any, path: Path, opener: Opener) -> None:
        self.stream, self.path, self.opener = stream, path, opener
        self.size = self.lines = 0
        self.measured = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self.stream.readinto(buffer)
        if not self.measured:
            self.size += size
            self.lines += bytes(buffer[:size]).count(b"\n")
            if self.size > min(_SMALL_BYTES, MAX_UNPACKED_BYTES) or self.lines > _SMALL_LINES:
                self._measure()
        return size

    def _measure(self) -> None:
        with self.opener(self.path, "rb") as stream:
            while stream.read(2**18):
                if stream.tell() > MAX_UNPACKED_BYTES:
                    raise too_large(self.path)
        self.measured = True


def bounded_reader(stream: Any, path: Path, opener: Opener) -> io.BufferedReader:
    """The stream that `opener` gave for `path`, which raises if it unpacks past the limit."""
    return io.BufferedReader(_Bounded(stream, path, opener), HEAD_BYTES)


@contextmanager
def open_bytes(path: Path, bounded: bool = True) -> Iterator[io.BufferedReader]:
    """The decompressed bytes. Only a streaming reader may turn off the size limit."""
    opener = opener_of(path)
    try:
        with opener(path, "rb") as stream:
            bounded = bounded and path.suffix.lower() in UNPACKERS
            yield bounded_reader(stream, path, opener) if bounded else io.BufferedReader(stream, HEAD_BYTES)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise UsageError(f"{name!r} is not an encoding. Examples: utf-8, utf-16, cp1252, gbk.") from None
    return name


def encoding_of(path: Path, head: bytes) -> str:
    """The encoding of a file, from its first bytes. Only a file that is not UTF-8 is guessed at."""
    try:
        codecs.utf_8_decode(head, "strict", len(head) < HEAD_BYTES)
    except UnicodeDecodeError as error:
        head = head[head.rfind(b"\n", 0, error.start) + 1 :]
    else:
        return "utf-8"
    import chardet

    encoding = chardet.detect(head)["encoding"]
    if not encoding:
        raise DataError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if not encoding.lower().startswith("utf"):
        sample = next((word[:40] for word in head.decode(encoding, "ignore").split() if not word.isascii()), "")
        log.warning("%s was read as %s. If %r looks wrong, save the file as UTF-8.", path, encoding, sample)
    return encoding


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
                line = line.removeprefix("\ufeff")  # Concatenated files have byte-order marks in the middle too.
            number += 1
            yield line
    except UnicodeError:
        raise DataError(f"{path}, line {number + 1}: the text is not {encoding}. Save the file as UTF-8.") from None


def read_text(path: str | Path) -> str:
    return "".join(text_lines(Path(path)))
