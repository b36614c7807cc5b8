"""Single HTTP requests to a server, whose secrets stay out of every message. Every fault becomes a `RequestError`."""

import asyncio
import base64
import ipaddress
import json
import os
import re
import signal
import ssl
import threading
import time
import urllib.request
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import BackendError, ConfigError, UsageError
from slmgate.limits import MAX_OUTPUT_BYTES
from slmgate.settings import Place

DEFAULT_KEY_VARIABLE = "SLMGATE_API_KEY"

_SECRET_NAME = re.compile(r"auth|key|token|secret|pass|cookie|credential|sig", re.IGNORECASE)
_PUBLIC_NAME = re.compile(r"accept.*|content-type|user-agent|.*version", re.IGNORECASE)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)\S{12,}|\S{24,}")
# A shorter key is a placeholder such as "none", and hiding that word in answers would change their scores.
_SHORTEST_IN_ANSWERS = 8
_SHORTEST_IN_MESSAGES = 3

T = TypeVar("T")

_CONNECT_SECONDS = 15
_PROBE_SECONDS = 5
_EXCERPT_CHARACTERS = 500


class Endpoint:
    """`api` is the URL that ends in /v1, and `root` the one above it. `str()` shows the host alone."""

    def __init__(self, source: str, settings: ServedSettings, place: Place) -> None:
        url = _parse(source, place)
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        bare = url.with_user(None)
        self.api = bare.with_path(path).with_query(url.query)
        self.root = bare.with_path(path.removesuffix("/v1")).with_query(url.query)
        self.process_id: int | None = None  # Set for a server that we started.
        self.headers = _headers(url, settings, place)
        secrets = _spellings(_secrets(url, self.headers))
        self._in_messages = [secret for secret in secrets if len(secret) >= _SHORTEST_IN_MESSAGES]
        self._in_answers = [secret for secret in secrets if len(secret) >= _SHORTEST_IN_ANSWERS]
        direct = self.is_local or urllib.request.proxy_bypass(str(url.host))
        self.proxy = None if direct else urllib.request.getproxies().get(url.scheme)

    def __str__(self) -> str:
        return str(self.api.origin())

    @property
    def is_local(self) -> bool:
        try:
            address = ipaddress.ip_address(str(self.api.host))
        except ValueError:
            return self.api.host == "localhost"
        return address.is_loopback or address.is_unspecified

    def redact(self, text: str, *, answer: bool = False) -> str:
        for secret in self._in_answers if answer else self._in_messages:
            text = text.replace(secret, "[redacted]")
        return text


def below(url: URL, path: str) -> URL:
    return (url / path).with_query(url.query)


def _parse(source: str, place: Place) -> URL:
    try:
        url = URL(source).with_fragment(None)
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass
    raise ConfigError(f"{place}: the server's address is not a URL such as http://127.0.0.1:8000/v1.")


def _headers(url: URL, settings: ServedSettings, place: Place) -> dict[str, str]:
    def variable(name: str, key: str) -> str:
        if value := os.environ.get(name, "").strip():
            return value
        # A value that does not look like a variable name may be the key itself.
        shown = name if re.fullmatch(r"[A-Z][A-Z0-9_]*", name) else "that it names"
        raise ConfigError(f"{place / key}: the environment variable {shown} is not set.")

    headers = {"content-type": "application/json"}
    if settings.api_key_env:
        headers["authorization"] = f"Bearer {variable(settings.api_key_env, 'api_key_env')}"
    elif url.user or url.password:
        pair = f"{url.user or ''}:{url.password or ''}"
        headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    elif key := os.environ.get(DEFAULT_KEY_VARIABLE, "").strip():
        headers["authorization"] = f"Bearer {key}"
    for name, value in settings.headers.items():
        headers[name.lower()] = re.sub(r"\$\{(\w+)\}", lambda found: variable(found[1], "headers"), value).strip()
    if not all(re.fullmatch(r"[\w-]+", name) and value.isprintable() for name, value in headers.items()):
        raise ConfigError(f"{place}: a header or the API key contains a line break or a character that HTTP forbids.")
    return headers


