"""The user's own function as a scorer."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from types import ModuleType
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from slmgate.errors import ConfigError
from slmgate.records import SCORE, Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, Unscored
from slmgate.scorers.sibling_modules import SiblingModules
from slmgate.scorers.text import shown
from slmgate.settings import suggest

_WORDS = ("extracted", "reason", "failure")


class GradingSettings(ScorerSettings, frozen=True, kw_only=True):
    """`corpus_metrics` gives each such metric's formula over the `counts` that the function returns."""

    details: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    lower_is_better: tuple[str, ...] = ()
    corpus_metrics: dict[Annotated[str, Meta(min_length=1)], str] = {}

    def __post_init__(self) -> None:
        if taken := {SCORE, *_WORDS}.intersection(self.details):
            raise ValueError(f"{min(taken)!r} cannot be the name of a detail")
        if twice := {SCORE, *self.details}.intersection(self.corpus_metrics):
            raise ValueError(f"{min(twice)!r} cannot be the name of a corpus metric too")
        if unknown := set(self.lower_is_better) - {SCORE, *self.details, *self.corpus_metrics}:
            raise ValueError(f"`lower_is_better` names {min(unknown)!r}, which is neither `score` nor in `details`")


class Grading(Scorer):
    """Grades with a user's function of `(output, example)`, wherever that comes from."""

    version = 2
    settings: GradingSettings
    _label: str

    def details(self, example: Example) -> Iterable[str]:
        return self.settings.details

    def corpus_metrics(self) -> Mapping[str, str]:
        return self.settings.corpus_metrics

    def lower_is_better(self) -> Iterable[str]:
        return self.settings.lower_is_better

    def score(self, example: Example, answer: Answer) -> Score | Unscored:
        row = {**example.extra, "id": example.id, "input": example.input, "expected": example.expected}
        row |= {"slices": example.slices, "output_tool_calls": answer.tool_calls}
        if (confidence := answer.confidence) is not None:
            row |= {"output_confidence": confidence, "output_logprobs": answer.logprobs}
            row |= {"output_choices": answer.choices}
        returned = self._call(answer.text, _copied(row))
        values: dict[str, Any] = dict(returned) if isinstance(returned, Mapping) else {SCORE: returned}
        extracted, reason, failure = (values.pop(key, None) for key in _WORDS)
        counts = values.pop("counts", None) if self.settings.corpus_metrics else {}
        if not isinstance(counts, Mapping) or not all(map(_is_number, counts.values())):
            return Unscored(f"{self._label} returned {shown(counts)} as 'counts', not a mapping of numbers")
        for name in (SCORE, *self.settings.details, *values):
            if not _is_number(values.get(name)):
                return Unscored(f"{self._label} returned {shown(values.get(name))} as {name!r}, not a number")
        details = {name: float(value) for name, value in values.items()}
        words = reason and str(reason), failure and str(failure)
        counts = {str(name): float(value) for name, value in counts.items()}
        return Score(details.pop(SCORE), _copied(extracted), *words, details, counts)

    def _call(self, output: str, example: dict[str, Any]) -> object:
        raise NotImplementedError


class PythonSettings(GradingSettings, frozen=True, kw_only=True):
    """`function` is `FILE.py:NAME`. `files` are the others that it depends on."""

    function: str
    files: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.function.rpartition(":")[0].endswith(".py"):
            raise ValueError("`function` must be like scorers.py:grade")
        super().__post_init__()


class Python(Grading):
    Settings = PythonSettings
    settings: PythonSettings

    def __init__(self, settings: PythonSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._label = settings.function
        file, _, self._name = settings.function.rpartition(":")
        sources = [context.read(written) for written in (file, *settings.files)]
        self._hashes = [hashlib.sha256(source).hexdigest() for source in sources]
        self._siblings = SiblingModules(context.place.path(file).parent)
        self._function = self._load(file, sources[0])

    def manifest(self) -> dict[str, Any]:
        settings = {key: value for key, value in super().manifest().items() if key != "corpus_metrics"}
        return {**settings, "function": self._name, "files": self._hashes}

    def _call(self, output: str, example: dict[str, Any]) -> object:
        with self._siblings.importable(), redirect_stdout(sys.stderr):  # Standard output is for results.
            return self._function(output, example)

    def _load(self, file: str, source: bytes) -> Callable[[str, dict[str, Any]], object]:
        """Runs exactly the bytes that were hashed. Modules in the same folder can be imported."""
        path = self.context.place.path(file)
        module = ModuleType(f"slmgate_scorer_{self._hashes[0][:12]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        try:
            with self._siblings.importable(), redirect_stdout(sys.stderr):
                exec(compile(source, path, "exec"), module.__dict__)
        except (Exception, SystemExit) as error:
            raise ConfigError(f"{self.context.place}: {file} does not load: {type(error).__name__}: {error}") from None
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        if self._name not in functions:
            cause = f"{file} has no function {self._name!r}"
            raise ConfigError(f"{self.context.place}: {cause}. {suggest(self._name, functions)}")
        return functions[self._name]  # type: ignore[no-any-return]


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str)


def _copied(value: Any) -> Any:
    """As plain JSON values, so that the function can neither change an example nor return what cannot be stored."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))
