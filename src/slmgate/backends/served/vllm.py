"""`vllm serve`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.served.endpoint import below
from slmgate.backends.served.replies import Listed, Listing
from slmgate.backends.served.server import Server
from slmgate.errors import UsageError
from slmgate.files.digests import MODEL_FILES, TOKENIZER_FILES, WEIGHT_FILES, matching
from slmgate.records import Identity, Request

# Older versions take a grammar under another key, and ignore unknown keys.
_STRUCTURED_OUTPUTS_SINCE = (0, 11)


class _Version(Struct):
    version: str = "unknown"


class _Tokens(Struct):
    tokens: list[int]


class _Prompt(Struct):
    prompt: str


class VllmServer(Server):
    kind: ClassVar[str] = "vllm-server"
    neutral: ClassVar[dict[str, Any]] = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}

    async def read_identity(self) -> Identity:
        listing = await self.client.fetch(self.endpoint, below(self.endpoint.api, "models"), Listing)
        served = {model.id: model for model in listing.data}
        self.name = self.choose_name(list(served))
        if self.name not in served:
            raise self.not_served(list(served))
        model = served[self.name]
        base = served.get(model.parent or "", model)
        self.context, self.slots = base.max_model_len, 32
        version = await self.client.probe(self.endpoint, below(self.endpoint.root, "version"), _Version)
        runtime = {"vllm": (version or _Version()).version}
        reported = Identity(backend=self.kind, pinned="unpinned", runtime=runtime, settings={"context": self.context})
        return self._verified(reported, base, model) or reported

    def _verified(self, reported: Identity, base: Listed, model: Listed) -> Identity | None:
        """A Hub id is not verified: the revision behind it may have moved since the server started."""
        from slmgate.backends.served.local import find_local

        local = find_local(self.endpoint, "vllm", "VLLM_")
        if local is None or not (base.root and model.root):
            return None
        self.process = local.process
        folders = list(dict.fromkeys([local.folder / base.root, local.folder / model.root]))
        files = [file for folder in folders for file in matching(folder, (*MODEL_FILES, *TOKENIZER_FILES, "*.jinja"))]
        weights = [matching(folder, WEIGHT_FILES) for folder in folders]
        if not all(weights) or not local.still_holds(files):
            return None
        self.file_bytes = sum(file.stat().st_size for folder in weights for file in folder)
        checkpoint = Checkpoint(*folders)
        own_template = any(word.replace("_", "-").partition("=")[0] == "--chat-template" for word in local.flags.words)
        return replace(
            reported,
            pinned="verified",
            settings=reported.settings | {"flags": local.flags.words},
            chat_template=None if own_template else Checkpoint(folders[0]).chat_template,
            **checkpoint.hashes(),
        )

    def arrange(self, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
        grammar = {"structured_outputs": {"grammar": request.grammar}} if request.grammar else {}
        return super().arrange(request, parameters) | grammar

    def names_of_model(self) -> list[str]:
        """With several names for one model, vLLM answers under the first."""
        roots = {model.root for model in self.listed if model.id == self.name and model.root}
        return [*super().names_of_model(), *(model.id for model in self.listed if model.root in roots)]

    async def refuse_ignored(self, requests: Sequence[Request]) -> None:
        version = tuple(int(part) for part in self.identity.runtime["vllm"].split(".")[:2] if part.isdigit())
        if version < _STRUCTURED_OUTPUTS_SINCE:
            await super().refuse_ignored(requests)
        asking = next((request for request in requests if request.tools), None)
        if asking and await self._tokens(asking) == await self._tokens(replace(asking, tools=None)):
            raise UsageError(f"Example {asking.example!r} has tools, and vLLM's chat template leaves them out.")

    async def render(self, request: Request) -> RenderedPrompt:
        tokens = await self._tokens(request)
        text = await self.call("detokenize", _Prompt, {"model": self.name, "tokens": tokens})
        return RenderedPrompt(text.prompt, tokens, len(tokens))

    async def _tokens(self, request: Request) -> list[int]:
        body = self.body(request)
        prompt = {key: body[key] for key in ("model", "messages", "tools", "chat_template_kwargs") if key in body}
        return (await self.call("tokenize", _Tokens, prompt)).tokens
