"""An object in a process of its own: a crash in native code ends only that process, and closing it frees all memory."""

import importlib
import inspect
import os
import socket
import sys
from collections.abc import Generator
from multiprocessing.connection import Connection
from typing import Any

from slmgate.backends.child import Logged
from slmgate.errors import BackendError, SlmgateError

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Worker:
    def __init__(self, label: str, factory: str, *arguments: object, env: dict[str, str] | None = None) -> None:
        """`factory` is `MODULE:FUNCTION`. The worker holds what that returns for the arguments."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = Logged(
                label,
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=_QUIET | dict(os.environ) | (env or {}),
            )
        self.process = self._child.process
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
            error = self._child.ended()
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        if reply[0] == "error":
            error = reply[1]
            if isinstance(error, SlmgateError):
                raise error
            raise BackendError(f"{self._child.name}: {error}{self._child.last_words()}")

    def close(self) -> None:
        self._child.close()
        self._connection.close()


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
