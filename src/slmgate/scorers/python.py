"""The user's own function as a scorer."""

import ast
import hashlib
import inspect
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from slmgate.errors import ConfigError
from slmgate.files.fingerprint import fingerprint, name_of
from slmgate.heldout import is_hidden
from slmgate.records import SCORE, Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, Unscored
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
        with _silenced() if is_hidden(example) else nullcontext():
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
    """`function` is `FILE.py:NAME`. `files` are what it depends on, besides the modules beside it."""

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
        imported = (hashlib.sha256(path.read_bytes()).hexdigest() for path in _imported_by(context.place.path(file)))
        self._hashes += [sha256 for sha256 in imported if sha256 not in self._hashes]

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


def _imported_by(file: Path) -> list[Path]:
    """The files beside a script that it imports, directly or through each other. A package counts whole."""
    found = [file]
    for path in found:
        with suppress(SyntaxError, ValueError):
            for name in sorted(_imported_names(ast.parse(path.read_bytes()))):
                files = [*file.parent.glob(f"{name}.py"), *sorted(file.parent.glob(f"{name}/**/*.py"))]
                found += [one for one in files if one not in found]
    return found[1:]


def _imported_names(module: ast.Module) -> set[str]:
    names = [alias.name for node in ast.walk(module) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(module) if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


@contextmanager
def _silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str)


def _copied(value: Any) -> Any:
    """As plain JSON values, so that the function can neither change an example nor return what cannot be stored."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))


# Lets a user's file import the modules beside it, without one folder's `helpers` standing in for another's.


class SiblingModules:
    """The modules that code has imported from one folder. Python knows of them only while that code runs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._modules: dict[str, ModuleType] = {}
        self._added = [str(self._folder)]  # The user's code may add to the search path too.

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Installed packages come before the folder, and the working directory after it."""
        search_path, working = sys.path, ("", str(Path.cwd()))
        sys.path = sorted([*search_path, *self._added], key=working.__contains__)
        sys.modules.update(self._modules)
        count = len(sys.modules)
        try:
            yield
        finally:
            for name in list(sys.modules)[count:] if len(sys.modules) > count else ():
                if self._holds(name):
                    self._modules[name] = sys.modules[name]
            for name in self._modules:
                sys.modules.pop(name, None)
            self._added = [entry for entry in sys.path if entry not in search_path]
            sys.path = search_path

    def _holds(self, name: str) -> bool:
        """Whether the module, or the package that it is part of, lies in the folder itself."""
        spec = getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin]) if spec else []
        return any(place and Path(place).absolute().parent == self._folder for place in places)


# A function that the caller passes from Python, as a scorer.


class FunctionSettings(GradingSettings, frozen=True, kw_only=True):
    function: Any


class FunctionScorer(Grading):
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
