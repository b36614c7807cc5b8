"""Any OpenAI-compatible server. llama-server, Ollama and vLLM are recognised, and pinned from what they report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt, Timing, Traits
from slmgate.backends.served.parameters import overridden
from slmgate.backends.served.settings import ServedSettings, is_url, with_declared
from slmgate.errors import ConfigError
from slmgate.records import Identity, Request, digest
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.served.client import Client
    from slmgate.backends.served.endpoint import Endpoint
    from slmgate.backends.served.pool import Pool
    from slmgate.backends.served.server import Server


class OpenAI:
    Settings: ClassVar[type[BackendSettings]] = ServedSettings
    traits = Traits(claims=lambda source, _: is_url(source))
    only_kind: ClassVar[str | None] = None

    def __init__(self, settings: Any, place: Place) -> None:
        self.settings = settings
        self.place = place
        self._connected: Pool | None = None
        self._found: Identity | None = None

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
        return [first, *others]

    def endpoint(self, url: str) -> Endpoint:
        from slmgate.backends.served.endpoint import Endpoint

        return Endpoint(url, self.settings, self.place)

    def recognise(self, client: Client, url: str) -> Server:
        return self.recognise_at(client, self.endpoint(url))

    def recognise_at(self, client: Client, endpoint: Endpoint) -> Server:
        from slmgate.backends.served.recognise import recognise

        server = client.run(recognise(client, endpoint, self.settings))
        if self.only_kind not in (None, server.kind):
            raise ConfigError(f"{self.place / 'backend'}: the server at {server.endpoint} is not {self.only_kind}.")
        return server

    def pin(self) -> Identity:
        return self.server.identity

    def identity(self) -> Identity:
        settings: ServedSettings = self.settings
        identity = self.pin()
        ours = {
            # Outputs of unverified weights are never reused, and a run on them may resume with another concurrency.
            "concurrency": identity.pinned == "verified" and settings.concurrency,
            "extra_body_sha256": settings.extra_body and digest(settings.extra_body),
            "overrides": overridden(settings.extra_body),
        }
        all_settings = identity.settings | {key: value for key, value in ours.items() if value}
        identity = replace(identity, settings=all_settings, template_args=settings.template_args)
        return with_declared(identity, settings.weights, self.place)

    def generate(self, requests: Sequence[Request]) -> Answers:
        pool = self.pool
        pool.call(lambda server: server.refuse_ignored(requests))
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
