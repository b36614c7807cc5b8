"""llama.cpp's server."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.gguf_file import read_gguf
from slmgate.backends.served.client import Failure
from slmgate.backends.served.server import Server
from slmgate.errors import ConfigError
from slmgate.files.digests import file_sha256, gguf_parts, weights_sha256
from slmgate.records import Identity, Request, digest

_UNLIKELY_START = "zqxj"


class _Defaults(Struct):
    n_ctx: int


class Props(Struct):
    default_generation_settings: _Defaults
    model_path: str
    total_slots: int = 1
    build_info: str = "unknown"
    chat_template: str | None = None
    bos_token: str = ""


class _Adapter(Struct):
    path: str
    scale: float


class _Prompt(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: list[int]


class _Continuation(Struct):
    content: str


class LlamaCppServer(Server):
    kind: ClassVar[str] = "llama-server"
    neutral: ClassVar[dict[str, Any]] = {
        "top_k": 0,
        "min_p": 0.0,
        "repeat_penalty": 1.0,
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "dry_multiplier": 0.0,
        "xtc_probability": 0.0,
        "dynatemp_range": 0.0,
        "mirostat": 0,
        "ignore_eos": False,
        "samplers": ["temperature", "top_k", "top_p", "min_p"],
    }

    async def read_identity(self) -> Identity:
        props = self._props = await self.call("props", Props)
        self._check_name()
        self.context, self.slots = props.default_generation_settings.n_ctx, props.total_slots
        meta = next((model.meta for model in self.listed if model.meta), {})
        reported = Identity(
            backend=self.kind,
            pinned="unpinned",
            runtime={"llama-server": props.build_info},
            settings={"context": self.context, "slots": self.slots},
            chat_template=props.chat_template,
            quantization=_quantization(meta.get("size"), meta.get("n_params")),
        )
        return await self._verified(reported, props.model_path) or reported

    def _check_name(self) -> None:
        """The server accepts any model name."""
        if self.listed and self.name not in (None, *self._own_names()):
            raise self.not_served([name for model in self.listed for name in (model.id, *model.aliases)])

    def names_of_model(self) -> list[str]:
        own = self._own_names()
        return own if self.name in own else super().names_of_model()

    def _own_names(self) -> list[str]:
        file = Path(self._props.model_path)
        return [*(name for model in self.listed for name in (model.id, *model.aliases)), file.name, file.stem]

    async def _verified(self, reported: Identity, model_path: str) -> Identity | None:
        from slmgate.backends.served.local import find_local

        local = find_local(self.endpoint, "llama-server", "LLAMA_ARG_")
        if local is None or not (weights := local.folder / model_path).is_file():
            return None
        self.process = local.process
        adapters = [(local.folder / a.path, a.scale) for a in await self.call("lora-adapters", list[_Adapter])]
        files = [*gguf_parts(weights), *(path for path, _ in adapters)]
        if not local.still_holds(files) or local.maps_other_than(weights):
            return None
        self.file_bytes = sum(file.stat().st_size for file in files)
        return replace(
            reported,
            pinned="verified",
            weights_sha256=weights_sha256(weights),
            adapter_sha256=digest([(file_sha256(path), scale) for path, scale in adapters]) if adapters else None,
            settings=reported.settings | {"flags": local.flags.words},
            quantization=read_gguf(weights).quantization,
        )

    def arrange(self, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
        # Without `top_logprobs` it sends 20 other tokens with each one.
        optional = {"grammar": request.grammar, "top_logprobs": int("logprobs" in parameters)}
        return super().arrange(request, parameters) | {key: value for key, value in optional.items() if value}

    def without_cache(self, request: Request) -> tuple[Request, dict[str, Any]]:
        return request, {"cache_prompt": False}

    async def refuse_ignored(self, requests: Sequence[Request]) -> None:
        for grammar, request in {request.grammar: request for request in requests}.items():
            if grammar and not await self._obeys(grammar):
                raise ConfigError(f"llama-server cannot parse the grammar of {request.task!r}, and would ignore it.")
        asking = next((request for request in requests if request.tools), None)
        if asking and await self._text(asking) == await self._text(replace(asking, tools=None)):
            raise ConfigError(
                f"Example {asking.example!r} has tools, and llama-server's chat template leaves them out."
            )

    async def _obeys(self, grammar: str) -> bool:
        """Adds an unlikely prefix to the grammar. The answer starts with it only if the whole grammar was parsed."""
        renamed = re.sub(r"(?<![\w\\-])root(?![\w-])", "slmgate-root", grammar)
        probe = {"prompt": "a", "n_predict": len(_UNLIKELY_START), "temperature": 0}
        probe["grammar"] = f'root ::= "{_UNLIKELY_START}" slmgate-root\n{renamed}'
        try:
            return (await self.call("completion", _Continuation, probe)).content.startswith(_UNLIKELY_START)
        except Failure as failure:
            if "grammar" in str(failure).lower():
                return False
            raise

    async def render(self, request: Request) -> RenderedPrompt:
        text = await self._text(request)
        tokens = await self._tokenize(text, add_special=True)
        bos = await self._tokenize(self._props.bos_token)
        # The server reports one end token, but stops on others too.
        return RenderedPrompt(text, tokens, len(tokens), next(iter(bos), None))

    async def _text(self, request: Request) -> str:
        return (await self.call("apply-template", _Prompt, self.body(request))).prompt

    async def _tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return (await self.call("tokenize", _Tokens, {"content": text, "add_special": add_special})).tokens


def _quantization(tensor_bytes: object, parameters: object) -> dict[str, Any] | None:
    if isinstance(tensor_bytes, int) and isinstance(parameters, int) and parameters:
        return {"bits_per_weight": round(8 * tensor_bytes / parameters, 2)}
    return None
