"""A GGUF file through llama.cpp's own server, with the flags that it ships with."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.child import ChildProcess, split_command
from slmgate.backends.served.launch import HOST, Launched, LaunchSettings
from slmgate.errors import ConfigError

_OURS = re.compile(r"-(m|mu|hf\w*|dr)|--(model(-url)?|hf-.*|docker-repo|host|port|api-key(-file)?)")
_OUR_VARIABLES = re.compile(r"LLAMA_API_KEY|LLAMA_ARG_(MODEL|MODEL_URL|HF_.*|DOCKER_REPO|HOST|PORT)")


class LlamaServerSettings(LaunchSettings, frozen=True, kw_only=True):
    flags: str | tuple[str, ...] = ()


class LlamaServer(Launched):
    Settings: ClassVar[type[BackendSettings]] = LlamaServerSettings
    traits = Traits()
    only_kind = "llama-server"
    settings: LlamaServerSettings

    def start(self, program: Path, weights: Path, port: int, cleanup: ExitStack) -> ChildProcess:
        written, context = self.settings.flags, self.settings.context
        flags = split_command(written) if isinstance(written, str) else list(written)
        if taken := next((flag for flag in flags if _OURS.fullmatch(flag.partition("=")[0].replace("_", "-"))), None):
            raise ConfigError(
                f"{self.place / 'flags'}: leave out {taken.partition('=')[0]}, which slmgate sets itself."
            )
        flags = ["--ctx-size", str(context), *flags] if context else flags
        command = [str(program), *flags, "--model", str(weights), "--host", HOST, "--port", str(port), "--offline"]
        environment = {name: value for name, value in os.environ.items() if not _OUR_VARIABLES.fullmatch(name)}
        return ChildProcess(self.only_kind, command, cwd=self.place.folder, env=environment)
