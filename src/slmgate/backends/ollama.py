"""A GGUF file through Ollama, imported like `ollama create` does into a temporary model folder."""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.child import HOST, ChildProcess
from slmgate.backends.openai import Launched, LaunchSettings
from slmgate.files.digests import file_sha256
from slmgate.files.text import read_text
from slmgate.records import Request

if TYPE_CHECKING:
    from slmgate.backends.served.client import Client, Endpoint
    from slmgate.backends.served.server import Server


class OllamaSettings(LaunchSettings, frozen=True, kw_only=True):
    template: str | None = None


class Ollama(Launched):
    Settings: ClassVar[type[BackendSettings]] = OllamaSettings
    traits = Traits()
    only_kind = "ollama"
    settings: OllamaSettings

    def start(self, program: Path, weights: Path, port: int, cleanup: ExitStack) -> ChildProcess:
        home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slmgate-ollama-"))
        ours = {
            "HOME": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": f"{HOST}:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        return ChildProcess(self.only_kind, [program, "serve"], env=os.environ | ours)

    def prepare(self, client: Client, endpoint: Endpoint, weights: Path) -> None:
        blob = f"sha256:{file_sha256(weights)}"
        with weights.open("rb") as file:
            client.run(client.upload(endpoint, endpoint.root / "api/blobs" / blob, file))
        recipe = {"model": self.settings.name or "slmgate", "files": {"model.gguf": blob}, "stream": False}
        if self.settings.template:
            recipe["template"] = read_text(self.place.path(self.settings.template))
        client.run(client.fetch(endpoint, endpoint.root / "api/create", dict[str, Any], recipe))

    def load_seconds(self, server: Server) -> float:
        """Ollama loads a model on the first request. A chat with no messages only loads it."""
        started = time.perf_counter()
        server.client.run(server.complete(server.body(Request([]))))
        return time.perf_counter() - started
