"""A user's program that speaks JSON Lines on stdin and stdout, on this machine or on a target."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt, Timing
from slmgate.backends.child import PIPES, ChildProcess, end_tree, split_command
from slmgate.backends.messages import count_words, normalize, normalize_tools, text_messages
from slmgate.backends.served.settings import Seconds, with_declared
from slmgate.backends.target import Remote, Target
from slmgate.backends.target_files import argument_there, program_there, with_libraries
from slmgate.backends.templates import opens_thinking
from slmgate.errors import BackendError, ConfigError, UsageError
from slmgate.files.digests import file_sha256
from slmgate.limits import MAX_OUTPUT_BYTES
from slmgate.records import FinishReason, Generation, Identity, Request, digest
from slmgate.settings import Place

T = TypeVar("T")


class CommandSettings(BackendSettings, frozen=True, kw_only=True):
    weights: str | None = None
    timeout: Seconds = 300.0
    target: str | None = None


class _Greeting(Struct, frozen=True):
    """The runner's first line, once its model is loaded."""

    slmgate: Literal[1]
    runtime: dict[str, str] = {}
    weights_sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")] | None = None
    settings: dict[str, Any] = {}
    chat_template: str | None = None
    context: int | None = None
    file_bytes: int | None = None
    bits_per_weight: float | None = None
    bos_token_id: int | None = None
    stop_token_ids: list[int] | None = None
    supports: list[str] = []


class _Reply(Struct, frozen=True):
    text: str | None = None
    finish_reason: FinishReason = "stop"
    error: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    logprobs: list[float] | None = None
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    first_token_seconds: float | None = None
    last_token_seconds: float | None = None
    peak_memory_bytes: int | None = None


