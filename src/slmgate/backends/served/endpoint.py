"""A server's address, and the secrets that go with it."""

import base64
import ipaddress
import json
import os
import re
import urllib.request
from urllib.parse import quote

from yarl import URL

from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import ConfigError
from slmgate.settings import Place

DEFAULT_KEY_VARIABLE = "SLMGATE_API_KEY"

_SECRET_NAME = re.compile(r"auth|key|token|secret|pass|cookie|credential|sig", re.IGNORECASE)
_PUBLIC_NAME = re.compile(r"accept.*|content-type|user-agent|.*version", re.IGNORECASE)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)\S{12,}|\S{24,}")
# A shorter key is a placeholder such as "none", and hiding that word in answers would change their scores.
_SHORTEST_IN_ANSWERS = 8
_SHORTEST_IN_MESSAGES = 3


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
