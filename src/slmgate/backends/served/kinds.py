"""The servers that report more than OpenAI's API does, and how they are recognised."""

from __future__ import annotations

import asyncio
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.llamacpp import read_gguf
from slmgate.backends.messages import normalize, normalize_tools, text_of_part, unreadable_part
from slmgate.backends.served.client import Client, Endpoint, RequestError, below, decode
from slmgate.backends.served.replies import ChatMessage, Listed, Listing, Piece, TokenLogprob, Tokens, Usage
from slmgate.backends.served.server import Server, merged
from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import ConfigError, UsageError
from slmgate.files.digests import (
    MODEL_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    file_sha256,
    gguf_parts,
    matching,
    weights_sha256,
)
from slmgate.files.images import shows_images
from slmgate.records import Decoding, Identity, Message, Request, digest

_POLL_SECONDS = 0.05

_UNLIKELY_START = "zqxj"

_OLLAMA_CONTEXT = 4096
_OLLAMA_PENALTY = 1.1

_BLOB = re.compile(r"^(FROM|ADAPTER) .*sha256[-:]([0-9a-f]{64})$", re.MULTILINE)

# Older versions take a grammar under another key, and ignore unknown keys.
_STRUCTURED_OUTPUTS_SINCE = (0, 11)


class _Defaults(Struct):
    n_ctx: int
    params: dict[str, Any] = {}


