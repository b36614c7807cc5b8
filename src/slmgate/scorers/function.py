"""A function that the caller passes from Python, as a scorer."""

import inspect
from collections.abc import Callable
from typing import Any

from slmgate.errors import ConfigError
from slmgate.files.fingerprint import fingerprint, name_of
from slmgate.scorers.base import Context
from slmgate.scorers.python import Grading, GradingSettings


class FunctionSettings(GradingSettings, frozen=True, kw_only=True):
    function: Any


class Function(Grading):
    """It grades as the `python` scorer does. The function's fingerprint stands in for the hash of a file."""

    Settings = FunctionSettings

    def __init__(self, settings: FunctionSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._function: Callable[[str, dict[str, Any]], object] = settings.function
        self._label = name_of(settings.function)
        self._fingerprint = fingerprint(settings.function)
        if inspect.iscoroutinefunction(settings.function):
            raise ConfigError(f"{context.place}: the scorer {self._label} is `async`. A scorer is a plain function.")
        try:
            inspect.signature(settings.function).bind("", {})
        except TypeError as error:
            raise ConfigError(f"{context.place}: {self._label} must take `(output, example)`: {error}.") from None

    def manifest(self) -> dict[str, Any]:
        keys = {key: getattr(self.settings, key) for key in ("type", "name", "main", "details", "lower_is_better")}
        return keys | {"version": self.version, "function": self._label, "fingerprint": self._fingerprint}

    def _call(self, output: str, example: dict[str, Any]) -> object:
        return self._function(output, example)
