"""A llama-server that we started on a target, and reach through a forwarded port."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slmgate.backends.base import Timing
from slmgate.backends.child import HOST
from slmgate.backends.served.client import Client, Endpoint, RequestError
from slmgate.backends.served.kinds import LlamaCppServer
from slmgate.backends.served.local import Flags
from slmgate.backends.served.settings import ServedSettings
from slmgate.backends.target import Remote, Target
from slmgate.backends.target_files import sha256_there
from slmgate.errors import BackendError, UsageError
from slmgate.records import Identity, Request

_POLL_SECONDS = 0.05
_PROBE_SECONDS = 5


class _Timers(Struct):
    """The prompt's time ends with the first token, and the answer's begins there."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    cache_n: int = 0


class _Timed(Struct):
    timings: _Timers


class TargetServer(LlamaCppServer):
    """`known` is what was checked on the target: the fields of the identity that the server does not report."""

    def __init__(
        self, client: Client, endpoint: Endpoint, settings: ServedSettings, known: Identity, model_path: str
    ) -> None:
        super().__init__(client, endpoint, settings, [])
        self._known, self._model_path = known, model_path

    async def _verified(self, reported: Identity, model_path: str) -> Identity:
        if model_path != self._model_path:
            raise self.changed_error()
        settings = reported.settings | self._known.settings
        return replace(self._known, runtime=reported.runtime, chat_template=reported.chat_template, settings=settings)

    async def time(self, request: Request, cold: bool) -> Timing | None:
        """By the server's own clock, because the link is no part of what ships."""

        async def send(body: dict[str, Any]) -> _Timed:
            return await self.client.fetch(self.endpoint, self._chat_url, _Timed, body | more)

        asked, more = self.without_cache(request) if cold else (request, {})
        try:
            timers = (await self._send(send, asked))[0].timings
        except RequestError as failure:
            if self._ending(failure, request):
                return None
            raise
        first, last = timers.prompt_ms / 1000, (timers.prompt_ms + timers.predicted_ms) / 1000
        return Timing(first, last, timers.prompt_n + timers.cache_n, timers.predicted_n, timers.cache_n)


class FlagsThere(Flags):
    """Flags whose files are on a target."""

    def __init__(self, words: list[str], target: Target) -> None:
        self._target = target
        super().__init__(words, Path())

    def _by_content(self, part: str) -> str:
        sha256 = None if part.startswith("-") else sha256_there(self._target, part)
        return f"sha256-{sha256[:16]}" if sha256 else part


def wait_until_loaded(server: Remote, port: int, timeout: float) -> None:
    """A forwarded port accepts a connection even while nothing listens behind it, so only an answer counts."""
    deadline = time.monotonic() + timeout
    while server.process.poll() is None:
        with suppress(OSError), socket.create_connection((HOST, port), _PROBE_SECONDS) as probe:
            probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            if b" 200 " in probe.recv(len(b"HTTP/1.1 200 ")):
                return
        if "administratively prohibited" in server.log_tail():
            raise UsageError(f"{server.target} forwards no ports. Its sshd needs `AllowTcpForwarding local`.")
        if time.monotonic() > deadline:
            raise BackendError(f"{server.name} did not load in {timeout:g} s (see `timeout`).{server.log_tail()}")
        time.sleep(_POLL_SECONDS)
    raise server.crash_error()
