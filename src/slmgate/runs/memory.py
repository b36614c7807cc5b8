"""Whether several models can stay loaded at once."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import psutil

from slmgate.backends.hub import locate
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
    """Keeps models loaded if they fit together, and else unloads the one before. `swapped` says that it had to."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.swapped = False
        self._models = models
        self._last: Model | None = None

    @cached_property
    def together(self) -> bool:
        return fit_together(self._models)

    def in_turn(self, models: Iterable[Model]) -> list[Model]:
        """These models, each once, starting with the one that was used last."""
        return sorted(dict.fromkeys(models), key=lambda model: model is not self._last)

    def use(self, model: Model) -> Model:
        """Makes room for a model that is about to be asked."""
        if not self.together and self._last is not None and self._last is not model:
            self._last.close()
            self.swapped = True
        self._last = model
        return model
