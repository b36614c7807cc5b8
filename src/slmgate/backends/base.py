"""The backend protocol, and the optional capabilities that a backend can add."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from msgspec import Struct

from slmgate.plugins import load_plugin, plugin_names
from slmgate.records import Example, Generation, Identity, Request
from slmgate.settings import Place

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from slmgate.backends.target import Remote

Answers = Generator[tuple[int, Generation], None, None]


class BackendSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A model's keys in slmgate.yaml. Each backend adds its own."""

    source: str


class Traits(Struct, frozen=True, kw_only=True):
    """What a backend says of itself, as the class attribute `traits`. The defaults assume the least.

    `claims` is asked, with a source and the path that it would be, when a model names no backend.
    `served` says that another program answers: its replies are checked, and its settings may hold a secret.
    `replays` says that the answers were made earlier, so nothing new can be asked.
    """

    claims: Callable[[str, Path], bool] = lambda _source, _path: False
    served: bool = True
    replays: bool = False


@cache
def traits_of(backend: str) -> Traits:
    """The traits of the backend with this name. One that is not installed, or has none, gets the defaults."""
    kind = load_plugin("backend", backend, Place()) if backend in plugin_names("backend") else None
    return getattr(kind, "traits", Traits())


class Backend(Protocol):
    """A runtime with one model. It loads on first use, and again after `close`.

    It may have `traits`, and may implement the optional protocols below.
    """

    Settings: ClassVar[type[BackendSettings]]

    def __init__(self, settings: Any, place: Place) -> None: ...

    def identity(self) -> Identity:
        """The model's identity, found without loading it. A gate whose outputs are all stored needs nothing else."""

    def generate(self, requests: Sequence[Request]) -> Answers:
        """Yields each request's index and generation as it finishes. The caller may stop early.

        A request that fails yields `Generation.failure`; when none can succeed, raises `BackendError`.
        A setting that the runtime would silently ignore raises `UsageError`.
        """

    def close(self) -> None: ...


class RenderedPrompt(Struct, frozen=True):
    """A request as the model sees it. Anything that the runtime does not report is None."""

    text: str | None
    tokens: list[int] | None
    token_count: int | None
    bos_token: int | None = None
    stop_tokens: list[int] | None = None


class Timing(Struct, frozen=True):
    """One request, timed from when it was sent. `cached_tokens` of the prompt came from the cache.

    `peak_memory_bytes` is for a runtime whose process is not on this machine.
    """

    first_token_seconds: float
    last_token_seconds: float
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None = None
    peak_memory_bytes: int | None = None


@runtime_checkable
class Renders(Protocol):
    def render(self, request: Request) -> RenderedPrompt: ...

    def context_size(self) -> int | None:
        """The maximum number of tokens in a prompt and its answer together."""


@runtime_checkable
class KnowsItsInputs(Protocol):
    """A backend whose answers were made earlier, and which knows the inputs that they were made for."""

    def other_questions(self, task: str, examples: Sequence[Example], dataset: Sequence[Example]) -> dict[str, str]:
        """The ids of the `examples` whose answer is for another question, each with the cause."""


@runtime_checkable
class Times(Protocol):
    def load(self) -> float | None:
        """Reloads the model and returns the seconds it took, or None if slmgate does not control loading."""

    def process_id(self) -> int | None:
        """The runtime's process, if it is on this machine."""

    def file_bytes(self) -> int | None:
        """The size of the weights as they ship."""

    def time(self, request: Request, *, cold: bool) -> Timing | None:
        """Times a single request. `cold` forbids a cached prefix. Returns None if that cannot be arranged."""


@runtime_checkable
class RunsOnTarget(Protocol):
    def remote(self) -> Remote | None:
        """The runtime's process, while it runs on a target."""


@runtime_checkable
class GivesLogits(Protocol):
    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]: ...

    def log_probabilities(self, tokens: list[int], start: int) -> NDArray[np.float32]:
        """One row of logits for each of `tokens[start:]`, given the tokens before it."""


@runtime_checkable
class GivesLikelihoods(Protocol):
    def likelihoods(self, requests: Sequence[Request]) -> Answers:
        """Answers likelihood requests, as `generate` answers the others."""


@runtime_checkable
class ScoresText(GivesLogits, Renders, Protocol):
    """A backend that can report the likelihood of a text after a prompt."""
