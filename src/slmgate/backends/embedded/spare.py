"""Passes a worker from one model to the next when both have the same base, so that the base is loaded only once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol
from weakref import WeakSet

if TYPE_CHECKING:
    from slmgate.backends.embedded.process import Worker


class Variant(Protocol):
    def shares_base_with(self, other: object) -> bool: ...


class SpareWorker:
    """Holds at most one idle worker, and only while a model that could use it is open and has not run yet."""

    def __init__(self) -> None:
        self._waiting: WeakSet[Variant] = WeakSet()
        self._spare: tuple[Variant, Worker] | None = None

    def expect(self, model: Variant) -> None:
        self._waiting.add(model)

    def is_wanted_after(self, model: Variant) -> bool:
        return any(other is not model and model.shares_base_with(other) for other in list(self._waiting))

    def take(self, model: Variant) -> Worker | None:
        """The idle worker, if it has this model's base. Otherwise it is ended, so that its memory is free."""
        self._waiting.discard(model)
        if self._spare and self._spare[1].alive and self._spare[0].shares_base_with(model):
            (_, worker), self._spare = self._spare, None
            return worker
        self.end()
        return None

    def release(self, model: Variant, worker: Worker | None) -> None:
        """Takes note that a model is closed, and keeps or ends its worker."""
        self._waiting.discard(model)
        if worker and worker.idle and self.is_wanted_after(model):
            self.end()
            worker.hold()
            self._spare = (model, worker)
            return
        if worker:
            worker.close()
        if self._spare and not self.is_wanted_after(self._spare[0]):
            self.end()

    def end(self) -> None:
        if self._spare:
            self._spare[1].close()
        self._spare = None


SPARE = SpareWorker()
