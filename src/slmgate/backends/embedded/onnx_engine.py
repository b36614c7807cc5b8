"""Runs an ONNX decoder graph, one sequence at a time."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from slmgate.backends.checkpoint import read_json
from slmgate.backends.embedded.checkpoint_vocabulary import CheckpointVocabulary
from slmgate.backends.embedded.engine import Logits, SerialEngine
from slmgate.backends.embedded.loaded import Loaded
from slmgate.backends.embedded.tokenizer_only import hide_torch, load_tokenizer
from slmgate.backends.onnx import OnnxModel
from slmgate.backends.onnx_file import import_onnxruntime, read_onnx
from slmgate.errors import ConfigError, DataError
from slmgate.records import Identity

Cache = dict[str, Any]
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}


def load(model: OnnxModel, identity: Identity) -> Loaded:
    """Loads a graph in a worker."""
    hide_torch()
    settings, started = identity.settings, time.perf_counter()
    session = open_session(model.graph, settings["device"], settings["optimization"], settings["threads"])
    return Loaded(OnnxEngine(model, session), identity, time.perf_counter() - started)


def open_session(graph: Path, provider: str, optimization: str, threads: int) -> Any:
    """A session on this execution provider. ONNX Runtime would fall back to the CPU with only a warning."""
    ort = import_onnxruntime()
    if provider not in (available := ort.get_available_providers()):
        raise ConfigError(f"This onnxruntime has no provider {provider!r}. It has {', '.join(available)}.")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{_LEVELS[optimization]}")
    try:
        session = ort.InferenceSession(str(graph), options, providers=[provider])
    except Exception as error:
        raise DataError(f"{graph}: ONNX Runtime cannot load it: {error!s:.400}") from None
    if session.get_providers()[0] != provider:
        raise ConfigError(f"ONNX Runtime could not start the provider {provider}.")
    session.disable_fallback()
    return session


class OnnxEngine(CheckpointVocabulary, SerialEngine):
    def __init__(self, model: OnnxModel, session: Any) -> None:
        self._session, self._info = session, read_onnx(model.graph)
        config = read_json(model.folder / "config.json")
        config |= config.get("text_config") or {}
        generation = model.folder / "generation_config.json"
        ends = (read_json(generation) if generation.exists() else config).get("eos_token_id")
        super().__init__(load_tokenizer(model.tokenizer), ends, config.get("vocab_size", 0))
        self._empty = {name: self._empty_cache(name, config) for name in self._info.cache}
        # With scaled activations, a token's result depends on the other tokens of its step. A reused prefix
        # would make an answer depend on the requests before it.
        # A sliding window may drop the start of the cache, and no prefix can be cut from it then.
        slides = config.get("sliding_window") and config.get("use_sliding_window", True)
        self.reuse = "none" if self._info.scales_activations else "whole" if slides else "any"

    def _empty_cache(self, name: str, config: dict[str, Any]) -> Any:
        described = self._info.inputs[name]
        heads = described.shape[1] or config.get("num_key_value_heads") or config["num_attention_heads"]
        size = described.shape[3] or config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return np.zeros((1, heads, 0, size), described.dtype)

    def forward(self, tokens: list[int], cache: Cache | None, past: int, outputs: int) -> tuple[Logits, Cache]:
        positions, inputs = np.arange(past, past + len(tokens)), self._info.inputs
        step: dict[str, Any] = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, past + len(tokens))),
            "position_ids": [positions],
            "cache_position": positions,
            "num_logits_to_keep": max(outputs, 1),
        }
        feed = {name: np.asarray(value, inputs[name].dtype) for name, value in step.items() if name in inputs}
        logits, *present = self._session.run(["logits", *self._info.cache.values()], feed | (cache or self._empty))
        return logits[0, -max(outputs, 1) :].astype(np.float32), dict(zip(self._info.cache, present, strict=True))

    def copy(self, cache: Cache, length: int) -> Cache:
        return {name: np.ascontiguousarray(tensor[:, :, :length]) for name, tensor in cache.items()}
