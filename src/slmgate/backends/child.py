"""Child processes that exit with slmgate, even when slmgate is killed."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from slmgate.errors import BackendError

# Windows has no process groups to signal, so there psutil finds a child's own children.
HAS_PROCESS_GROUPS = hasattr(os, "killpg")

HOST = "127.0.0.1"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

_GRACE_SECONDS = 5
_TAIL_BYTES = 2**16
# `read` returns when the parent's end of the pipe closes. The kernel closes it however the parent exits.
_WATCH_GROUP = 'read _; kill -s KILL -- "-$1"'
_RUN_AFTERWARDS = "import subprocess, sys; sys.stdin.read(); subprocess.run(sys.argv[1:], timeout=30)"
# Ctrl-C goes to us alone, and we then stop the children in order.
_APART: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_WATCHER: dict[str, Any] = _APART | {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.DEVNULL,
    "stderr": subprocess.DEVNULL,
}
_watchers: dict[int, subprocess.Popen[bytes]] = {}


def start_child(command: Sequence[str | os.PathLike[str]], **options: Any) -> subprocess.Popen[Any]:
    """Starts a command, with a watcher that kills it and its own children when this process ends.

    Args:
        command: The program and its arguments.
        options: Further arguments for `subprocess.Popen`.
    """
    process = subprocess.Popen(command, **_APART | options)
    watch = (
        ["/bin/sh", "-c", _WATCH_GROUP, "slmgate-watch"] if HAS_PROCESS_GROUPS else [sys.executable, "-Pm", __name__]
    )
    _watchers[process.pid] = subprocess.Popen([*watch, str(process.pid)], **_WATCHER)
    return process


@contextmanager
def run_afterwards(command: Sequence[str]) -> Iterator[None]:
    """Runs a command when the block ends, even if that is because this process is killed."""
    with subprocess.Popen([sys.executable, "-ISc", _RUN_AFTERWARDS, *command], **_WATCHER):
        yield


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def stop_child(process: subprocess.Popen[Any]) -> None:
    """Asks a child of `start_child` to end, and kills it if it does not."""
    if (watcher := _watchers.pop(process.pid, None)) is None:
        return
    with suppress(subprocess.TimeoutExpired):
        end_tree(process, force=False)
        process.wait(_GRACE_SECONDS)
    watcher.communicate()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        with suppress(OSError):
            pipe.close()


def end_tree(process: subprocess.Popen[Any], *, force: bool = True) -> None:
    """Ends a child of `start_child`, and the processes that it started.

    Args:
        process: The child.
        force: False lets the processes clean up first, where the system can.
    """
    if HAS_PROCESS_GROUPS:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)
    elif process.poll() is None:
        _kill_descendants(process.pid)


def _kill_descendants(pid: int, *, when_input_closes: bool = False) -> None:
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(pid)  # Found before the wait, so that psutil notices if the id is used again.
        if when_input_closes:
            sys.stdin.read()
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                process.kill()


def split_command(line: str) -> list[str]:
    """A command line's words. On Windows a backslash belongs to a path, and escapes nothing."""
    return shlex.split(line.replace("\\", "\\\\") if os.name == "nt" else line)


def split_flags(flags: str | Sequence[str]) -> list[str]:
    """Flags as words, whether they were written as one line or as a list."""
    return split_command(flags) if isinstance(flags, str) else list(flags)


class ChildProcess:
    """A child whose messages go to a temporary file, and are shown only if it fails."""

    def __init__(self, name: str, command: Sequence[str | os.PathLike[str]], **options: Any) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.started = time.perf_counter()
        self.process = start_child(command, **streams | options)

    def log_lines(self) -> list[str]:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return self._log.read().decode(errors="replace").strip().splitlines()

    def log_tail(self) -> str:
        """The last lines that the child printed, indented to follow an error message."""
        return "".join(f"\n  {line[:300]}" for line in self.log_lines()[-4:])

    def crash_error(self) -> BackendError:
        """The error for a child that has stopped answering."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE_SECONDS)
        stop_child(self.process)
        status = self.process.returncode
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return BackendError(
            f"{self.name}: the runtime crashed ({cause}). Finished outputs are stored. Run the same command "
            f"to continue.{self.log_tail()}"
        )

    def close(self) -> None:
        stop_child(self.process)
        self._log.close()


if __name__ == "__main__":
    _kill_descendants(int(sys.argv[1]), when_input_closes=True)
