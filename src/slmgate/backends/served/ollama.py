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
from slmgate.backends.messages import normalize, normalize_tools, text_of_part, unreadable_part
from slmgate.backends.served.client import Failure, decode
from slmgate.backends.served.endpoint import below
from slmgate.backends.served.replies import Piece, TokenLogprob, Tokens, Turn, Usage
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
    logprobs: list[TokenLogprob] | None = None
    rendered: _Rendered | None = field(default=None, name="_debug_info")

    @property
    def piece(self) -> Piece:
        usage = Usage(self.prompt_eval_count, self.eval_count) if self.done else None
        return Piece(self.message, (self.done_reason or "stop") if self.done else None, usage, None, self.logprobs)


class OllamaServer(Server):
    kind: ClassVar[str] = "ollama"
    neutral: ClassVar[dict[str, Any]] = {"top_k": 0, "min_p": 0.0, "typical_p": 1.0, "repeat_penalty": 1.0}

    async def read_identity(self) -> Identity:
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

    @property
    def user_parameters(self) -> dict[str, Any]:
        return dict(self.settings.extra_body.get("options") or {})

    def arrange(self, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
        parameters.pop("strict", None)  # It always holds to a schema.
        optional = {
            "tools": normalize_tools(request.tools),
            "format": request.schema,
            "think": self.settings.template_args.get("enable_thinking"),
            "logprobs": parameters.pop("logprobs", None),
        }
        options = {
            "num_ctx": self.context,
            "num_predict": parameters.pop("max_tokens"),
            # The model's own stop strings end its turn. Sending only the task's would replace them.
            "stop": [*self._stops, *parameters.pop("stop", ())],
        }
        return {
            "model": self.name,
            "messages": [_native(message, request) for message in normalize(request.messages)],
            "options": parameters | options,
            "truncate": False,
            "shift": False,
            **{key: value for key, value in optional.items() if value is not None},
        }

    async def complete(self, body: dict[str, Any]) -> Piece:
        reply = await self.call("api/chat", _Reply, body)
        if not reply.done:
            raise Failure(f"{self.endpoint} ended its answer early", 200)
        # `ollama create` can put other weights behind the name between two requests.
        if (await self._find_tag()).digest != self._tag.digest:
            raise self.changed_error()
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


def _native(message: Message, request: Request) -> Message:
    """Ollama takes images beside the text, as base64, and a tool's name under a key of its own."""
    if message.get("role") == "tool" and "name" in message:
        message = message | {"tool_name": message["name"]}
    if isinstance(parts := message["content"], str):
        return message
    texts = [text for part in parts if (text := text_of_part(part)) is not None]
    images = [_base64_image(part, request) for part in parts if text_of_part(part) is None]
    return message | {"content": "\n".join(texts), "images": images}


def _base64_image(part: object, request: Request) -> str:
    image = part.get("image_url") if isinstance(part, dict) else None
    url = image.get("url") if isinstance(image, dict) else image
    if found := re.fullmatch(r"data:image/[^,]*;base64,(.*)", str(url), re.DOTALL):
        return found[1]
    raise unreadable_part(request, part, "Ollama (it takes only images in data URLs)")