class Command:
    Settings: ClassVar[type[BackendSettings]] = CommandSettings

    def __init__(self, settings: CommandSettings, place: Place) -> None:
        self._settings, self._place = settings, place
        try:
            self._words = split_command(settings.source)
        except ValueError as error:
            raise ConfigError(f"{place / 'source'}: not a command line: {error}.") from None
        self._target = Target(settings.target, place / "target") if settings.target else None
        self._child: ChildProcess | None = None
        self._greeting: _Greeting | None = None
        self._ids = count(1)

    @property
    def greeting(self) -> _Greeting:
        if self._greeting is None:
            self._running()
            self.close()
        assert self._greeting
        return self._greeting

    def identity(self) -> Identity:
        """Without the runtime's version, a change to a runner on another machine would go unnoticed."""
        hardware = self._target.hardware if self._target else None
        greeting = self.greeting
        files = (self._place.path(word.rpartition("=")[2]) for word in self._words)
        command = [file_sha256(f) if os.path.isfile(f) else word for f, word in zip(files, self._words, strict=True)]  # noqa: PTH113
        identity = Identity(
            backend="command",
            pinned="verified" if greeting.weights_sha256 and greeting.runtime else "unpinned",
            weights_sha256=greeting.weights_sha256,
            runtime=greeting.runtime,
            settings=greeting.settings | {"context": greeting.context, "command_sha256": digest(command)},
            chat_template=greeting.chat_template,
            quantization={"bits_per_weight": greeting.bits_per_weight} if greeting.bits_per_weight else None,
            hardware=hardware,
        )
        return with_declared(identity, self._settings.weights, self._place)

    def generate(self, requests: Sequence[Request]) -> Answers:
        for request in requests:
            self._refuse_unsupported(request)
        for index, request in enumerate(requests):
            started = time.perf_counter()
            answer = _generation(self._ask(request), time.perf_counter() - started)
            yield index, replace(answer, prompt_words=count_words(request))

    def render(self, request: Request) -> RenderedPrompt:
        reply = self._ask(replace(request, decoding=replace(request.decoding, max_tokens=1)))
        bos = _doubled_start(reply) if self.greeting.bos_token_id is None else self.greeting.bos_token_id
        tokens = reply.prompt_token_ids
        return RenderedPrompt(reply.prompt, tokens, reply.prompt_tokens, bos, self.greeting.stop_token_ids)

    def context_size(self) -> int | None:
        return self.greeting.context

    def load(self) -> float:
        self.close()
        child = self._running()
        return time.perf_counter() - child.started

    def process_id(self) -> None:
        """The child may be only an ssh or adb client, so its memory use is not the model's."""

    def remote(self) -> Remote | None:
        return self._child if isinstance(self._child, Remote) else None

    def file_bytes(self) -> int | None:
        return self.greeting.file_bytes

    def time(self, request: Request, *, cold: bool) -> Timing | None:
        if cold and "cold" not in self.greeting.supports:
            return None
        reply = self._ask(request, cold)
        if reply.first_token_seconds is None or reply.last_token_seconds is None:
            return None
        counts = (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens, reply.peak_memory_bytes)
        return Timing(reply.first_token_seconds, reply.last_token_seconds, *counts)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
        if self._target:
            self._target.close()

    def _refuse_unsupported(self, request: Request) -> None:
        if "images" not in self.greeting.supports:
            text_messages(request, "this runner")
        needs = {
            "tools": request.tools,
            "schema": request.schema is not None,
            "grammar": request.grammar,
            "stop": request.decoding.stop,
            "sampling": request.decoding.temperature,
            "repetition_penalty": request.decoding.repetition_penalty not in (None, 1),
        }
        for feature in (name for name, needed in needs.items() if needed and name not in self.greeting.supports):
            raise UsageError(f"{self._place}: {request.task} needs {feature!r}, which the runner does not support.")

    def _running(self) -> ChildProcess:
        if self._child is None:
            try:
                self._child = self._start(self._words[0], self._words[1:])
            except (OSError, IndexError) as error:
                raise ConfigError(f"{self._place / 'source'}: the command cannot be started: {error}.") from None
            greeting = self._exchange(self._child, b"", _Greeting, lambda line: "slmgate" in line)
            if self._greeting not in (None, greeting):
                self.close()
                raise BackendError(
                    f"{self._place}: the runner changed its model or settings during the run. Run again."
                )
            self._greeting = greeting
        return self._child

    def _start(self, program: str, arguments: list[str]) -> ChildProcess:
        target, place = self._target, self._place / "source"
        if target is None:
            return ChildProcess(program, [program, *arguments], cwd=place.folder, **PIPES)
        there = program_there(target, program, place)
        return Remote(
            target, program, with_libraries(there, [argument_there(target, word, place) for word in arguments])
        )

    def _ask(self, request: Request, cold: bool = False) -> _Reply:
        number = next(self._ids)
        body = {
            "id": number,
            "messages": normalize(request.messages),
            **msgspec.structs.asdict(request.decoding),
            "seed": request.seed,
            "tools": normalize_tools(request.tools),
            "schema": request.schema,
            "grammar": request.grammar,
            "cold": cold,
            "logprobs": request.logprobs,
        }

        def answers(line: dict[str, Any]) -> bool:
            return line.get("id") == number and "messages" not in line  # A terminal echoes the request.

        return self._exchange(self._running(), msgspec.json.encode(body) + b"\n", _Reply, answers)

    def _exchange(self, child: ChildProcess, sent: bytes, kind: type[T], wanted: Callable[[dict[str, Any]], bool]) -> T:
        """Other lines are skipped, because login banners and runtime logs arrive on the same stream."""
        stdin, stdout, timeout = child.process.stdin, child.process.stdout, self._settings.timeout
        assert stdin and stdout
        deadline = time.monotonic() + timeout
        alarm = threading.Timer(timeout, end_tree, (child.process,))
        alarm.daemon = True  # Ctrl-C can come before `cancel`, and the exit must not wait for the alarm.
        try:
            alarm.start()
            with suppress(BrokenPipeError):
                stdin.write(sent)
                stdin.flush()
            while text := stdout.readline(MAX_OUTPUT_BYTES):
                if len(text) == MAX_OUTPUT_BYTES:
                    raise BackendError(f"{child.name} sent a line of more than {MAX_OUTPUT_BYTES // 2**20} MiB.")
                if (line := _as_object(text)) and wanted(line):
                    return _converted(line, kind, child)
            if time.monotonic() >= deadline:
                raise BackendError(f"{child.name} gave no reply in {timeout:g} s (see `timeout`).{child.log_tail()}")
            raise child.crash_error()
        except BaseException:
            self.close()
            raise
        finally:
            alarm.cancel()


def _doubled_start(reply: _Reply) -> int | None:
    """The BOS of a runner that does not name it: no chat template starts with any other token twice."""
    tokens = reply.prompt_token_ids or []
    is_doubled = len(tokens) > 1 and tokens[0] == tokens[1]
    return tokens[0] if is_doubled and (reply.prompt or "<").startswith(("<", "[")) else None


def _as_object(text: bytes) -> dict[str, Any] | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(text, type=dict[str, Any])
    return None


def _converted(line: dict[str, Any], kind: type[T], child: ChildProcess) -> T:
    try:
        return msgspec.convert(line, kind)
    except msgspec.ValidationError as error:
        raise BackendError(f"{child.name} sent an unusable line: {error}.") from None


def _generation(reply: _Reply, seconds: float) -> Generation:
    if reply.finish_reason in ("context_overflow", "content_filter", "malformed_output"):
        return Generation("", reply.finish_reason, reply.prompt_tokens, error=reply.error)
    if reply.error or reply.finish_reason == "error" or (reply.text is None and not reply.tool_calls):
        return Generation.failure(reply.error or "the runner's reply has no text")
    return Generation(
        text=reply.text or "",
        finish_reason=reply.finish_reason,
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        seconds=round(seconds, 4),
        tool_calls=reply.tool_calls,
        logprobs=reply.logprobs,
        thinking=opens_thinking(reply.prompt or ""),
    )
