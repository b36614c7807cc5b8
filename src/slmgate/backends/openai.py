"""Any OpenAI-compatible server, and the start of a local one for a GGUF file.

llama-server, Ollama and vLLM are recognised, and pinned from what they report.
"""

from __future__ import annotations

import shutil
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt, Timing, Traits
from slmgate.backends.checkpoint import locate
from slmgate.backends.child import HOST, ChildProcess, free_port
from slmgate.backends.llamacpp import read_gguf
from slmgate.backends.served.settings import ServedSettings, is_url, with_declared
from slmgate.errors import BackendError, ConfigError, UsageError
from slmgate.files.images import shows_images
from slmgate.progress import log
from slmgate.records import Identity, Request, digest
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.served.client import Client, Endpoint
    from slmgate.backends.served.pool import Pool
    from slmgate.backends.served.server import Server

_DECODING = {"max_tokens", "num_predict", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"}
_POLL_SECONDS = 0.01


class OpenAI:
    Settings: ClassVar[type[BackendSettings]] = ServedSettings
    traits = Traits(claims=lambda source, _: is_url(source))
    only_kind: ClassVar[str | None] = None

    def __init__(self, settings: Any, place: Place) -> None:
        self.settings = settings
        self.place = place
        self._connected: Pool | None = None
        self._found: Identity | None = None
        self._sees = False
        self.is_here = False

    @property
    def pool(self) -> Pool:
        if self._connected is None:
            from slmgate.backends.served.client import Client
            from slmgate.backends.served.pool import Pool

            client = Client(self.settings.timeout)
            try:
                self._connected = Pool(client, self.connect(client), self.settings.retries)
            except BaseException:
                client.close()
                raise
        return self._connected

    @property
    def server(self) -> Server:
        return self.pool.servers[0]

    def connect(self, client: Client) -> list[Server]:
        first, *others = [self.recognise(client, url) for url in (self.settings.source, *self.settings.replicas)]
        for other in others:
            if difference := first.differs_from(other):
                raise ConfigError(
                    f"{self.place / 'replicas'}: {first.endpoint} and {other.endpoint} differ in {difference}."
                )
        self._found = self._found or first.identity
        if first.identity != self._found:
            raise first.changed_error()
        self.is_here = all(server.process for server in (first, *others))
        return [first, *others]

    def endpoint(self, url: str) -> Endpoint:
        from slmgate.backends.served.client import Endpoint

        return Endpoint(url, self.settings, self.place)

    def recognise(self, client: Client, url: str) -> Server:
        return self.recognise_at(client, self.endpoint(url))

    def recognise_at(self, client: Client, endpoint: Endpoint) -> Server:
        from slmgate.backends.served.kinds import recognise

        server = client.run(recognise(client, endpoint, self.settings))
        if self.only_kind not in (None, server.kind):
            raise ConfigError(f"{self.place / 'backend'}: the server at {server.endpoint} is not {self.only_kind}.")
        return server

    def pin(self) -> Identity:
        return self.server.identity

    def identity(self) -> Identity:
        settings: ServedSettings = self.settings
        identity = self.pin()
        pinned = dict(identity.settings)
        # Outputs of unverified weights are never reused, and a run on them may resume with another concurrency.
        if identity.pinned == "verified" and settings.concurrency:
            pinned["concurrency"] = settings.concurrency
        if settings.extra_body:
            pinned["extra_body_sha256"] = digest(settings.extra_body)
        if overrides := _overridden(settings.extra_body):
            pinned["overrides"] = overrides
        identity = replace(identity, settings=pinned, template_args=settings.template_args)
        return with_declared(identity, settings.weights, self.place)

    def generate(self, requests: Sequence[Request]) -> Answers:
        pool = self.pool
        pool.call(lambda server: server.refuse_ignored(requests))
        if not self._sees and (showing := next(filter(shows_images, requests), None)):
            if not pool.call(lambda server: server.sees(showing)):
                fix = "Use a model that sees. A GGUF file needs its projector, as `mmproj`."
                raise UsageError(f"Example {showing.example!r} has an image, which the model cannot see. {fix}")
            self._sees = True
        for server in pool.servers:
            server.needs_recheck = True
        yield from pool.generate(requests, self.concurrency())

    def concurrency(self) -> int:
        return self.settings.concurrency or sum(server.slots for server in self.pool.servers)

    def render(self, request: Request) -> RenderedPrompt:
        return self.pool.call(lambda server: server.render(request))

    def context_size(self) -> int | None:
        return self.server.context

    def load(self) -> float | None:
        return None

    def process_id(self) -> int | None:
        return self.server.process.pid if self.server.process else None

    def time(self, request: Request, *, cold: bool) -> Timing | None:
        return self.pool.call(lambda server: server.time(request, cold))

    def file_bytes(self) -> int | None:
        return self.server.file_bytes

    def close(self) -> None:
        if self._connected:
            self._connected.client.close()
            self._connected = None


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
        weights, port = locate(url, self.place, self.settings.revision).absolute(), free_port()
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


def _overridden(extra_body: Mapping[str, Any]) -> list[str]:
    """The task's decoding settings that `extra_body` replaces."""
    keys = {*extra_body, *(extra_body.get("options") or ())}
    return sorted(keys & _DECODING)
