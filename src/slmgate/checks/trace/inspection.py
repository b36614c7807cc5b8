"""The cheap evidence: what a stage's files, prompts and weights show against the fine-tune. It runs no model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.checkpoint import Checkpoint, locate
from slmgate.backends.embedded.backend import Embedded, named_template
from slmgate.backends.openai import Launched, OpenAI
from slmgate.backends.served.settings import is_url
from slmgate.backends.templates import render_chat
from slmgate.checks.trace.frames import DATE, Frame, with_default_system, without_default_system
from slmgate.checks.trace.packaging import STOPS_BY_NAME, Packaging, bos_faults, packaging_faults, packaging_of
from slmgate.checks.trace.sight import projector_faults
from slmgate.checks.trace.training import Training
from slmgate.checks.trace.weights import WeightsCheck, compare_weights, not_compared
from slmgate.data.chat import text_of
from slmgate.errors import ConfigError
from slmgate.files.images import shows_images, without_images
from slmgate.records import Message, Request
from slmgate.report.wording import shorten
from slmgate.results.trace import Cause
from slmgate.runs.doctor import Prompts, compare_prompts
from slmgate.runs.model import Model

Files = Checkpoint | Path
"""A path is a GGUF file."""


def files_of(model: Model) -> Files | None:
    """The checkpoint or GGUF that a model runs, if it is on this machine."""
    backend, spec = model.backend, model.spec
    if isinstance(backend, Embedded):
        return files if isinstance(files := backend.files(), Files) else None
    if isinstance(backend, Launched) and not is_url(spec.source):
        return locate(spec.source, model.place, spec.options.get("revision"))
    if not isinstance(backend, OpenAI):
        return None
    _ = model.identity  # It checks the weights that the config declares against those that the server reports.
    declared = spec.options.get("weights")
    with closing(model):
        path = backend.server.weights or (model.place.path(declared) if declared else None)
    return None if path is None or not path.exists() else Checkpoint(path) if path.is_dir() else path


def is_ollama(model: Model) -> bool:
    return model.spec.backend == "ollama" or (is_url(model.spec.source) and model.identity.backend == "ollama")


def has_system(request: Request) -> bool:
    return request.messages[0].get("role") == "system"


@dataclass(frozen=True)
class FineTune:
    """The first stage of a chain, prompted as it was in training.

    Attributes:
        base: The base of a full fine-tune, if it is known.
        probes: A few requests like those that the artifact will get.
    """

    model: Model
    files: Files
    packaging: Packaging
    base: Path | None = None
    training: Training | None = None
    probes: Sequence[Request] = ()

    @property
    def system(self) -> str | None:
        return self.training.system if self.training else None

    @property
    def has_own_frame(self) -> bool:
        """Whether training did not use the chat template."""
        return self.training is not None and self.training.frame is not None

    @cached_property
    def template(self) -> str | None:
        """A chat template that gives training's prompts, and its system prompt where a request has none."""
        template = _template_of(self.model, self.packaging)
        if self.training and self.training.frame:
            template = ("{{ bos_token }}" if self.packaging.adds_bos else "") + self.training.frame.jinja()
        return with_default_system(template, self.system) if template and self.system else template

    def render(self, request: Request) -> str:
        arguments = self.model.spec.options.get("template_args", {})
        return render_chat(self.template or "", request, arguments, self.packaging.special_tokens)

    @cached_property
    def frame(self) -> Frame | None:
        return Frame.of(lambda messages: self.packaging.before_bos(self.render(Request(messages))))

    @cached_property
    def prompts(self) -> list[tuple[Request, str]]:
        """The probes that its template can render, with their text. Runtimes mark an image in ways of their own."""
        rendered = []
        for probe in map(without_images, self.probes):
            with suppress(ConfigError):
                rendered.append((probe, self.render(probe)))
        return rendered

    @cached_property
    def end(self) -> int | None:
        """The token that ended an answer in training."""
        if self.training and self.training.end is not None:
            return self.training.end
        token = self.packaging.leading_token(self.frame.around_answer[1]) if self.frame else None
        is_an_end = token in self.packaging.stops or STOPS_BY_NAME.fullmatch(self.packaging.name(token))
        return token if is_an_end else None

    @cached_property
    def used(self) -> dict[int, str]:
        """The added tokens in its prompts and answers."""
        text = "".join([*(text for _, text in self.prompts), self.training.text if self.training else ""])
        added = self.packaging.added.items()
        return {n: token for n, token in added if n == self.end or (token.replace("▁", "").strip() and token in text)}

    @cached_property
    def new_tokens(self) -> set[int]:
        is_adapter = isinstance(self.files, Checkpoint) and self.files.adapter
        base = self.files.base if isinstance(self.files, Checkpoint) and is_adapter else self.base
        known = packaging_of(Checkpoint(base)).tokens if base and self.used else {}
        return self.used.keys() - known.keys() if known else set()


@dataclass(frozen=True)
class Inspection:
    """What a stage shows without being run.

    Attributes:
        faults: What is certainly wrong.
        warnings: What is wrong only if the stage is used in a way that the trace cannot see.
        settled: The kinds of the doctor's findings that were looked for here, with more knowledge of training.
    """

    files: Files | None = None
    packaging: Packaging | None = None
    weights: WeightsCheck | None = None
    faults: list[Cause] = field(default_factory=list)
    warnings: list[Cause] = field(default_factory=list)
    settled: set[str] = field(default_factory=set)


def _weights(tuned: FineTune, stage: Model) -> WeightsCheck:
    if (files := files_of(stage)) is None:
        return not_compared(f"no checkpoint or GGUF of {stage.name} was found on this machine")
    if _is_configured_server(stage) and stage.identity.adapter_sha256:
        return not_compared(f"{stage.name} applies an adapter as it runs")
    return compare_weights(tuned.files, files, tuned.base, tuned.used, tuned.new_tokens)


