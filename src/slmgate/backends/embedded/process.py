"""An object in a process of its own: a crash in native code ends only that process, and closing it frees all memory."""

import importlib
import inspect
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator
from multiprocessing.connection import Connection
from typing import Any

from slmgate.backends.child import start_child, stop_child
from slmgate.errors import BackendError, SlmgateError

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Worker:
    def __init__(self, label: str, factory: str, *arguments: object, env: dict[str, str] | None = None) -> None:
        """`factory` is `MODULE:FUNCTION`. The worker holds what that returns for the arguments."""
        self._label = label
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = start_child(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=_QUIET | dict(os.environ) | (env or {}),
            )
        self._connection = Connection(ours.detach())
        try:
            self.call(factory, *arguments)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def call(self, method: str, *arguments: object) -> Any:
        return [*self.stream(method, *arguments)][-1]

    def stream(self, method: str, *arguments: object) -> Generator[Any, None, None]:
        """What the method yields, or the one value that it returns. Stopping early ends the worker."""
        try:
            self._connection.send((method, arguments))
            while (reply := self._connection.recv())[0] == "item":
                yield reply[1]
        except (EOFError, OSError):
            error = self._crash()
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        if reply[0] == "error":
            error = reply[1]
            raise error if isinstance(error, SlmgateError) else BackendError(f"{self._label}: {error}{self._said()}")

    def close(self) -> None:
        stop_child(self.process)
        self._connection.close()
        self._log.close()

    def _crash(self) -> BackendError:
        status = self.process.wait()
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return BackendError(
            f"{self._label}: the runtime crashed ({cause}). Finished outputs are stored, and the same command "
            f"goes on from there.{self._said()}"
        )

    def _said(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "".join(f"\n  {line[:300]}" for line in lines[-4:])


def _serve(connection: Connection) -> None:
    held, started = None, False
    while True:
        method, arguments = connection.recv()
        try:
            if not started:
                started = True
                module, _, function = method.partition(":")
                held, result = getattr(importlib.import_module(module), function)(*arguments), None
            else:
                result = getattr(held, method)(*arguments)
            for item in result if inspect.isgenerator(result) else [result]:
                connection.send(("item", item))
            connection.send(("done", None))
        except Exception as error:
            known = isinstance(error, SlmgateError)
            connection.send(("error", error if known else f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
