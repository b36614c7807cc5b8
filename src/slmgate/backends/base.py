"""The backend protocol, and the further things that some backends can do."""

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

    It may have `traits`, and what else it can do shows in the further protocols below.
    """

    Settings: ClassVar[type[BackendSettings]]

    def __init__(self, settings: Any, place: Place) -> None: ...

    def identity(self) -> Identity:
        """What this is, found without loading the model: a gate whose outputs are stored asks nothing else."""

    def generate(self, requests: Sequence[Request]) -> Answers:
        """Yields each request's index and generation as it finishes. The caller may stop early.

        A request that fails yields `Generation.failure`; when none can succeed, raises `BackendError`.
        What the runtime would ignore in silence raises `UsageError`.
        """

    def close(self) -> None: ...


class RenderedPrompt(Struct, frozen=True):
    """A request as the model sees it. What a runtime does not tell is None."""

    text: str | None
    tokens: list[int] | None
    token_count: int | None
    bos_token: int | None = None
    stop_tokens: list[int] | None = None


class Timing(Struct, frozen=True):
    """One request, timed from when it was sent. `cached_tokens` of the prompt were not computed again.

    `peak_memory_bytes` is for a runtime whose process we cannot see.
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
        """The tokens that one prompt and its answer may take together."""


@runtime_checkable
class KnowsItsInputs(Protocol):
    """A backend whose answers were made earlier, and which knows the inputs that they were made for."""

    def other_questions(self, task: str, examples: Sequence[Example], dataset: Sequence[Example]) -> dict[str, str]:
        """The ids of the `examples` whose answer is for another question, each with the cause."""


@runtime_checkable
class Times(Protocol):
    def load(self) -> float | None:
        """Loads the model afresh and returns the seconds it took, or None where that is not ours to do."""

    def process_id(self) -> int | None:
        """The runtime's process, if it is on this machine."""

    def file_bytes(self) -> int | None:
        """The size of the weights as they ship."""

    def time(self, request: Request, *, cold: bool) -> Timing | None:
        """Times one request alone. `cold` forbids a cached prefix; None says that this cannot be arranged."""


@runtime_checkable
class GivesLogits(Protocol):
    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]: ...

    def log_probabilities(self, tokens: list[int], start: int) -> NDArray[np.float32]:
        """One row over the vocabulary for each of `tokens[start:]`, given the tokens before it."""


@runtime_checkable
class GivesLikelihoods(Protocol):
    def likelihoods(self, requests: Sequence[Request]) -> Answers:
        """Answers likelihood requests, as `generate` answers the others."""


@runtime_checkable
class ScoresText(GivesLogits, Renders, Protocol):
    """A backend that can tell how likely a text is after a prompt."""
