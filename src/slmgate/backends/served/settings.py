"""The keys that every served model takes."""

import re
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from slmgate.backends.base import BackendSettings
from slmgate.backends.checkpoint import locate
from slmgate.errors import ConfigError
from slmgate.files.digests import weights_sha256
from slmgate.records import Identity
from slmgate.settings import Place

Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]


class ServedSettings(BackendSettings, frozen=True, kw_only=True):
    name: str | None = None
    answers_as: str | None = None
    weights: str | None = None
    concurrency: Positive | None = None
    replicas: tuple[str, ...] = ()
    api_key_env: str | None = None
    headers: dict[str, str] = {}
    timeout: Seconds = 300.0
    retries: Annotated[int, Meta(ge=0)] = 4
    context: Positive | None = None
    template_args: dict[str, Any] = {}
    extra_body: dict[str, Any] = {}


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def with_declared(identity: Identity, weights: str | None, place: Place) -> Identity:
    """`weights` is a SHA-256, a path or a Hub id.

    It pins the weights, and must match any hash that the runtime reports.
    """
    if weights is None:
        return identity
    written = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", weights.lower())
    declared = written[1] if written else weights_sha256(locate(weights, place))
    if identity.pinned != "verified":
        return replace(identity, pinned="declared", weights_sha256=declared)
    if declared not in (identity.weights_sha256, identity.adapter_sha256):
        raise ConfigError(
            f"{place / 'weights'}: {weights} has the hash {declared[:12]}, "
            f"but the runtime loaded other weights, with the hash {str(identity.weights_sha256)[:12]}."
        )
    return identity
