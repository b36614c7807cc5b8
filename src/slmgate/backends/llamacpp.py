"""GGUF files: what they say about themselves, and how they run in llama.cpp, through llama-cpp-python."""

from __future__ import annotations

import ctypes
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.checkpoint import locate
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    Embedded,
    EmbeddedSettings,
    common_settings,
    find_gpu,
    versions,
    with_templates,
)
from slmgate.backends.embedded.engine import Capacity, Feed, Logits, Reuse, cache_tokens
from slmgate.backends.served.settings import is_url
from slmgate.errors import DataError
from slmgate.files.digests import gguf_parts, remembered, weights_sha256
from slmgate.records import Identity

# Every token's attention scans the whole cache, so only a few finished sequences are kept in it.
_SPARE_SEQUENCES = 4
_MOST_SEQUENCES = 256
_KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}  # ggml's own numbers

_ALL_LAYERS = 999
_GPU_PROBE = """import llama_cpp
llama_cpp.llama_backend_init()
if llama_cpp.llama_supports_gpu_offload(): print(llama_cpp.llama_print_system_info().decode().partition(":")[0])"""


class GgufInfo(Struct, frozen=True, kw_only=True):
    """`name` is the quantization that the file claims; `tensor_types` counts what it holds."""

    architecture: str | None
    name: str | None
    tensor_types: dict[str, int]
    parameters: int
    bits_per_weight: float
    context_length: int | None
    chat_templates: dict[str, str]
    bos_token: int | None
    eos_token: int | None
    built_with: str | None

    @property
    def quantization(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "tensor_types": self.tensor_types,
            "bits_per_weight": self.bits_per_weight,
            "built_with": self.built_with,
        }


BUILT_WITH_KEY = "slmgate.built_with"


def read_gguf(path: Path) -> GgufInfo:
    return remembered(["gguf", 2, weights_sha256(path)], GgufInfo, lambda: _read(path))


def _read(path: Path) -> GgufInfo:
    import gguf

    from slmgate.backends.tensors import GgufFile

    parts = [GgufFile(part) for part in gguf_parts(path)]
    field, tensors = parts[0].fields.get, [tensor for part in parts for tensor in part.tensors.values()]
    if not tensors:
        raise DataError(f"{path}: the GGUF file holds no tensors.")
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    architecture = field("general.architecture")
    templates = {"default": field("tokenizer.chat_template"), "tool_use": field("tokenizer.chat_template.tool_use")}
    return GgufInfo(
        architecture=architecture,
        name=names.get(field("general.file_type")),
        tensor_types=dict(sorted(Counter(tensor.kind for tensor in tensors).items())),
        parameters=parameters,
        bits_per_weight=round(8 * sum(tensor.size_bytes for tensor in tensors) / parameters, 2),
        context_length=field(f"{architecture}.context_length"),
        chat_templates={name: template for name, template in templates.items() if template},
        bos_token=field("tokenizer.ggml.bos_token_id"),
        eos_token=field("tokenizer.ggml.eos_token_id"),
        built_with=field(BUILT_WITH_KEY),
    )


def _load(path: Path, identity: Identity) -> object:
    from slmgate.backends.embedded.decoder import Loaded

    started = time.perf_counter()
    engine = LlamaEngine(path, identity.settings)
    return Loaded(engine, identity, time.perf_counter() - started)