class _Props(Struct):
    default_generation_settings: _Defaults
    model_path: str
    total_slots: int = 1
    build_info: str = "unknown"
    chat_template: str | None = None
    bos_token: str = ""
    modalities: dict[str, bool] = {}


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
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "dry_multiplier": 0.0,
        "xtc_probability": 0.0,
        "dynatemp_range": 0.0,
        "mirostat": 0,
        "ignore_eos": False,
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
    }
    penalty_keys = ("repeat_penalty",)

    async def read_identity(self) -> Identity:
        props = self._props = await self.call("props", _Props)
        self._check_name()
        self.context, self.slots = props.default_generation_settings.n_ctx, props.total_slots
        meta = next((model.meta for model in self.listed if model.meta), {})
        runtime = {"llama-server": props.build_info}
        if any(key.endswith("_penalty") for key in self.settings.extra_body):
            runtime["slmgate-samplers"] = "penalties"  # Outputs without this mark were made with no penalty.
        reported = Identity(
            backend=self.kind,
            pinned="unpinned",
            runtime=runtime,
            settings={"context": self.context, "slots": self.slots}
            | _own_penalty(props.default_generation_settings.params.get("repeat_penalty")),
            chat_template=props.chat_template,
            quantization=_bits_per_weight(meta.get("size"), meta.get("n_params")),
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
        self.file_bytes, self.weights = sum(file.stat().st_size for file in files), weights
        return replace(
            reported,
            pinned="verified",
            weights_sha256=weights_sha256(weights),
            adapter_sha256=digest([(file_sha256(path), scale) for path, scale in adapters]) if adapters else None,
            settings=reported.settings | {"flags": local.flags.words},
            quantization=read_gguf(weights).quantization,
        )

    def arrange(self, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
        body = super().arrange(request, parameters) | _penalty_window(request, self.context)
        if request.grammar:
            body["grammar"] = request.grammar
        if "logprobs" in parameters:
            body["top_logprobs"] = 1  # Without this it sends 20 other tokens with each one.
        return body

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

    async def sees(self, request: Request) -> bool:
        return self._props.modalities.get("vision", False)

    async def _obeys(self, grammar: str) -> bool:
        """Adds an unlikely prefix to the grammar. The answer starts with it only if the whole grammar was parsed."""
        renamed = re.sub(r"(?<![\w\\-])root(?![\w-])", "slmgate-root", grammar)
        probe = {"prompt": "a", "n_predict": len(_UNLIKELY_START), "temperature": 0}
        probe["grammar"] = f'root ::= "{_UNLIKELY_START}" slmgate-root\n{renamed}'
        try:
            return (await self.call("completion", _Continuation, probe)).content.startswith(_UNLIKELY_START)
        except RequestError as failure:
            if "grammar" in str(failure).lower():
                return False
            raise

    async def render(self, request: Request) -> RenderedPrompt:
        if shows_images(request):  # The template gives only a mark in an image's place.
            return await super().render(request)
        text = await self._text(request)
        tokens = await self._tokenize(text, add_special=True)
        bos = await self._tokenize(self._props.bos_token)
        # The server reports one end token, but stops on others too.
        return RenderedPrompt(text, tokens, len(tokens), next(iter(bos), None))

    async def _text(self, request: Request) -> str:
        return (await self.call("apply-template", _Prompt, self.body(request))).prompt

    async def _tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return (await self.call("tokenize", _Tokens, {"content": text, "add_special": add_special})).tokens


def _bits_per_weight(tensor_bytes: object, parameters: object) -> dict[str, Any] | None:
    if isinstance(tensor_bytes, int) and isinstance(parameters, int) and parameters:
        return {"bits_per_weight": round(8 * tensor_bytes / parameters, 2)}
    return None


class _Version(Struct):
    version: str


class _OllamaTag(Struct):
    name: str
    digest: str
    size: int | None = None


class _OllamaTags(Struct):
    models: list[_OllamaTag]


class _ShownTensor(Struct):
    type: str
    shape: list[int]


class _Shown(Struct):
    modelfile: str = ""
    template: str | None = None
    parameters: str = ""
    capabilities: list[str] = []
    details: dict[str, Any] = {}
    model_info: dict[str, Any] | None = None
    tensors: list[_ShownTensor] = []

    def parameter(self, name: str) -> list[Any]:
        return [json.loads(value, strict=False) for value in re.findall(rf"^{name} +(.+)$", self.parameters, re.M)]


class _Rendered(Struct):
    rendered_template: str


class _OllamaReply(Struct):
    message: ChatMessage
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
    neutral: ClassVar[dict[str, Any]] = {"top_k": 0, "min_p": 0.0, "typical_p": 1.0}
    penalty_keys = ("repeat_penalty",)

    async def read_identity(self) -> Identity:
        self._tag = await self._find_tag()
        shown = self._shown = await self.call("api/show", _Shown, {"model": self.name})
        self._stops = shown.parameter("stop")
        trained = next((v for key, v in (shown.model_info or {}).items() if key.endswith(".context_length")), math.inf)
        wanted = self.settings.context or next(iter(shown.parameter("num_ctx")), _OLLAMA_CONTEXT)
        self.context = int(min(wanted, trained))
        self.slots, self.file_bytes = 4, self._tag.size
        blobs = _BLOB.findall(shown.modelfile)
        weights, adapters = ([sha for kind, sha in blobs if kind == part] for part in ("FROM", "ADAPTER"))
        # A blob is named by its hash, so the one at that path here is the same, wherever the server runs.
        paths = re.findall(r"^FROM (.*sha256[-:][0-9a-f]{64})$", shown.modelfile, re.MULTILINE)
        self.weights = Path(paths[0]) if paths and os.access(paths[0], os.R_OK) else None
        # Parameters come in no fixed order.
        recipe = [line for line in _BLOB.sub("", shown.modelfile).splitlines() if not line.startswith("# FROM ")]
        ordered = [line for line in recipe if not line.startswith("PARAMETER ")] + sorted(recipe)
        return Identity(
            backend=self.kind,
            pinned="verified" if weights else "unpinned",
            weights_sha256=_one_hash(weights),
            adapter_sha256=_one_hash(adapters),
            runtime={"ollama": (await self.call("api/version", _Version)).version},
            settings={"context": self.context, "modelfile_sha256": digest(ordered), "flags": self._flags()}
            | _own_penalty(next(iter(shown.parameter("repeat_penalty")), _OLLAMA_PENALTY)),
            chat_template=shown.template,
            quantization=_quantization(shown),
        )

    async def _find_tag(self) -> _OllamaTag:
        tags = {tag.name.lower(): tag for tag in (await self.call("api/tags", _OllamaTags)).models}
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
        if any(one.decoding.repetition_penalty not in (None, 1) for one in requests) and not await self._penalizes():
            raise UsageError("Ollama ignores a repetition penalty for this model. Leave it out of `decoding`.")

    async def sees(self, request: Request) -> bool:
        return "vision" in self._shown.capabilities

    async def _penalizes(self) -> bool:
        """One of Ollama's two runners has no penalties. In the other, a huge one changes a repetitive answer."""
        messages = [{"role": "user", "content": "Repeat: one one one one one"}]
        asked = (Request(messages, Decoding(max_tokens=32, repetition_penalty=penalty)) for penalty in (1, 100))
        plain, penalized = [await self.complete(self.body(request)) for request in asked]
        return plain.turn != penalized.turn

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
            "options": parameters | options | _penalty_window(request, self.context),
            "truncate": False,
            "shift": False,
            **{key: value for key, value in optional.items() if value is not None},
        }

    async def complete(self, body: dict[str, Any]) -> Piece:
        reply = await self.call("api/chat", _OllamaReply, body)
        if not reply.done:
            raise RequestError(f"{self.endpoint} ended its answer early", 200)
        # `ollama create` can put other weights behind the name between two requests.
        if (await self._find_tag()).digest != self._tag.digest:
            raise self.changed_error()
        return reply.piece

    async def stream(self, body: dict[str, Any]) -> list[tuple[float, Piece]]:
        lines = await self.client.lines(self.endpoint, below(self.endpoint.root, "api/chat"), body | {"stream": True})
        return [(arrived, decode(line, _OllamaReply, self.endpoint).piece) for arrived, line in lines]

    async def render(self, request: Request) -> RenderedPrompt:
        counted = await super().render(request)
        reply = await self.call("api/chat", _OllamaReply, self.body(request) | {"_debug_render_only": True})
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


class VllmServer(Server):
    kind: ClassVar[str] = "vllm-server"
    neutral: ClassVar[dict[str, Any]] = {"top_k": -1, "min_p": 0.0}
    penalty_keys = ("repetition_penalty",)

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
        runtime = {"vllm": version.version if version else "unknown"}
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
        checkpoint, self.weights = Checkpoint(*folders), folders[0]
        own_template = any(word.replace("_", "-").partition("=")[0] == "--chat-template" for word in local.flags.words)
        return replace(
            reported,
            pinned="verified",
            settings=reported.settings | {"flags": local.flags.words} | _own_penalty(checkpoint.repetition_penalty),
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


class OpenRouter(Server):
    """By default it drops the settings that a provider lacks, and may choose another provider for each request."""

    penalty_keys = ("repetition_penalty",)

    async def read_identity(self) -> Identity:
        identity = await super().read_identity()
        self._routing: dict[str, Any] | None = None
        self._asking_first = asyncio.Lock()
        for model in self.listed:
            if model.id == self.name and model.supported_parameters:
                self.accepted.allow_only(model.supported_parameters)
        return identity

    def parameters(self, request: Request) -> dict[str, Any]:
        """Each one rules out the providers that lack it, so those that only switch something off are left out."""
        return {
            key: value for key, value in super().parameters(request).items() if not self.accepted.is_neutral(key, value)
        }

    def arrange(self, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().arrange(request, parameters) | {"provider": {"require_parameters": True}}

    async def complete(self, body: dict[str, Any]) -> Piece:
        """The first request goes alone, and its provider then gets all the others."""
        async with self._asking_first:
            if self._routing is None:
                reply = await super().complete(body)
                self._routing = {"order": [reply.provider], "allow_fallbacks": False} if reply.provider else {}
                return reply
        return await super().complete(merged(body, {"provider": self._routing}))


def _own_penalty(penalty: float | None) -> dict[str, float]:
    """The identity's setting for a repetition penalty that the server applies unless a request has its own."""
    return {} if penalty is None or penalty == 1 else {"repetition_penalty": round(penalty, 4)}


def _penalty_window(request: Request, context: int | None) -> dict[str, Any]:
    """A task's penalty covers the whole text, as in transformers. llama.cpp would look at the last 64 tokens."""
    return {"repeat_last_n": context} if request.decoding.repetition_penalty else {}


async def recognise(client: Client, endpoint: Endpoint, settings: ServedSettings) -> Server:
    """Waits for a server that says it is loading."""
    deadline = time.monotonic() + settings.timeout
    while True:
        try:
            return await _recognise(client, endpoint, settings)
        except RequestError as failure:
            if failure.status != 503 or time.monotonic() > deadline:
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _recognise(client: Client, endpoint: Endpoint, settings: ServedSettings) -> Server:
    try:
        async with asyncio.TaskGroup() as probes:
            listing = probes.create_task(client.probe(endpoint, below(endpoint.api, "models"), Listing))
            props = probes.create_task(client.probe(endpoint, below(endpoint.root, "props"), _Props))
            version = probes.create_task(client.probe(endpoint, below(endpoint.root, "api/version"), _Version))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    listed = (listing.result() or Listing([])).data
    owners = {model.owned_by for model in listed}
    kind = Server
    # llama-server's router holds several models, and /props describes none of them.
    if (props.result() or "llamacpp" in owners) and len(listed) <= 1:
        kind = LlamaCppServer
    elif "vllm" in owners:
        kind = VllmServer
    elif endpoint.api.host == "openrouter.ai" or any(model.canonical_slug for model in listed):
        kind = OpenRouter
    elif version.result():
        tags = await client.probe(endpoint, below(endpoint.root, "api/tags"), _OllamaTags)
        kind = OllamaServer if tags else Server
    server = kind(client, endpoint, settings, listed)
    server.identity = await server.read_identity()
    return server
