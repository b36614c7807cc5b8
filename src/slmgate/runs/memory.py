"""Whether several models can stay loaded at once."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import psutil

from slmgate.backends.checkpoint import locate
from slmgate.backends.served.settings import is_url
from slmgate.config.values import PYTHON
from slmgate.errors import SlmgateError
from slmgate.runs.model import Model

# 16-bit weights may be loaded as float32, and a runtime needs room for itself and its cache.
_BYTES_PER_FILE_BYTE = 2.5
_RUNTIME_BYTES = 2**30


def fit_together(models: Sequence[Model]) -> bool:
    """Whether these models fit in the free memory side by side. Where that is not known, they do not."""
    needs = [need for model in dict.fromkeys(models) if (need := _memory_needed(model))]
    return len(needs) < 2 or sum(needs) <= psutil.virtual_memory().available


def _memory_needed(model: Model) -> float:
    """What loading the model takes. A server and a Python value are loaded already."""
    live = model.live
    if live is None or live.traits.replays or is_url(live.spec.source) or live.spec.backend == PYTHON:
        return 0
    # A GPU's free memory is not known here, and some runtimes take nearly all of it.
    if live.identity.settings.get("device", "cpu") != "cpu":
        return float("inf")
    revision = live.spec.options.get("revision")
    try:
        path = (
            live.place.path(live.spec.source) if live.traits.served else locate(live.spec.source, live.place, revision)
        )
        files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
        return _RUNTIME_BYTES + _BYTES_PER_FILE_BYTE * sum(file.stat().st_size for file in files)
    except (OSError, SlmgateError):
        return float("inf")


class Residence:
    """Decides which of some `models` stay loaded. With `side_by_side` they all do if they fit, and else only one does.

    Attributes:
        swapped: Whether it has had to unload one.
    """

    def __init__(self, models: Sequence[Model], side_by_side: bool = True) -> None:
        self.swapped, self.side_by_side = False, side_by_side
        self._models = models
        self._last: Model | None = None

    @property
    def together(self) -> bool:
        return self.side_by_side and self._fit

    @cached_property
    def _fit(self) -> bool:
        return fit_together(self._models)

    def unload(self) -> None:
        """Unloads all of them, as before a judge is asked."""
        for model in self._models:
            model.close()

    def in_turn(self, models: Iterable[Model]) -> list[Model]:
        """These models, each once, starting with the one that was used last."""
        return sorted(dict.fromkeys(models), key=lambda model: model is not self._last)

    def use(self, model: Model) -> Model:
        """Makes room for a model that is about to be asked."""
        if not self.together:
            for other in (other for other in self._models if other.backend is not model.backend):
                self.swapped |= other is self._last
                other.close()
        self._last = model
        return model
