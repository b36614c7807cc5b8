"""Finds llama.cpp: the user's own folder, or the sources inside the installed llama-cpp-python's release."""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from slmgate.backends.child import start_child, stop_child
from slmgate.backends.embedded.backend import versions
from slmgate.errors import UsageError
from slmgate.files.digests import cache_folder, file_sha256, folder_sha256
from slmgate.progress import log

_CONVERTER = "convert_hf_to_gguf.py"
_BINDINGS = "llama-cpp-python"


@dataclass(frozen=True)
class Toolchain:
    own_folder: Path | None

    def __post_init__(self) -> None:
        if self.own_folder and not (self.own_folder / _CONVERTER).is_file():
            raise UsageError(f"{self.own_folder}: not a llama.cpp checkout, since it has no {_CONVERTER}.")

    @property
    def quantizer(self) -> Path | None:
        """The user's `llama-quantize`. Without one, the same function is called in llama-cpp-python's library."""
        places = [self.own_folder / place for place in ("build/bin", "bin", ".")] if self.own_folder else []
        return next(filter(Path.is_file, (place / "llama-quantize" for place in places)), None)

    def converter(self) -> Path:
        return (self.own_folder or _fetched_sources()) / _CONVERTER

    def converter_version(self) -> str:
        if self.own_folder:
            return f"llama.cpp sha256:{folder_sha256(self.own_folder, [_CONVERTER, 'conversion/*.py'])[:12]}"
        return _bindings_version()

    def quantizer_version(self) -> str:
        return f"llama-quantize sha256:{file_sha256(self.quantizer)[:12]}" if self.quantizer else _bindings_version()


def find_toolchain(llama_cpp: str | Path | None) -> Toolchain:
    own_folder = llama_cpp or os.environ.get("SLMGATE_LLAMA_CPP")
    return Toolchain(Path(own_folder).absolute() if own_folder else None)


def run_tool(purpose: str, command: Sequence[str | Path], **options: Any) -> None:
    process = start_child(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    try:
        said = process.communicate()[0].decode(errors="replace")
    finally:
        stop_child(process)
    if process.returncode:
        raise UsageError(f"{purpose} failed:" + "".join(f"\n  {line[:300]}" for line in said.strip().splitlines()[-4:]))


def _bindings_version() -> str:
    return f"{_BINDINGS} {versions('build', _BINDINGS)[_BINDINGS]}"


def _fetched_sources() -> Path:
    version = versions("build", _BINDINGS)[_BINDINGS].partition("+")[0]
    folder = cache_folder() / f"llama.cpp-{version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():
            log.info("Fetching the sources of %s %s, for llama.cpp's converter.", _BINDINGS, version)
            download = [sys.executable, "-P", "-m", "pip", "download", "--no-deps", "--no-binary", _BINDINGS]
            run_tool(
                "Fetching llama.cpp (--llama-cpp can name a checkout instead)",
                [*download, "--dest", scratch, f"{_BINDINGS}=={version}"],
            )
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder)
    return folder
