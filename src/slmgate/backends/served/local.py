"""Inspects a local server's process, to pin its flags and verify the weights that it only names."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from slmgate.backends.served.client import Endpoint
from slmgate.files.digests import MODEL_FILES, TOKENIZER_FILES, file_sha256, matching
from slmgate.progress import log
from slmgate.records import digest

_CHANGES_NO_OUTPUT = re.compile(
    r"-(m|mu|a|hf\w*|dr)|--(model(-url|s)?|alias|served-model-name|(.*-)?(host|port|key|token|secret|password)(-file)?"
    r"|hf-.*|docker-repo|ssl-.*|log-.*|.*-dir|path|slot-save-path|origins|no-cloud|keep-alive)"
)


class Flags:
    """`words` can go into a manifest. `files` are those that the flags name."""

    def __init__(self, words: Iterable[str], folder: Path) -> None:
        self.words: list[str] = []
        self.files: list[Path] = []
        self._folder = folder
        skipping = False
        for word in words:
            if re.match(r"--?[a-zA-Z]", word):
                skipping = bool(_CHANGES_NO_OUTPUT.fullmatch(word.partition("=")[0].replace("_", "-")))
            if not skipping:
                whole = self._by_content(word) if re.search("[,:=]", word) else word  # A path may hold these too.
                self.words.append(re.sub(r"[^,:=]+", lambda part: self._by_content(part[0]), whole))

    def _by_content(self, part: str) -> str:
        with suppress(OSError, ValueError):
            path = self._folder / part
            files = [path] if path.is_file() else matching(path, (*MODEL_FILES, *TOKENIZER_FILES, "*.jinja"))
            if files:
                self.files += files
                return f"sha256-{digest([file_sha256(file) for file in files])[:16]}"
        return part


def as_flags(environment: Mapping[str, str], prefix: str) -> list[str]:
    """The environment variables that a runtime reads, in the same form as its flags."""
    return sorted(
        f"--{name.removeprefix(prefix).lower()}={value}"
        for name, value in environment.items()
        if name.startswith(prefix)
    )


class LocalServer:
    def __init__(self, process: psutil.Process, arguments: list[str], variable_prefix: str) -> None:
        self.process = process
        self.folder = Path(process.cwd())
        self.flags = Flags([*arguments, *as_flags(process.environ(), variable_prefix)], self.folder)

    def still_holds(self, files: Iterable[Path]) -> bool:
        """Whether these files, and those named by the flags, are unchanged since the process started."""
        started = _start_time(self.process)
        for file in [*files, *self.flags.files]:
            if not file.exists() or _replaced_since(file, started):
                log.warning("%s changed after the server started, so the server's weights are not verified.", file)
                return False
        return True

    def maps_other_than(self, weights: Path) -> bool:
        """If the OS lists the process's memory-mapped files, the named GGUF must be among them."""
        with suppress(psutil.Error, AttributeError):
            mapped = {region.path for region in self.process.memory_maps() if ".gguf" in region.path}
            return bool(mapped) and str(weights.resolve()) not in mapped
        return False


def find_local(endpoint: Endpoint, program: str, variable_prefix: str) -> LocalServer | None:
    """The `program` that listens at the endpoint.

    Tunnels and containers are ignored, because their paths are not local.
    """
    if endpoint.process_id:
        process = psutil.Process(endpoint.process_id)
        return LocalServer(process, process.cmdline()[1:], variable_prefix)
    for process in psutil.process_iter() if endpoint.is_local else ():
        with suppress(psutil.Error):
            arguments = _arguments_of(process.cmdline(), program)
            if arguments is not None and _listens(process, endpoint) and _shares_our_files(process):
                return LocalServer(process, arguments, variable_prefix)
    return None


def _arguments_of(command: list[str], program: str) -> list[str] | None:
    names = [Path(word).name for word in command[:3]]
    candidates = names if names and names[0].lower().startswith("python") else names[:1]
    found = [index for index, name in enumerate(candidates) if re.fullmatch(rf"{program}(\..*)?", name)]
    return command[found[0] + 1 :] if found else None


def _listens(process: psutil.Process, endpoint: Endpoint) -> bool:
    host = endpoint.api.host
    hosts = {host, "0.0.0.0", "::", *(("127.0.0.1", "::1") if host == "localhost" else ())}
    sockets = [socket.laddr for socket in process.net_connections("tcp") if socket.status == psutil.CONN_LISTEN]
    return any(address.port == endpoint.api.port and address.ip in hosts for address in sockets if address)


def _shares_our_files(process: psutil.Process) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{process.pid}/root").samefile("/")
    return True


def _start_time(process: psutil.Process) -> float:
    """Linux rounds its boot time down to a second and a start to a tick, so a fresh file would look newer."""
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return process.create_time()
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + process.create_time() - psutil.boot_time() + 1 / os.sysconf("SC_CLK_TCK")


def _replaced_since(file: Path, started: float) -> bool:
    """Writing or renaming updates ctime. Changing a folder's entries does too, but then its mtime also changes."""
    for path in {file, *file.parents, *file.resolve().parents}:
        stat = path.lstat()
        only_entries_changed = path.is_dir() and not path.is_symlink() and stat.st_ctime_ns == stat.st_mtime_ns
        if stat.st_ctime > started and not only_entries_changed:
            return True
    return file.stat().st_ctime > started