class LlamaEngine:
    """In llama.cpp's unified cache, a fork refers to its source's cells and copies none."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        import llama_cpp as llama

        self._llama = llama
        llama.llama_backend_init()
        parameters = llama.llama_model_default_params()
        parameters.n_gpu_layers = settings["gpu_layers"]
        self._model = llama.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self._model:
            raise DataError(f"{path}: llama.cpp cannot load it. It may be damaged, or of a newer architecture.")
        self._settings = settings
        self._vocab = vocab = llama.llama_model_get_vocab(self._model)
        self._vocab_size = llama.llama_vocab_n_tokens(vocab)
        bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        self.bos_token: int | None = bos if bos >= 0 else None
        self.adds_bos = self.adds_bos_to_chats = bool(llama.llama_vocab_get_add_bos(vocab))
        self.stop_tokens = {token for token in range(self._vocab_size) if llama.llama_vocab_is_eog(vocab, token)}
        named = {"bos_token": bos, "eos_token": eos}
        self.special_tokens = {name: self.decode([token]) for name, token in named.items() if token >= 0}
        self._batch = llama.llama_batch_init(settings["batch_tokens"], 0, 1)
        self._context: Any = None
        self._capacity: Capacity | None = None
        recurrent = llama.llama_model_is_recurrent(self._model) or llama.llama_model_is_hybrid(self._model)
        # llama.cpp may overwrite the keys that have left a sliding window, so such a sequence cannot be rewound either.
        self.reuse: Reuse = "whole" if recurrent or llama.llama_model_n_swa(self._model) > 0 else "any"
        self.reset(1, settings["context"])

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (self._llama.llama_token * (3 * len(data) + 8))()  # A space may become three byte tokens.
        return list(
            tokens[: self._llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), False, True)]
        )

    def decode(self, tokens: list[int]) -> str:
        buffer, pieces = ctypes.create_string_buffer(1024), []
        for token in tokens:
            length = self._llama.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, True)
            pieces.append(buffer.raw[:length])
        return b"".join(pieces).decode(errors="replace")

    def grammar_tokenizer(self) -> Any:
        from llguidance.llamacpp import lltokenizer_from_vocab

        return lltokenizer_from_vocab(self._vocab, eos_token=sorted(self.stop_tokens))

    def reset(self, concurrency: int, context: int) -> Capacity:
        sequences = min(concurrency + _SPARE_SEQUENCES, _MOST_SEQUENCES) if concurrency > 1 else 2
        capacity = Capacity(concurrency, sequences, cache_tokens(context, concurrency), shares_memory=True)
        if capacity != self._capacity:
            self._open_context(capacity)
        self._llama.llama_memory_clear(self._memory, False)
        return capacity

    def fork(self, source: int, target: int, length: int) -> None:
        self._llama.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def drop(self, sequence: int) -> None:
        self._llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        import numpy as np

        # A CPU attends in tiles of tokens. One that mixes many sequences has to read the whole cache.
        groups = groupby(feeds, key=lambda feed: len(feed.tokens) > 1 and not self._settings["gpu_layers"])
        return np.concatenate([self._logits(list(group)) for _, group in groups])

    def _logits(self, feeds: Sequence[Feed]) -> Logits:
        import numpy as np

        self._decode(feeds)
        if not (rows := sum(feed.outputs for feed in feeds)):
            return np.empty((0, self._vocab_size), np.float32)
        return np.ctypeslib.as_array(self._llama.llama_get_logits(self._context), (rows, self._vocab_size)).copy()

    def _open_context(self, capacity: Capacity) -> None:
        if self._context:
            self._llama.llama_free(self._context)
        settings, parameters = self._settings, self._llama.llama_context_default_params()
        parameters.n_ctx = capacity.tokens
        parameters.n_batch = parameters.n_ubatch = settings["batch_tokens"]
        parameters.n_seq_max = capacity.sequences
        parameters.kv_unified = True
        parameters.n_threads = parameters.n_threads_batch = settings["threads"]
        parameters.flash_attn_type = int(settings["flash_attention"])
        parameters.type_k = parameters.type_v = _KV_TYPES[settings["kv_cache_type"]]
        parameters.op_offload = parameters.offload_kqv = settings["gpu_layers"] > 0
        self._context = self._llama.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context with these settings")
        self._memory = self._llama.llama_get_memory(self._context)
        self._capacity = capacity

    def _decode(self, feeds: Sequence[Feed]) -> None:
        batch, count = self._batch, 0
        for sequence, tokens, position, outputs in feeds:
            for offset, token in enumerate(tokens):
                batch.token[count] = token
                batch.pos[count] = position + offset
                batch.n_seq_id[count] = 1
                batch.seq_id[count][0] = sequence
                batch.logits[count] = offset >= len(tokens) - outputs
                count += 1
        batch.n_tokens = count
        if status := self._llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


class LlamaCppSettings(EmbeddedSettings, frozen=True, kw_only=True):
    gpu_layers: Annotated[int, Meta(ge=0)] | None = None
    flash_attention: bool = True
    kv_cache_type: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "f16"


def _is_gguf(source: str, path: Path) -> bool:
    return source.lower().endswith(".gguf") and not (is_url(source) or path.is_dir())


class LlamaCpp(Embedded):
    Settings: ClassVar[type[BackendSettings]] = LlamaCppSettings
    traits = Traits(claims=_is_gguf, served=False)
    loader = staticmethod(_load)
    settings: LlamaCppSettings

    @cached_property
    def _path(self) -> Path:
        return locate(self.settings.source, self.place, self.settings.revision)

    def files(self) -> Path:
        return self._path

    def weight_files(self) -> list[Path]:
        return gguf_parts(self._path)

    def pin(self) -> Identity:
        runtime = versions("llamacpp", "llama-cpp-python", "llguidance")
        settings, info = self.settings, read_gguf(self._path)
        gpu = "" if settings.gpu_layers == 0 else find_gpu(_GPU_PROBE, "llama_cpp")
        identity = Identity(
            backend="llamacpp",
            pinned="verified",
            weights_sha256=weights_sha256(self._path),
            runtime=runtime | ENGINE_VERSION,
            settings={
                **common_settings(settings, info.context_length),
                "device": gpu or "cpu",
                "gpu_layers": (settings.gpu_layers or _ALL_LAYERS) if gpu else 0,
                "flash_attention": settings.flash_attention,
                "kv_cache_type": settings.kv_cache_type,
            },
            quantization=info.quantization,
        )
        return with_templates(identity, settings, self.place, info.chat_templates)
