"""Opens a user's file, compressed or not, and decodes it as text."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cchardet

from slmgate.errors import DataError
from slmgate.limits import MAX_LINE_BYTES, MAX_UNPACKED_BYTES
from slmgate.progress import log

Opener = Callable[..., Any]

HEAD_BYTES = 4 * 2**20
_PACKED = (".gz", ".bz2", ".xz", ".zst")
_NAME_IT = "Save the file as UTF-8, or name its encoding, such as cp1252, with --encoding or `columns.encoding`."
_SMALL_BYTES = 48 * 2**20
_SMALL_LINES = 50_000


def is_packed(path: Path) -> bool:
    """Whether the file's name says that it is compressed."""
    return path.suffix.lower() in _PACKED


def format_of(path: Path) -> str:
    """The suffix that names the content: `.jsonl` for `Train.JSONL.gz`."""
    return (Path(path.stem) if is_packed(path) else path).suffix.lower()


def too_large(path: Path) -> DataError:
    return DataError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Take a sample of it.")


def open_file(path: Path, mode: str) -> Any:
    """A binary file that is packed or unpacked as its suffix says."""
    if not is_packed(path):
        return path.open(mode)
    from xopen import xopen

    return xopen(path, mode, threads=0, format=path.suffix.lower()[1:])  # type: ignore[call-overload]


class _Unpacking(io.RawIOBase):
    """Names a damaged archive, and stops a small one that expands to a huge size.

    Parsing is far slower than unpacking, and keeps what it reads. So a file that turns out
    not to be small is measured to its end before any more of it is parsed.
    """

    def __init__(self, stream: Any, path: Path, opener: Opener, bounded: bool = True) -> None:
        self.stream, self.path, self.opener = stream, path, opener
        self.size = self.lines = 0
        self.unmeasured = bounded

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(self.stream, len(buffer))
        buffer[: len(data)] = data
        if self.unmeasured:
            self.size += len(data)
            self.lines += data.count(b"\n")
            if self.size > min(_SMALL_BYTES, MAX_UNPACKED_BYTES) or self.lines > _SMALL_LINES:
                self._measure()
        return len(data)

    def _measure(self) -> None:
        size = 0
        with self.opener(self.path, "rb") as stream:
            while data := self._read(stream, 2**18):
                size += len(data)
                if size > MAX_UNPACKED_BYTES:
                    raise too_large(self.path)
        self.unmeasured = False

    def _read(self, stream: Any, size: int) -> bytes:
        try:
            return bytes(stream.read(size))
        except Exception as error:  # Each decompressor has exceptions of its own.
            raise DataError(f"{self.path} cannot be read: {error}.") from None


def bounded_reader(stream: Any, path: Path, opener: Opener) -> io.BufferedReader:
    """The stream that `opener` gave for `path`, which raises if it unpacks past the limit."""
    return io.BufferedReader(_Unpacking(stream, path, opener), HEAD_BYTES)


@contextmanager
def open_bytes(path: Path, bounded: bool = True) -> Iterator[io.BufferedReader]:
    """The decompressed bytes. Only a streaming reader may turn off the size limit."""
    try:
        with open_file(path, "rb") as stream:
            raw = _Unpacking(stream, path, open_file, bounded) if is_packed(path) else stream
            yield io.BufferedReader(raw, HEAD_BYTES)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None


def encoding_of(head: bytes) -> str:
    """The encoding of a file that starts with these bytes. After a start in ASCII, the rest is taken for UTF-8."""
    return (cchardet.detect(head)["encoding"] or "ascii").lower().replace("ascii", "utf-8")


def text_lines(path: Path, encoding: str | None = None, bounded: bool = True) -> Iterator[str]:
    """A text's lines, with no byte-order mark and `\\n` for every line end."""
    with open_bytes(path, bounded) as stream:
        yield from decoded_lines(path, stream, encoding)


def decoded_lines(
    path: Path, stream: io.BufferedReader, named: str | None, longest: int = MAX_LINE_BYTES
) -> Iterator[str]:
    """As `text_lines`, for an open file. A line may take `longest` bytes in UTF-8."""
    encoding = named or encoding_of(stream.peek(HEAD_BYTES))
    try:
        # Bytes that do not decode are kept for a moment, so that the message can name their line.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        cause = f"{named!r} is not an encoding." if named else "its encoding is unclear."
        raise DataError(f"{path}: {cause} {_NAME_IT}") from None
    if not named and not encoding.startswith("utf"):
        log.warning("%s was read as %s. If its text looks wrong, save the file as UTF-8.", path, encoding)
    number = 1
    try:
        while line := text.readline(longest + 1):
            if len(line if line.isascii() else line.encode()) > longest:
                raise DataError(f"{path}, line {number}: the line is longer than {longest:,} bytes.")
            yield line.removeprefix("\ufeff")  # Concatenated files have byte-order marks in the middle too.
            number += 1
    except UnicodeError:
        raise DataError(f"{path}, line {number}: the text is not {encoding.removesuffix('-sig')}. {_NAME_IT}") from None


def read_text(path: str | Path) -> str:
    return "".join(text_lines(Path(path)))
