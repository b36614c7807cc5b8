"""Single HTTP requests. Every kind of error becomes a `Failure`."""

import asyncio
import os
import signal
import ssl
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import aiohttp
import msgspec
from yarl import URL

from slmgate.backends.served.endpoint import DEFAULT_KEY_VARIABLE, Endpoint
from slmgate.errors import BackendError, UsageError
from slmgate.limits import MAX_OUTPUT_BYTES

T = TypeVar("T")

_CONNECT_SECONDS = 15
_PROBE_SECONDS = 5
_EXCERPT_CHARACTERS = 500


class Failure(BackendError):
    """`status` is None if no complete reply arrived. `refused` is true if the connection failed."""

    def __init__(
        self, message: str, status: int | None = None, *, retry_after: float = 0, refused: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.refused = refused

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (200, 408, 429) or self.status >= 500

    @property
    def is_bare_rate_limit(self) -> bool:
        """A 429 that does not say how long to wait. OpenAI's 429 for an empty account does not pass with time."""
        return self.status == 429 and self.retry_after <= 0 and "insufficient_quota" not in str(self)


class Client:
    """Its event loop runs only inside `run`, so no request is sent while the caller stores an answer."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._tls = _trusted_certificates()
        self._loop = asyncio.new_event_loop()
        self._session = self.run(self._open_session())

    async def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=self.timeout, sock_connect=_CONNECT_SECONDS),
        )

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        task = self._loop.create_task(work)
        with _ctrl_c_cancels(task):
            if not _is_in_a_loop():
                return self._loop.run_until_complete(task)
            # A notebook already runs an event loop in this thread.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, task).result()

    def close(self) -> None:
        self.run(self._session.close())
        self._loop.close()

    async def fetch(self, endpoint: Endpoint, url: URL, kind: type[T], body: object = None) -> T:
        """Sends a GET, or a POST with `body`, and returns the JSON reply."""
        async with self._exchange(endpoint, url, None if body is None else msgspec.json.encode(body)) as response:
            return decode(await _read(endpoint, response), kind, endpoint)

    async def probe(self, endpoint: Endpoint, url: URL, kind: type[T]) -> T | None:
        """Requests an optional route. Only a refused connection is a failure."""
        try:
            return await asyncio.wait_for(self.fetch(endpoint, url, kind), _PROBE_SECONDS)
        except TimeoutError:
            return None
        except Failure as failure:
            if failure.refused or (failure.status == 503 and "Loading model" in str(failure)):
                raise
            return None

    async def upload(self, endpoint: Endpoint, url: URL, file: BinaryIO) -> None:
        async with self._exchange(endpoint, url, file):
            pass

    async def lines(self, endpoint: Endpoint, url: URL, body: object) -> list[tuple[float, bytes]]:
        """A streamed reply's lines, each with the seconds from sending to its arrival."""
        lines, rest, started = list[tuple[float, bytes]](), b"", time.perf_counter()
        async with self._exchange(endpoint, url, msgspec.json.encode(body)) as response:
            async for chunk in _chunks(endpoint, response):
                arrived = time.perf_counter() - started
                *whole, rest = (rest + chunk).split(b"\n")
                lines += [(arrived, line) for line in whole if line.strip()]
        return lines

    @asynccontextmanager
    async def _exchange(self, endpoint: Endpoint, url: URL, data: object) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if data is None else "POST"
        try:
            async with self._session.request(
                method, url, data=data, headers=endpoint.headers, proxy=endpoint.proxy, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    raise _rejection(endpoint, response, await _read(endpoint, response))
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            advice = "If a private authority signed it, name that authority's file in REQUESTS_CA_BUNDLE"
            cause = getattr(error.certificate_error, "verify_message", "it is not valid")
            raise Failure(f"the certificate of {endpoint} is not trusted: {cause}. {advice}", refused=True) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "os_error", "timed out")
            cause = "connection refused" if isinstance(cause, ConnectionRefusedError) else cause
            raise Failure(f"cannot connect to {endpoint}: {cause}", refused=True) from None
        except TimeoutError:
            raise Failure(f"{endpoint} gave no reply in {self.timeout:g} s (see `timeout`)") from None
        except (aiohttp.ClientError, OSError) as error:
            # The error's own text may quote the URL or the headers.
            raise Failure(f"{endpoint} closed the connection during its reply ({type(error).__name__})") from None


def _trusted_certificates() -> ssl.SSLContext | None:
    """The authorities that the user has named for other Python tools. Python itself reads SSL_CERT_FILE."""
    variable = next((name for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE") if os.environ.get(name)), None)
    if variable is None:
        return None
    path = Path(os.environ[variable]).expanduser()
    try:
        return ssl.create_default_context(capath=path) if path.is_dir() else ssl.create_default_context(cafile=path)
    except OSError as error:
        raise UsageError(f"{variable} names {path}, which cannot be read as certificates: {error}") from None


def _is_in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def _ctrl_c_cancels(task: asyncio.Task[Any]) -> Iterator[None]:
    """Ctrl-C is raised once the loop has stopped.

    `asyncio.Runner` raises it inside the loop if the task has just ended, which breaks the loop for the clean-up.
    """
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    cancellations = []
    signal.signal(signal.SIGINT, lambda *_: cancellations.append(task.get_loop().call_soon_threadsafe(task.cancel)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if cancellations:
            raise KeyboardInterrupt from None


def decode(body: bytes, kind: type[T], endpoint: Endpoint) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = endpoint.redact(str(error))
        raise Failure(f"{endpoint} sent an unusable reply ({cause}): {_excerpt(endpoint, body)}", 200) from None


async def _chunks(endpoint: Endpoint, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > MAX_OUTPUT_BYTES:
            raise Failure(f"{endpoint} sent a reply of more than {MAX_OUTPUT_BYTES // 2**20} MiB", 413)
        yield chunk


async def _read(endpoint: Endpoint, response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in _chunks(endpoint, response)])


def _excerpt(endpoint: Endpoint, body: bytes) -> str:
    """Secrets are removed before the text is shortened. Otherwise half of a secret could remain."""
    text = endpoint.redact(body.decode(errors="replace"))
    return " ".join(text[: 10 * _EXCERPT_CHARACTERS].split())[:_EXCERPT_CHARACTERS] or "(empty)"


def _rejection(endpoint: Endpoint, response: aiohttp.ClientResponse, body: bytes) -> Failure:
    status = response.status
    message = f"{endpoint} answered {status}: {_excerpt(endpoint, body)}"
    if status < 400:
        message = f"{endpoint} answered {status}, a redirect. Redirects are not followed, so give the final URL"
    elif status in (401, 403):
        message += f" (the key comes from {DEFAULT_KEY_VARIABLE}, or from the variable that `api_key_env` names)"
    return Failure(message, status, retry_after=_seconds_until(response.headers.get("Retry-After", "")))


def _seconds_until(retry_after: str) -> float:
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
