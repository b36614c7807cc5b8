"""The content of slmgate.lock."""

from typing import Any, Literal

from msgspec import Struct

from slmgate.records import Pinned
from slmgate.results.decision import Ruling


class Lock(Struct, frozen=True, kw_only=True):
    """The promoted baseline. `fingerprint` covers its weights, template and own settings, on any machine.

    `settings` open it again if the config no longer does. A server has none here, since they may hold a key.
    """

    format: Literal[1] = 1
    model: str
    weights_sha256: str | None
    pinned: Pinned
    fingerprint: str
    settings: dict[str, Any] | None
    runs: list[str]
    decision: Ruling
    replaces: str
    time: str
