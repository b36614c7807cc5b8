"""Child processes that end with us, even when we are killed."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_GRACE_SECONDS = 5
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
