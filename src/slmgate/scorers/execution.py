"""Runs a tool call against the user's implementation, in a separate process."""

import hashlib
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from slmgate.errors import ConfigError
from slmgate.progress import log
from slmgate.scorers.base import Context
from slmgate.scorers.json_text import NoJsonError, parse_json

_WORKER = Path(__file__).with_name("call_worker.py")
_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_START_SECONDS = 1.0


class Execution(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`file` has a function for each tool. `files` are the others that it needs."""

    file: str
    files: tuple[str, ...] = ()
    seconds: Annotated[float, Meta(gt=0, le=3600)] = 5.0
    memory_mb: Annotated[int, Meta(ge=64, le=2**20)] = 1024
    sandbox: Literal["auto", "required"] = "required"


class Failed(Struct, frozen=True):
    error: str


class Executor:
    """Each distinct call runs once, in a new scratch folder that holds copies of the named files."""

    def __init__(self, settings: Execution, context: Context) -> None:
        if not hasattr(os, "killpg"):
            raise ConfigError(f"{context.place}: `execute` needs Linux or macOS, to limit what a call can use.")
        self._settings = settings
        home = context.place.path(settings.file).parent
        self._files: dict[Path, bytes] = {}
        for written in (settings.file, *settings.files):
            path = context.place.path(written)
            inside = path.is_relative_to(home) and ".." not in path.relative_to(home).parts
            self._files[path.relative_to(home) if inside else Path(path.name)] = context.read(written)
        self._results: dict[bytes, Any] = {}
        if not _bubblewrap():
            if settings.sandbox == "required":
                raise ConfigError(
                    f"{context.place}: a model's calls run in bubblewrap (bwrap), which is absent or cannot run. "
                    "Install it, or add `sandbox: auto` to `execute` to let them reach the network and your files."
                )
            log.warning("Without bubblewrap, executed tool calls can reach the network and your files.")
        if isinstance(loaded := self.run("", {}), Failed):
            raise ConfigError(f"{context.place}: {settings.file} does not load: {loaded.error}")

    def manifest(self) -> dict[str, Any]:
        hashes = [hashlib.sha256(source).hexdigest() for source in self._files.values()]
        return {"files": hashes, "seconds": self._settings.seconds, "memory_mb": self._settings.memory_mb}

    def run(self, name: str, arguments: dict[str, Any]) -> Any:
        """The function's result as JSON values, or `Failed`. An empty name only loads the file."""
        return self.run_with_state(name, arguments, {})[0]

    def run_with_state(self, name: str, arguments: dict[str, Any], state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The result, and the state as the function left its `_state` parameter. A call that fails changes nothing."""
        order = {"file": str(next(iter(self._files))), "name": name, "arguments": arguments, "state": state}
        limits = {"seconds": self._settings.seconds, "memory_mb": self._settings.memory_mb}
        key = msgspec.json.encode(order | limits)
        if key not in self._results:
            self._results[key] = self._run(key)
        reply = self._results[key]
        return (reply, state) if isinstance(reply, Failed) else reply

    @classmethod
    def same(cls, wanted: Any, result: Any) -> bool:
        """Equal except for floating-point rounding."""
        if isinstance(wanted, dict) and isinstance(result, dict):
            return wanted.keys() == result.keys() and all(cls.same(wanted[key], result[key]) for key in wanted)
        if isinstance(wanted, list) and isinstance(result, list):
            return len(wanted) == len(result) and all(map(cls.same, wanted, result))
        if type(wanted) is type(result) is float:
            return math.isclose(wanted, result)
        return bool(wanted == result) and isinstance(wanted, bool) == isinstance(result, bool)

    def _run(self, order: bytes) -> Any:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as reply:
            for name, source in self._files.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(source)
            sandbox = _bubblewrap() and [
                *_bubblewrap(),
                "--bind",
                scratch,
                scratch,
                "--remount-ro",
                "/",
                "--chdir",
                scratch,
            ]
            with subprocess.Popen(
                [*sandbox, sys.executable, "-s", "-B", "-c", _WORKER.read_text()],
                stdin=subprocess.PIPE,
                stdout=reply,
                stderr=subprocess.DEVNULL,
                cwd=scratch,
                env=_environment(scratch),
                start_new_session=True,
            ) as process:
                try:
                    process.communicate(order, timeout=self._settings.seconds + _START_SECONDS)
                except subprocess.TimeoutExpired:
                    return Failed(f"it takes more than {self._settings.seconds:g} s")
                finally:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
            reply.seek(0)
            return _result(reply.read().decode(errors="replace"), process.returncode)


def _result(reply: str, status: int) -> Any:
    with suppress(NoJsonError, KeyError, TypeError):
        sent = parse_json(reply)
        return Failed(str(sent["error"])) if "error" in sent else (sent["result"], sent["state"])
    return Failed(f"its process ended with status {status} and no result")


def _environment(scratch: str) -> dict[str, str]:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")  # Each would reserve memory.
    return {"PATH": os.defpath, "HOME": scratch, "TMPDIR": scratch, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", **threads}


@cache
def _bubblewrap() -> list[str]:
    """The bubblewrap command prefix, or nothing if bubblewrap is missing or the kernel does not allow it."""
    if not (program := shutil.which("bwrap")):
        return []
    command = [program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"]
    for folder in dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix]):
        command += ["--ro-bind-try", folder, folder]
    trial = subprocess.run([*command, sys.executable, "-S", "-c", ""], capture_output=True, env={}, check=False)
    return command if trial.returncode == 0 else []
