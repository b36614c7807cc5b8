"""Content hashes of files and checkpoints, and the per-user cache that keeps them. It is safe to delete."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from slmgate.errors import DataError
from slmgate.files.writing import replacing
from slmgate.records import digest

T = TypeVar("T")


def cache_folder() -> Path:
    return Path(os.environ.get("SLMGATE_CACHE") or platformdirs.user_cache_path("slmgate"))


def remembered(key: object, kind: type[T], find: Callable[[], T]) -> T:
    """The cached result of `find`, which must depend only on `key`."""
    path = cache_folder() / "facts" / digest(key)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    value = find()
    with suppress(OSError), replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(value))
    return value


WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.gguf")
MODEL_FILES = (*WEIGHT_FILES, "*.index.json", "config.json", "generation_config.json", "adapter_config.json", "*.py")
TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "*.model", "*.tiktoken")

_WORTH_CACHING_BYTES = 2**20
_COARSEST_CLOCK_SECONDS = 2


def file_sha256(path: Path) -> str:
    """Cached by the inode's ctime, which every write updates and no program can reset."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        stat = path.stat()
        # A write within the same clock tick would not change ctime, and Windows has no ctime.
        settled = os.name == "posix" and time.time() - stat.st_ctime > _COARSEST_CLOCK_SECONDS
        if not settled or stat.st_size < _WORTH_CACHING_BYTES:
            return read()
        state = (str(path.resolve()), stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return remembered(["sha256", state], str, read)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from None


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()})


def folder_sha256(folder: Path, patterns: Iterable[str]) -> str:
    return digest({path.name: file_sha256(path) for path in matching(folder, patterns)})


def gguf_parts(path: Path) -> list[Path]:
    """All the files of a GGUF, which may be split."""
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        return [path.with_name(f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf") for part in range(int(split[2]))]
    return [path]


def weights_sha256(path: Path) -> str:
    """A single file's own SHA-256, or one hash over a checkpoint's weights, configuration and code."""
    if not path.is_dir():
        hashes = [file_sha256(part) for part in gguf_parts(path)]
        return hashes[0] if len(hashes) == 1 else digest(hashes)
    if not matching(path, WEIGHT_FILES):
        raise DataError(f"{path}: the folder holds no weights ({', '.join(WEIGHT_FILES)}).")
    return folder_sha256(path, MODEL_FILES)
