"""Starts and stops a local server for a GGUF file."""

from __future__ import annotations

import shutil
import socket
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slmgate.backends.child import ChildProcess
from slmgate.backends.gguf_file import read_gguf
from slmgate.backends.hub import locate
from slmgate.backends.openai import OpenAI
from slmgate.backends.served.settings import ServedSettings, is_url
from slmgate.errors import BackendError, UsageError
from slmgate.progress import log
from slmgate.records import Identity
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.served.client import Client
    from slmgate.backends.served.endpoint import Endpoint
    from slmgate.backends.served.server import Server

HOST = "127.0.0.1"
_POLL_SECONDS = 0.01


class LaunchSettings(ServedSettings, frozen=True, kw_only=True):
    binary: str | None = None
    revision: str | None = None


class Launched(OpenAI, ABC):
    """If the source is a URL, the backend uses that running server instead."""

    def __init__(self, settings: Any, place: Place) -> None:
        super().__init__(settings, place)
        self._cleanup = ExitStack()
        self._start_seconds = 0.0

    @abstractmethod
    def start(self, program: Path, weights: Path, port: int, cleanup: ExitStack) -> ChildProcess: ...

    def prepare(self, client: Client, endpoint: Endpoint, weights: Path) -> None:
        """Setup to do after the server starts listening and before the first request."""

    def recognise(self, client: Client, url: str) -> Server:
        if is_url(url):
            return super().recognise(client, url)
        weights, port = locate(url, self.place, self.settings.revision).absolute(), _free_port()
        read_gguf(weights)
        program = self._program()
        log.info("Starting %s for %s.", self.only_kind, url)
        started = time.perf_counter()
        child = self._cleanup.enter_context(closing(self.start(program, weights, port, self._cleanup)))
        try:
            _wait_for_port(child, port, self.settings.timeout)
            endpoint = self.endpoint(f"http://{HOST}:{port}")
            endpoint.process_id = child.process.pid
            self.prepare(client, endpoint, weights)
            server = self.recognise_at(client, endpoint)
        except BackendError as error:
            raise UsageError(f"{self.place}: {self.only_kind} cannot serve {url}: {error}{child.log_tail()}") from None
        self._start_seconds = time.perf_counter() - started
        return server

    def pin(self) -> Identity:
        """The server is stopped again, so that two models never take memory at once."""
        if self._found is None:
            super().pin()
            self.close()
        assert self._found
        return self._found

    def load(self) -> float | None:
        if is_url(self.settings.source):
            return None
        self.close()
        return self.load_seconds(self.server)

    def load_seconds(self, server: Server) -> float:
        return self._start_seconds

    def close(self) -> None:
        super().close()
        self._cleanup.close()

    def _program(self) -> Path:
        named = str(self.settings.binary or self.only_kind)
        if found := shutil.which(self.place.path(named) if "/" in named else named):
            return Path(found).absolute()
        raise UsageError(f"{self.place}: {named} is not on the PATH. Install it, or name the program with `binary`.")


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for_port(child: ChildProcess, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while child.process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        if time.monotonic() > deadline:
            raise BackendError(f"it did not start listening within {timeout:g} s.")
        time.sleep(_POLL_SECONDS)
    raise BackendError(f"it ended with status {child.process.returncode}.")
