"""Runs an object in a separate process, so that a native crash is contained and closing it frees all memory."""

import gc
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator
from typing import IO, Any, TypeVarTuple

from slmgate.backends.child import ChildProcess
from slmgate.errors import BackendError, SlmgateError

Arguments = TypeVarTuple("Arguments")
Factory = Callable[..., object]

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


class _Connection:
    """Values over two pipes, which every system can give to a child."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    @property
    def closed(self) -> bool:
        return self._outgoing.closed

    def send(self, value: object) -> None:
        if self.closed:
            raise BrokenPipeError
        self._outgoing.write(pickle.dumps(value))
        self._outgoing.flush()

    def recv(self) -> Any:
        if self.closed:
            raise EOFError
        return pickle.load(self._incoming)


class Worker:
    def __init__(self, label: str, factory: Factory, *arguments: object, env: dict[str, str] | None = None) -> None:
        """The worker holds what `factory` returns for the arguments. It must be a module-level function."""
        command = [sys.executable, "-P", "-m", __name__]
        environment = _QUIET | dict(os.environ) | (env or {})
        self._child = ChildProcess(label, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.process = self._child.process
        self._is_answering = False
        assert self.process.stdin and self.process.stdout
        self._connection = _Connection(self.process.stdout, self.process.stdin)
        self.hold(factory, *arguments)

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    @property
    def idle(self) -> bool:
        return self.alive and not self._is_answering and self.process.poll() is None

    def hold(self, factory: Factory = object, *arguments: object) -> None:
        """Frees what the worker holds, and makes it hold what another factory returns."""
        try:
            self.call(factory, *arguments)
        except BaseException:
            self.close()
            raise

    def rename(self, label: str) -> None:
        self._child.name = label

    def call(self, method: str | Factory, *arguments: object) -> Any:
        return [*self.stream(method, *arguments)][-1]

    def stream(self, method: str | Factory, *arguments: object) -> Generator[Any, None, None]:
        """What the method yields, or the one value that it returns. Stopping early ends the worker."""
        try:
            self._is_answering = True
            self._connection.send((method, arguments))
            while (reply := self._connection.recv())[0] == "item":
                yield reply[1]
        except (EOFError, OSError, pickle.UnpicklingError):
            error = self._child.crash_error()
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        self._is_answering = False
        if reply[0] == "error":
            error = reply[1]
            if isinstance(error, SlmgateError):
                raise error
            raise BackendError(f"{self._child.name}: {error}{self._child.log_tail()}")

    def close(self) -> None:
        self._child.close()


def run_in_worker(
    label: str, function: Callable[[*Arguments], None], *arguments: *Arguments, env: dict[str, str] | None = None
) -> None:
    """Calls a module-level function in a process of its own, which then ends."""
    Worker(label, function, *arguments, env=env).close()


def _serve(connection: _Connection) -> None:
    held = None
    while True:
        method, arguments = connection.recv()
        try:
            if callable(method):
                held = result = None  # Its memory is freed before the next object takes any.
                held = _build(method, arguments)
            else:
                result = getattr(held, method)(*arguments)
            for item in result if inspect.isgenerator(result) else [result]:
                connection.send(("item", item))
            connection.send(("done", None))
        except Exception as error:
            known = isinstance(error, SlmgateError)
            connection.send(("error", error if known else f"{type(error).__name__}: {error}"))


def _build(factory: Factory, arguments: tuple[object, ...]) -> object:
    """Importing torch creates so many lasting objects that collecting garbage meanwhile takes a fifth of the time."""
    gc.unfreeze()
    gc.collect()
    gc.disable()
    try:
        return factory(*arguments)
    finally:
        gc.freeze()
        gc.enable()


def _take_standard_streams() -> _Connection:
    """Afterwards, what a library prints goes to the log, and it reads nothing."""
    connection = _Connection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return connection


if __name__ == "__main__":
    _serve(_take_standard_streams())