def _secrets(url: URL, headers: dict[str, str]) -> set[str]:
    secrets = {url.password or url.user or "", *filter(_LOOKS_RANDOM.fullmatch, [*url.parts, url.user or ""])}
    for name, value in [*headers.items(), *url.query.items()]:
        if _SECRET_NAME.search(name) or (_LOOKS_RANDOM.search(value) and not _PUBLIC_NAME.fullmatch(name)):
            secrets |= {value, value.rpartition(" ")[2], *re.findall(r"=([^=; ]{8,})", value)}
    return secrets


def _spellings(secrets: set[str]) -> list[str]:
    """The forms in which a server may echo them, longest first."""
    forms = {form for s in secrets for form in (s, quote(s), quote(s, ""), json.dumps(s)[1:-1], s.replace("/", "\\/"))}
    return sorted(forms, key=len, reverse=True)


class RequestError(BackendError):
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
        self._loop = asyncio.new_event_loop()
        self._session = self.run(self._open_session())

    @cached_property
    def _tls(self) -> ssl.SSLContext | bool:
        return _trusted_certificates() or True

    async def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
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
        except RequestError as failure:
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
        tls = self._tls if url.scheme == "https" else True  # Reading the certificates is slow.
        try:
            async with self._session.request(
                method, url, data=data, headers=endpoint.headers, proxy=endpoint.proxy, ssl=tls, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    raise _rejection(endpoint, response, await _read(endpoint, response))
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            advice = "If a private authority signed it, name that authority's file in REQUESTS_CA_BUNDLE"
            cause = getattr(error.certificate_error, "verify_message", "it is not valid")
            raise RequestError(
                f"the certificate of {endpoint} is not trusted: {cause}. {advice}", refused=True
            ) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "os_error", "timed out")
            cause = "connection refused" if isinstance(cause, ConnectionRefusedError) else cause
            raise RequestError(f"cannot connect to {endpoint}: {cause}", refused=True) from None
        except TimeoutError:
            raise RequestError(f"{endpoint} gave no reply in {self.timeout:g} s (see `timeout`)") from None
        except (aiohttp.ClientError, OSError) as error:
            # The error's own text may quote the URL or the headers.
            raise RequestError(f"{endpoint} closed the connection during its reply ({type(error).__name__})") from None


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
        raise RequestError(f"{endpoint} sent an unusable reply ({cause}): {_excerpt(endpoint, body)}", 200) from None


async def _chunks(endpoint: Endpoint, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > MAX_OUTPUT_BYTES:
            raise RequestError(f"{endpoint} sent a reply of more than {MAX_OUTPUT_BYTES // 2**20} MiB", 413)
        yield chunk


async def _read(endpoint: Endpoint, response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in _chunks(endpoint, response)])


def _excerpt(endpoint: Endpoint, body: bytes) -> str:
    """Secrets are removed before the text is shortened. Otherwise half of a secret could remain."""
    text = endpoint.redact(body.decode(errors="replace"))
    return " ".join(text[: 10 * _EXCERPT_CHARACTERS].split())[:_EXCERPT_CHARACTERS] or "(empty)"


def _rejection(endpoint: Endpoint, response: aiohttp.ClientResponse, body: bytes) -> RequestError:
    status = response.status
    message = f"{endpoint} answered {status}: {_excerpt(endpoint, body)}"
    if status < 400:
        message = f"{endpoint} answered {status}, a redirect. Redirects are not followed, so give the final URL"
    elif status in (401, 403):
        message += f" (the key comes from {DEFAULT_KEY_VARIABLE}, or from the variable that `api_key_env` names)"
    return RequestError(message, status, retry_after=_seconds_until(response.headers.get("Retry-After", "")))


def _seconds_until(retry_after: str) -> float:
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
