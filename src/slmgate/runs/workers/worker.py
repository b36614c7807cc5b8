"""What runs on a Dask worker. It holds one model at a time, and touches no store."""

import inspect
import os
import threading
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from slmgate.backends.base import Backend
from slmgate.config.spec import ModelSpec
from slmgate.errors import UsageError
from slmgate.records import Identity
from slmgate.runs.sources import open_backend
from slmgate.settings import Place


class Pinning(Struct, frozen=True):
    """What one machine finds when it pins a model from its own files and packages."""

    identity: Identity
    slmgate: str

    @classmethod
    def of(cls, identity: Identity) -> "Pinning":
        return cls(identity, version("slmgate"))

    def require(self, other: "Pinning", whose: str) -> None:
        ours, theirs = dict(self._facts()), dict(other._facts())
        if unlike := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            differences = "; ".join(
                f"{name} is {ours.get(name)!r:.40}, not {theirs.get(name)!r:.40}" for name in unlike
            )
            raise UsageError(f"its model or runtime differs from {whose}: {differences}.")

    def _facts(self) -> Iterator[tuple[str, Any]]:
        yield "slmgate", self.slmgate
        for name, value in msgspec.to_builtins(self.identity).items():
            yield from value.items() if name in ("runtime", "settings") else [(name, value)]


class WorkOrder(NamedTuple):
    """A model, and the identity that a worker must find for it. `crowded` means that workers share a host."""

    spec: ModelSpec
    place: Place
    proof: Pinning
    crowded: bool


_turn = threading.Lock()
_held: Backend | None = None


def prove(spec: ModelSpec, place: Place) -> Pinning:
    return Pinning.of(open_backend(spec, place).identity())


def perform(order: WorkOrder, method: str, *arguments: object, **keywords: object) -> Any:
    """Calls a method of the model's backend. A worker that joined late is verified here."""
    global _held
    with _turn:
        if _held is None or _held.identity() != order.proof.identity:
            backend = open_backend(order.spec, order.place)
            Pinning.of(backend.identity()).require(order.proof, "the other workers'")
            _free()
            _held = backend
        if order.crowded:
            # Busy-waiting threads would take CPU time from other workers on the same host.
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        try:
            result = getattr(_held, method)(*arguments, **keywords)
            return list(result) if inspect.isgenerator(result) else result
        except BaseException:
            _free()
            raise


def release(identity: Identity) -> None:
    with _turn:
        if _held and _held.identity() == identity:
            _free()


def _free() -> None:
    global _held
    if _held:
        _held.close()
    _held = None
