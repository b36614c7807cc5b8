"""Ollama, through its own API: its OpenAI routes cut long prompts and ignore half of the decoding settings."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.served.client import Failure, decode
from slmgate.backends.served.endpoint import below
from slmgate.backends.served.replies import Piece, Tokens, Turn, Usage
from slmgate.backends.served.server import Server
from slmgate.errors import UsageError
from slmgate.records import Identity, Message, Request, digest

DEFAULT_CONTEXT = 4096

_BLOB = re.compile(r"^(FROM|ADAPTER) .*sha256[-:]([0-9a-f]{64})$", re.MULTILINE)


class Version(Struct):
    version: str


class _Tag(Struct):
    name: str
    digest: str
    size: int | None = None


class Tags(Struct):
    models: list[_Tag]


class _Tensor(Struct):
    type: str
    shape: list[int]


class _Shown(Struct):
    modelfile: str = ""
    template: str | None = None
    parameters: str = ""
    capabilities: list[str] = []
    details: dict[str, Any] = {}
    model_info: dict[str, Any] | None = None
    tensors: list[_Tensor] = []

    def parameter(self, name: str) -> list[Any]:
        return [json.loads(value, strict=False) for value in re.findall(rf"^{name} +(.+)$", self.parameters, re.M)]


class _Rendered(Struct):
    rendered_template: str


class _Reply(Struct):
    message: Turn
    done: bool
    done_reason: str | None = None
    prompt_eval_count: Tokens | None = None
    eval_count: Tokens | None = None
    rendered: _Rendered | None = field(default=None, name="_debug_info")

    @property
    def piece(self) -> Piece:
        usage = Usage(self.prompt_eval_count, self.eval_count) if self.done else None
        return Piece(self.message, (self.done_reason or "stop") if self.done else None, usage)


class OllamaServer(Server):
    kind: ClassVar[str] = "ollama"
    neutral: ClassVar[dict[str, Any]] = {}

    async def look(self) -> Identity:
        self._tag = await self._find_tag()
        shown = self._shown = await self.call("api/show", _Shown, {"model": self.name})
        self._stops = shown.parameter("stop")
        trained = next((v for key, v in (shown.model_info or {}).items() if key.endswith(".context_length")), math.inf)
        wanted = self.settings.context or next(iter(shown.parameter("num_ctx")), DEFAULT_CONTEXT)
        self.context = int(min(wanted, trained))
        self.slots, self.file_bytes = 4, self._tag.size
        blobs = _BLOB.findall(shown.modelfile)
        weights, adapters = ([sha for kind, sha in blobs if kind == part] for part in ("FROM", "ADAPTER"))
        # Parameters come in no fixed order.
        recipe = [line for line in _BLOB.sub("", shown.modelfile).splitlines() if not line.startswith("# FROM ")]
        ordered = [line for line in recipe if not line.startswith("PARAMETER ")] + sorted(recipe)
        return Identity(
            backend=self.kind,
            pinned="verified" if weights else "unpinned",
            weights_sha256=_one_hash(weights),
            adapter_sha256=_one_hash(adapters),
            runtime={"ollama": (await self.call("api/version", Version)).version},
            settings={"context": self.context, "modelfile_sha256": digest(ordered), "flags": self._flags()},
            chat_template=shown.template,
            quantization=_quantization(shown),
        )

    async def _find_tag(self) -> _Tag:
        tags = {tag.name.lower(): tag for tag in (await self.call("api/tags", Tags)).models}
        self.name = self.choose_name(list(tags))
        name = str(self.name).lower()
        if tag := tags.get(name) or tags.get(f"{name}:latest"):
            return tag
        raise self.not_served(list(tags))

    def _flags(self) -> list[str] | None:
        from slmgate.backends.served.local import find_local

        local = find_local(self.endpoint, "ollama", "OLLAMA_")
        self.process = local.process if local else None
        return local.flags.words if local else None

    async def refuse_ignored(self, requests: Sequence[Request]) -> None:
        await super().refuse_ignored(requests)
        if unknown := self.settings.template_args.keys() - {"enable_thinking"}:
            raise UsageError(f"Ollama would ignore the template argument {min(unknown)!r}.")
        asking = next((request for request in requests if request.tools), None)
        if asking and "tools" not in self._shown.capabilities:
            raise UsageError(f"Example {asking.example!r} has tools, and Ollama's template for the model has none.")

    def body(self, request: Request) -> dict[str, Any]:
        decoding, extra = request.decoding, self.settings.extra_body
        options = {
            **extra.get("options", {}),
            "num_ctx": self.context,
            "num_predict": decoding.max_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "top_k": decoding.top_k,
            "min_p": decoding.min_p,
            "typical_p": 1.0,
            "repeat_penalty": 1.0,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": request.seed,
            # The model's own stop strings end its turn, and these would replace them.
            "stop": [*self._stops, *decoding.stop],
        }
        messages = [_native(message) for message in request.messages]
        think = self.settings.template_args.get("enable_thinking")
        optional = {"tools": request.tools, "format": request.schema, "think": think}
        fixed = {"model": self.name, "messages": messages, "options": options, "truncate": False, "shift": False}
        return extra | fixed | {"stream": False} | {key: value for key, value in optional.items() if value is not None}

    async def complete(self, body: dict[str, Any]) -> Piece:
        reply = await self.call("api/chat", _Reply, body)
        if not reply.done:
            raise Failure(f"{self.endpoint} ended its answer early", 200)
        # `ollama create` can put other weights behind the name between two requests.
        if (await self._find_tag()).digest != self._tag.digest:
            raise self.changed()
        return reply.piece

    async def stream(self, body: dict[str, Any]) -> list[tuple[float, Piece]]:
        lines = await self.client.lines(self.endpoint, below(self.endpoint.root, "api/chat"), body | {"stream": True})
        return [(arrived, decode(line, _Reply, self.endpoint).piece) for arrived, line in lines]

    async def render(self, request: Request) -> RenderedPrompt:
        counted = await super().render(request)
        reply = await self.call("api/chat", _Reply, self.body(request) | {"_debug_render_only": True})
        return replace(counted, text=reply.rendered.rendered_template if reply.rendered else None)


def _one_hash(hashes: list[str]) -> str | None:
    return digest(hashes) if len(hashes) > 1 else next(iter(hashes), None)


def _quantization(shown: _Shown) -> dict[str, Any]:
    from gguf import GGML_QUANT_SIZES

    sizes = {kind.name: 8 * size / weights for kind, (weights, size) in GGML_QUANT_SIZES.items()}
    counts = [math.prod(tensor.shape) for tensor in shown.tensors]
    bits = None
    with suppress(KeyError, ZeroDivisionError):
        bits = round(sum(n * sizes[t.type] for n, t in zip(counts, shown.tensors, strict=True)) / sum(counts), 2)
    types = dict(sorted(Counter(tensor.type for tensor in shown.tensors).items()))
    return {"name": shown.details.get("quantization_level"), "tensor_types": types, "bits_per_weight": bits}


def _native(message: Message) -> Message:
    """Ollama takes content as text alone, and a call's arguments as an object."""
    native = dict(message)
    if isinstance(parts := message.get("content"), list):
        native["content"] = "".join(part.get("text", "") for part in parts)
    if calls := message.get("tool_calls"):
        functions = [call.get("function", call) for call in calls]
        native["tool_calls"] = [{"function": f | {"arguments": _as_object(f.get("arguments"))}} for f in functions]
    return native


def _as_object(arguments: object) -> object:
    with suppress(TypeError, ValueError):
        return json.loads(arguments)  # type: ignore[arg-type]
    return arguments
