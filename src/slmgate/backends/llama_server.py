"""A GGUF file through llama.cpp's own server, with the flags that it ships with, here or on a target."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt, Timing, Traits
from slmgate.backends.checkpoint import locate
from slmgate.backends.child import HOST, ChildProcess, split_flags
from slmgate.backends.llamacpp import read_gguf
from slmgate.backends.openai import Launched, LaunchSettings
from slmgate.backends.served.settings import is_url
from slmgate.backends.target import Remote, Target
from slmgate.backends.target_files import argument_there, program_there, put_gguf, sha256_there, with_libraries
from slmgate.errors import BackendError, ConfigError
from slmgate.files.digests import gguf_parts, weights_sha256
from slmgate.progress import log
from slmgate.records import Identity, Request
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.served.client import Client
    from slmgate.backends.served.server import Server

_OURS = re.compile(r"-(m|mu|hf\w*|dr)|--(model(-url)?|hf-.*|docker-repo|host|port|api-key(-file)?)")
_OUR_VARIABLES = re.compile(r"LLAMA_API_KEY|LLAMA_ARG_(MODEL|MODEL_URL|HF_.*|DOCKER_REPO|HOST|PORT)")
_SECONDS_TO_SEE_AN_END = 0.5
_DEVICE_CONTEXT = 4096


class LlamaServerSettings(LaunchSettings, frozen=True, kw_only=True):
    flags: str | tuple[str, ...] = ()
    mmproj: str | None = None
    target: str | None = None


class LlamaServer(Launched):
    Settings: ClassVar[type[BackendSettings]] = LlamaServerSettings
    traits = Traits()
    only_kind = "llama-server"
    settings: LlamaServerSettings

    def __init__(self, settings: LlamaServerSettings, place: Place) -> None:
        super().__init__(settings, place)
        if settings.target and settings.replicas:
            raise ConfigError(f"{place / 'replicas'}: a model on a target has no replicas.")
        if settings.mmproj and is_url(settings.source):
            raise ConfigError(f"{place / 'mmproj'}: a running server has loaded its own projector.")
        self._target = Target(settings.target, place / "target") if settings.target else None
        self._remote: Remote | None = None

    def start(self, program: Path, weights: Path, port: int, cleanup: ExitStack) -> ChildProcess:
        command = [str(program), *self._flags(), *_our_flags(str(weights), port)]
        environment = {name: value for name, value in os.environ.items() if not _OUR_VARIABLES.fullmatch(name)}
        return ChildProcess(self.only_kind, command, cwd=self.place.folder, env=environment)

    def recognise(self, client: Client, url: str) -> Server:
        if self._target is None:
            return super().recognise(client, url)
        try:
            return self._start_on(self._cleanup.enter_context(closing(self._target)), client)
        except BaseException:
            self.close()
            raise

    def remote(self) -> Remote | None:
        return self._remote

    def generate(self, requests: Sequence[Request]) -> Answers:
        with self._explained(), closing(super().generate(requests)) as answers:
            for index, answer in answers:
                if answer.failed and self._has_ended():
                    raise BackendError(answer.error)
                yield index, answer

    def render(self, request: Request) -> RenderedPrompt:
        with self._explained():
            return super().render(request)

    def time(self, request: Request, *, cold: bool) -> Timing | None:
        with self._explained():
            return super().time(request, cold=cold)

    def close(self) -> None:
        self._remote = None
        super().close()

    def _flags(self) -> list[str]:
        flags, context = split_flags(self.settings.flags), self.settings.context
        if taken := next((flag for flag in flags if _OURS.fullmatch(flag.partition("=")[0].replace("_", "-"))), None):
            raise ConfigError(
                f"{self.place / 'flags'}: leave out {taken.partition('=')[0]}, which slmgate sets itself."
            )
        if self.settings.mmproj:  # As with any flag that names a file, the file's content is pinned.
            projector = locate(self.settings.mmproj, self.place, self.settings.revision)
            flags = ["--mmproj", str(projector.absolute()), *flags]
        return ["--ctx-size", str(context), *flags] if context else flags

    def _start_on(self, target: Target, client: Client) -> Server:
        from slmgate.backends.served.local import as_flags
        from slmgate.backends.served.on_target import FlagsThere, TargetServer, wait_until_loaded

        weights = locate(self.settings.source, self.place, self.settings.revision)
        gguf, written = read_gguf(weights), self._flags()
        program = program_there(target, self.settings.binary or self.only_kind, self.place / "binary")
        model_path = put_gguf(target, weights)
        flags = [argument_there(target, flag, self.place) for flag in written]
        own = dict(re.findall(r"^(LLAMA_\w+)=(.*)", target.ask("env"), re.MULTILINE))
        defaults = {name: value for name, value in _for_a_device(gguf.context_length).items() if name not in own}
        environment = [word for name in own if _OUR_VARIABLES.fullmatch(name) for word in ("-u", name)]
        environment += [f"{name}={value}" for name, value in defaults.items()]
        known = Identity(
            backend=self.only_kind,
            pinned="verified",
            weights_sha256=weights_sha256(weights),
            settings={
                "flags": FlagsThere([*flags, *as_flags(defaults | own, "LLAMA_ARG_")], target).words,
                "binary_sha256": sha256_there(target, program),
            },
            quantization=gguf.quantization,
            hardware=target.hardware,
        )
        log.info("Starting llama-server on %s for %s.", target, weights.name)
        forward = target.forward(self._cleanup)
        command = ["env", *environment, *with_libraries(program, [*flags, *_our_flags(model_path, forward.there)])]
        self._remote = self._cleanup.enter_context(closing(Remote(target, self.only_kind, command, forward)))
        wait_until_loaded(self._remote, forward.here, self.settings.timeout)
        self._start_seconds = time.perf_counter() - self._remote.started
        server = TargetServer(client, self.endpoint(f"http://{HOST}:{forward.here}"), self.settings, known, model_path)
        server.file_bytes = sum(part.stat().st_size for part in gguf_parts(weights))
        with self._explained():
            server.identity = client.run(server.read_identity())
        return server

    def _has_ended(self) -> bool:
        if self._remote:
            with suppress(subprocess.TimeoutExpired):
                self._remote.process.wait(_SECONDS_TO_SEE_AN_END)
                return True
        return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A request that fails on a forwarded port does not say whether the link or the server has gone, or why."""
        try:
            yield
        except BackendError:
            if not (self._remote and self._has_ended()):
                raise
            error = self._remote.crash_error()
            self.close()
            raise error from None


def _for_a_device(trained_context: int | None) -> dict[str, str]:
    """llama-server's own defaults, the whole trained context and 8 GB of cached prompts, would fill a device's memory.

    They are variables, because a flag overrides those, and a build that lacks one ignores it.
    """
    context = min(trained_context or _DEVICE_CONTEXT, _DEVICE_CONTEXT)
    return {"LLAMA_ARG_CTX_SIZE": str(context), "LLAMA_ARG_N_PARALLEL": "1", "LLAMA_ARG_CACHE_RAM": "0"}


def _our_flags(weights: str, port: int) -> list[str]:
    return ["--model", weights, "--host", HOST, "--port", str(port), "--offline"]