def inspect(tuned: FineTune, stage: Model) -> Inspection:
    """A server is asked only to render the prompts."""
    files, weights = files_of(stage), _weights(tuned, stage)
    packaging = packaging_of(files) if files else None
    faults = [*weights.faults]
    if any(map(shows_images, tuned.probes)):
        faults += projector_faults(tuned.files, stage, files)
    if packaging:
        faults += packaging_faults(tuned.packaging, packaging, tuned.used, tuned.end)
    with closing(stage):
        served = _Served(tuned, stage, packaging)
        faults += {fault.kind: fault for fault in reversed([*served.faults()])}.values()
        warnings = [] if any(fault.detail == "system" for fault in faults) else [*served.without_system()]
    # A file's caller writes the messages. An Ollama model has a place for the system prompt, and is run without one.
    if is_url(stage.spec.source) and is_ollama(stage):
        faults, warnings = faults + warnings, []
    settled = {"template", "lost-system-prompt"} if served.compared else set()
    settled |= {"stop-token"} if packaging and tuned.end is not None else set()
    return Inspection(files, packaging, weights, faults, warnings, settled)


def frame_of(packaging: Packaging) -> Frame | None:
    """The frame of a model's own chat template."""
    return Frame.of(lambda turns: render_chat(packaging.template or "", Request(turns), {}, packaging.special_tokens))


def _is_configured_server(stage: Model) -> bool:
    """Whether the runtime may make other prompts than the file's template does."""
    spec = stage.spec
    return is_url(spec.source) or spec.backend == "ollama" or bool(spec.options.get("flags"))


def _template_of(model: Model, packaging: Packaging) -> str | None:
    named = model.spec.options.get("chat_template")
    return named_template(named, model.place) if named else packaging.template


class _Served:
    """The prompts that a stage's runtime really sends, against those of training."""

    def __init__(self, tuned: FineTune, stage: Model, packaging: Packaging | None) -> None:
        self._tuned, self._stage, self._packaging = tuned, stage, packaging
        self.compared = False
        self._from_file = packaging is not None and not _is_configured_server(stage)
        self._render: Callable[[Request], str | None] = self._by_template if self._from_file else self._by_runtime

    def _by_template(self, request: Request) -> str:
        assert self._packaging
        if not (template := _template_of(self._stage, self._packaging)):
            raise ConfigError("It has no chat template.")
        if self._tuned.training is None:  # Nothing tells that the system prompt which --fix put in is not training's.
            template = without_default_system(template)
        arguments = self._stage.spec.options.get("template_args", {})
        return render_chat(template, request, arguments, self._packaging.special_tokens)

    def _by_runtime(self, request: Request) -> str | None:
        backend = self._stage.backend
        return backend.render(request).text if isinstance(backend, OpenAI) else None

    def faults(self) -> Iterator[Cause]:
        for request, trained in self._tuned.prompts:
            try:
                served = self._render(request)
            except ConfigError as error:
                yield Cause(kind="template", message=str(error))
                return
            if served is not None:
                self.compared = True
                yield from self._differences(request, trained, served)

    def _differences(self, request: Request, trained: str, served: str) -> Iterator[Cause]:
        tuned, own = self._tuned, self._packaging or self._tuned.packaging
        texts = [
            DATE.sub("DATE", text) for text in (tuned.packaging.without_bos(trained)[1], own.without_bos(served)[1])
        ]
        if tuned.system and tuned.system.strip() not in served and tuned.system.strip() not in _system_of(request):
            yield self._lost_system("and the prompts that it gets here do not")
        elif texts[0] == texts[1] and self._from_file:
            yield from bos_faults(tuned.packaging, own, trained, served)
        elif texts[0] != texts[1] and tuned.has_own_frame and self._has_frame(request, served) is False:
            message = "Training's prompts were not in the form that the chat template gives."
            yield Cause(kind="training-prompt", detail="form", message=message, before=trained, after=served)
        elif texts[0] != texts[1] and not tuned.has_own_frame:
            names = ("The fine-tune", self._stage.name)
            shown = zip(names, (tuned.packaging.before_bos(trained), own.before_bos(served)), strict=True)
            sides = (Prompts(name, [RenderedPrompt(DATE.sub("DATE", text), None, None)]) for name, text in shown)
            for found in compare_prompts([request], *sides).findings[:1]:
                # A template that has no place for a system prompt never had one in training either.
                if found.kind == "template" or _system_of(request).strip() in trained:
                    yield Cause(kind=found.kind, message=found.message, before=found.baseline, after=found.candidate)

    def _has_frame(self, request: Request, served: str) -> bool:
        """A task's own `prompt` may write training's frame, with no template around it."""
        frame = self._tuned.frame
        parts = frame.split(self._tuned.packaging.before_bos(served)) if frame else None
        return parts is not None and not parts[1]

    def without_system(self) -> Iterator[Cause]:
        """What a caller gets who sends only the user's message."""
        system = self._tuned.system
        for request, _ in self._tuned.prompts[:1] if system else ():
            bare: list[Message] = [turn for turn in request.messages if turn.get("role") != "system"]
            with suppress(ConfigError):
                if (
                    system
                    and (served := self._render(replace(request, messages=bare)))
                    and system.strip() not in served
                ):
                    yield self._lost_system(f"and {self._stage.name} does not supply it")

    def _lost_system(self, ending: str) -> Cause:
        message = f'Training had the system prompt "{shorten(self._tuned.system or "", 80)}", {ending}.'
        return Cause(kind="training-prompt", detail="system", message=message)


def _system_of(request: Request) -> str:
    return text_of(request.messages[0]) if has_system(request) else ""
