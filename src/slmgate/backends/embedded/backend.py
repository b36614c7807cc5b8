"""The part of an embedded backend that runs in the main process. It never imports the runtime."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from weakref import WeakSet

from msgspec import Meta
from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt, Timing, Traits
from slmgate.backends.templates import always_starts_with
from slmgate.errors import BackendError, ConfigError, MissingExtraError
from slmgate.files.digests import remembered
from slmgate.files.text import read_text
from slmgate.progress import log
from slmgate.records import Identity, Request
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.embedded.engine import Logits
    from slmgate.backends.embedded.process import Worker

# Raised whenever a change to sampling or an engine can change an output by more than batching already does.
ENGINE_VERSION = {"slmgate-engine": "1"}
# Outputs without this mark had a BOS before a template that has none, and must not be reused.
_BOS_VERSION = {"slmgate-bos": "template"}

_DEFAULT_CONTEXT = 8192
PLAIN_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n\\n') }}"

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")


class EmbeddedSettings(BackendSettings, frozen=True, kw_only=True):
    revision: str | None = None
    context: Annotated[int, Meta(ge=2)] | None = None
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    threads: Annotated[int, Meta(ge=1)] | None = None
    concurrency: Annotated[int, Meta(ge=1, le=255)] = 32
    batch_tokens: Annotated[int, Meta(ge=32)] = 512


def common_settings(
    settings: EmbeddedSettings, trained_context: int | None, repetition_penalty: float | None = None
) -> dict[str, Any]:
    """The part of an identity's settings that every embedded backend has. The penalty is the model's own."""
    common: dict[str, Any] = {
        "context": settings.context or min(trained_context or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT),
        "threads": settings.threads or default_threads(),
        "concurrency": settings.concurrency,
        "batch_tokens": settings.batch_tokens,
    }
    if repetition_penalty not in (None, 1):
        common["repetition_penalty"] = repetition_penalty
    return common


def named_template(named: str, place: Place) -> str:
    """The template that the setting `chat_template` names."""
    if named == "plain":
        return PLAIN_TEMPLATE
    return named if "{{" in named or "{%" in named else read_text(place.path(named))


def with_templates(
    identity: Identity, settings: EmbeddedSettings, place: Place, own: Mapping[str, str], added_bos: str | None = None
) -> Identity:
    """The identity with the templates that make its prompts.

    Args:
        identity: Its other fields.
        settings: Their `chat_template` is a file, a template's text, or `plain` for a base model.
        place: Where the settings were written.
        own: The model's own templates, by name.
        added_bos: The token that a checkpoint's tokenizer puts before a plain text, and not before a chat.
    """
    named, for_tools = settings.chat_template, None
    if named is not None:
        template = named_template(named, place)
    elif "default" in own:
        template, for_tools = own["default"], own.get("tool_use")
    else:
        raise ConfigError(f"{place}: the model has no chat template. Set `chat_template` to a file, or to `plain`.")
    runtime = identity.runtime
    if added_bos and template != PLAIN_TEMPLATE and not always_starts_with(template, added_bos):
        runtime = runtime | _BOS_VERSION
    return replace(
        identity, runtime=runtime, chat_template=template, tool_template=for_tools, template_args=settings.template_args
    )


class Embedded(ABC):
    """A subclass pins its model, and gives the function that loads it. Only the worker imports the runtime."""

    loader: Callable[..., object]
    traits = Traits(served=False)

    def __init__(self, settings: Any, place: Place) -> None:
        self.settings = settings
        self.place = place
        self._started: Worker | None = None
        _SPARE.expect(self)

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
        loader = self.loader
        if share_base and _SPARE.is_wanted_after(self):
            loader = partial(loader, keep_base=True)
        if not share_base:
            _SPARE.end()
        if worker := _SPARE.take(self):
            worker.rename(source)
            worker.hold(loader, self.files(), identity)
        else:
            worker = Worker(source, loader, self.files(), identity, env=thread_environment())
        self._started = worker
        if self.pin() != identity:
            worker.close()
            raise BackendError(f"{source} changed while it was in use. Run again when the file is completely written.")
        if method := worker.call("method"):
            log.info("It runs %s.", method)
        return worker

    def close(self) -> None:
        worker, self._started = self._started, None
        _SPARE.release(self, worker)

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


class SpareWorker:
    """Passes a worker from one model to the next when both have the same base, so that the base is loaded only once.

    It holds at most one idle worker, and only while a model that could use it is open and has not run yet.
    """

    def __init__(self) -> None:
        self._waiting: WeakSet[Embedded] = WeakSet()
        self._spare: tuple[Embedded, Worker] | None = None

    def expect(self, model: Embedded) -> None:
        self._waiting.add(model)

    def is_wanted_after(self, model: Embedded) -> bool:
        return any(other is not model and model.shares_base_with(other) for other in list(self._waiting))

    def take(self, model: Embedded) -> Worker | None:
        """The idle worker, if it has this model's base. Otherwise it is ended, so that its memory is free."""
        self._waiting.discard(model)
        if self._spare and self._spare[1].alive and self._spare[0].shares_base_with(model):
            (_, worker), self._spare = self._spare, None
            return worker
        self.end()
        return None

    def release(self, model: Embedded, worker: Worker | None) -> None:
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


_SPARE = SpareWorker()


def versions(extra: str, *packages: str) -> dict[str, str]:
    try:
        return {package: version(package) for package in packages}
    except PackageNotFoundError:
        raise MissingExtraError.naming("This model", extra) from None


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's CPU quota."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed, cpu_quota() or allowed)


def thread_environment() -> dict[str, str]:
    """Makes idle OpenMP threads sleep sooner, unless the user has chosen how they wait.

    By default they spin for so long that, on a busy machine, they take the core from the thread that they wait for.
    """
    return {} if os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} else {"GOMP_SPINCOUNT": "3000"}


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The whole CPUs that Linux's control groups allow this process, or None if there is no limit.

    A thread above the quota is paused, and all the others then wait for it. So a fraction is rounded down.
    """
    quotas = []
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A parent's limit holds too. In a container, the container's own group is often mounted as the top one.
        for parent in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / "sys/fs/cgroup" / controllers / parent
            version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            limit = _words(folder / "cpu.max") or version_1
            if len(limit) == 2 and limit[0].isdigit():
                quotas.append(max(int(limit[0]) // int(limit[1]), 1))
    return min(quotas, default=None)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def find_gpu(probe: str, package: str) -> str:
    """Runs the Python code `probe`, which prints a GPU's name or nothing. It is slow, so it runs once per boot."""
    if sys.platform != "darwin" and not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return ""
    import psutil

    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    machine = [platform.node(), psutil.boot_time(), visible]

    def ask() -> str:
        return subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True, text=True).stdout.strip()

    spec = find_spec(package)
    install = Path(spec.origin if spec and spec.origin else sys.executable)
    return remembered([probe, str(install), install.stat().st_ctime_ns, machine], str, ask)
