"""Child processes that end with us, even when we are killed."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from slmgate.errors import BackendError

_GRACE_SECONDS = 5
_TAIL_BYTES = 2**16
# `read` returns when our end of the pipe closes, which the kernel does however we die.
_WATCH = 'read _; kill -s KILL -- "-$1"'
_watchers: dict[int, subprocess.Popen[bytes]] = {}


def start_child(command: Sequence[str | os.PathLike[str]], **options: Any) -> subprocess.Popen[Any]:
    """Starts the command in a process group of its own, so that its own children end with it."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    _watchers[process.pid] = subprocess.Popen(
        ["/bin/sh", "-c", _WATCH, "slmgate-watch", str(process.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return process


def stop_child(process: subprocess.Popen[Any]) -> None:
    if (watcher := _watchers.pop(process.pid, None)) is None:
        return
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_GRACE_SECONDS)
    watcher.communicate()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        with suppress(OSError):
            pipe.close()


class Logged:
    """A child whose messages go to a temporary file, and are told only when it fails."""

    def __init__(self, name: str, command: Sequence[str | os.PathLike[str]], **options: Any) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.process = start_child(command, **streams | options)

    def last_words(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "".join(f"\n  {line[:300]}" for line in lines[-4:])

    def ended(self) -> BackendError:
        """The error for a child that has stopped answering."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE_SECONDS)
        stop_child(self.process)
        status = self.process.returncode
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return BackendError(
            f"{self.name}: the runtime crashed ({cause}). Finished outputs are stored, and the same command "
            f"goes on from there.{self.last_words()}"
        )

    def close(self) -> None:
        stop_child(self.process)
        self._log.close()
