"""llama.cpp as an engine. In its unified cache a fork refers to its source's cells and copies none."""

import ctypes
import os
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from slmgate.backends.embedded.engine import Capacity, Feed, Logits, Reuse, cache_tokens
from slmgate.backends.embedded.loaded import Loaded
from slmgate.errors import DataError
from slmgate.records import Identity

# Every token's attention scans the whole cache, so only a few finished sequences are kept in it.
_SPARE_SEQUENCES = 4
_MOST_SEQUENCES = 256
_KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}  # ggml's own numbers


def load(path: Path, identity: Identity) -> Loaded:
    started = time.perf_counter()
    engine = LlamaEngine(path, identity.settings)
    return Loaded(engine, identity, time.perf_counter() - started)


class LlamaEngine:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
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
        self.adds_bos: bool = llama.llama_vocab_get_add_bos(vocab)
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
        tokens = (llama.llama_token * (len(data) + 8))()
        return list(tokens[: llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), False, True)])

    def decode(self, tokens: list[int]) -> str:
        buffer, pieces = ctypes.create_string_buffer(1024), []
        for token in tokens:
            length = llama.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, True)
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
        llama.llama_memory_clear(self._memory, False)
        return capacity

    def fork(self, source: int, target: int, length: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def drop(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        # A CPU attends in tiles of tokens. One that mixes many sequences has to read the whole cache.
        groups = groupby(feeds, key=lambda feed: len(feed.tokens) > 1 and not self._settings["gpu_layers"])
        return np.concatenate([self._logits(list(group)) for _, group in groups])

    def _logits(self, feeds: Sequence[Feed]) -> Logits:
        self._decode(feeds)
        if not (rows := sum(feed.outputs for feed in feeds)):
            return np.empty((0, self._vocab_size), np.float32)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (rows, self._vocab_size)).copy()

    def _open_context(self, capacity: Capacity) -> None:
        if self._context:
            llama.llama_free(self._context)
        settings, parameters = self._settings, llama.llama_context_default_params()
        parameters.n_ctx = capacity.tokens
        parameters.n_batch = parameters.n_ubatch = settings["batch_tokens"]
        parameters.n_seq_max = capacity.sequences
        parameters.kv_unified = True
        parameters.n_threads = parameters.n_threads_batch = settings["threads"]
        parameters.flash_attn_type = int(settings["flash_attention"])
        parameters.type_k = parameters.type_v = _KV_TYPES[settings["kv_cache_type"]]
        parameters.op_offload = parameters.offload_kqv = settings["gpu_layers"] > 0
        self._context = llama.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context with these settings")
        self._memory = llama.llama_get_memory(self._context)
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
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
