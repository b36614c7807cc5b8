"""The part of an embedded backend that runs in the main process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt, Timing, Traits
from slmgate.backends.embedded.hardware import default_threads, thread_environment
from slmgate.backends.embedded.spare import SPARE
from slmgate.errors import BackendError, ConfigError
from slmgate.files.text import read_text
from slmgate.progress import log
from slmgate.records import Identity, Request
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.embedded.engine import Logits
    from slmgate.backends.embedded.process import Worker

# Raised whenever a change to sampling or an engine can change an output by more than batching already does.
ENGINE_VERSION = {"slmgate-engine": "1"}

_DEFAULT_CONTEXT = 8192
PLAIN_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n\\n') }}"


class EmbeddedSettings(BackendSettings, frozen=True, kw_only=True):
    revision: str | None = None
    context: Annotated[int, Meta(ge=2)] | None = None
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    threads: Annotated[int, Meta(ge=1)] | None = None
    concurrency: Annotated[int, Meta(ge=1, le=255)] = 32
    batch_tokens: Annotated[int, Meta(ge=32)] = 512


def common_settings(settings: EmbeddedSettings, trained_context: int | None) -> dict[str, Any]:
    """The part of an identity's settings that every embedded backend has."""
    return {
        "context": settings.context or min(trained_context or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT),
        "threads": settings.threads or default_threads(),
        "concurrency": settings.concurrency,
        "batch_tokens": settings.batch_tokens,
    }


def choose_template(named: str | None, own: str | None, place: Place) -> str:
    """`named` is the setting: a file, a template's text, or `plain` for a base model."""
    if named is None:
        if own is None:
            raise ConfigError(f"{place}: the model has no chat template. Set `chat_template` to a file, or to `plain`.")
        return own
    if named == "plain":
        return PLAIN_TEMPLATE
    return named if "{{" in named or "{%" in named else read_text(place.path(named))


class Embedded(ABC):
    """A subclass pins its model, and gives the function that loads it. Only the worker imports the runtime."""

    loader: Callable[..., object]
    traits = Traits(served=False)

    def __init__(self, settings: Any, place: Place) -> None:
        self.settings = settings
        self.place = place
        self._started: Worker | None = None
        SPARE.expect(self)

    @abstractmethod
    def pin(self) -> Identity: ...

    @abstractmethod
    def files(self) -> object:
        """The arguments that the loader needs in addition to the identity."""

    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files())

    @abstractmethod
    def weight_files(self) -> list[Path]: ...

    @property
    def gpus(self) -> int:
        """How many of a cluster worker's GPUs the model needs."""
        return 1

    def common_settings(self, trained_context: int | None) -> dict[str, Any]:
        return common_settings(self.settings, trained_context)

    def shares_base_with(self, other: object) -> bool:
        """Whether this model's worker could go on to run `other`. Its loader must then take `keep_base` too."""
        return False

    @cached_property
    def _identity(self) -> Identity:
        return self.pin()

    def identity(self) -> Identity:
        return self._identity

    @property
    def _worker(self) -> Worker:
        return self._started if self._started and self._started.alive else self._start(share_base=True)

    def _start(self, *, share_base: bool) -> Worker:
        from slmgate.backends.embedded.process import Worker

        source, identity = self.settings.source, self.identity()
        log.info("Loading %s with %s on %s.", source, identity.backend, identity.settings["device"])
        arguments = (self.files(), identity, *([True] if share_base and SPARE.is_wanted_after(self) else []))
        if not share_base:
            SPARE.end()
        if worker := SPARE.take(self):
            worker.rename(source)
            worker.hold(self.loader, *arguments)
        else:
            worker = Worker(source, self.loader, *arguments, env=thread_environment())
        self._started = worker
        if self.pin() != identity:
            worker.close()
            raise BackendError(f"{source} changed while it was in use. Run again when the file is completely written.")
        if method := worker.call("method"):
            log.info("It runs %s.", method)
        return worker

    def close(self) -> None:
        worker, self._started = self._started, None
        SPARE.release(self, worker)

    def generate(self, requests: Sequence[Request]) -> Answers:
        return self._worker.stream("generate", list(requests))

    def likelihoods(self, requests: Sequence[Request]) -> Answers:
        return self._worker.stream("likelihoods", list(requests))

    def render(self, request: Request) -> RenderedPrompt:
        rendered: RenderedPrompt = self._worker.call("render", request)
        return rendered

    def context_size(self) -> int:
        return int(self.identity().settings["context"])

    def load(self) -> float:
        self.close()
        # A base that is kept for other models would distort the measured time and memory.
        return float(self._start(share_base=False).call("seconds_to_load"))

    def process_id(self) -> int:
        return self._worker.process.pid

    def time(self, request: Request, *, cold: bool) -> Timing | None:
        timing: Timing | None = self._worker.call("time", request, cold)
        return timing

    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]:
        return list(self._worker.call("tokenize", text, add_bos))

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        rows: Logits = self._worker.call("log_probabilities", tokens, start)
        return rows
