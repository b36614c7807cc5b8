"""ONNX decoder graphs: what they say about themselves, and how they run in ONNX Runtime."""

from __future__ import annotations

import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.checkpoint import Checkpoint, locate, read_json
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    Embedded,
    EmbeddedSettings,
    common_settings,
    versions,
    with_templates,
)
from slmgate.backends.embedded.engine import Logits, SerialEngine
from slmgate.backends.embedded.prompter import CheckpointVocabulary, hide_torch, load_tokenizer
from slmgate.backends.served.settings import is_url
from slmgate.errors import ConfigError, DataError
from slmgate.files.digests import TOKENIZER_FILES, WEIGHT_FILES, file_sha256, folder_sha256, matching, remembered
from slmgate.records import Identity, digest

# Each cache input, and the output that continues it: first as Optimum names them, then as transformers does.
_CACHE_NAMES = {
    r"past_key_values(\.\d+\.(?:key|value))": r"present\1",
    r"input(\.cache\..+\.(?:keys|values))": r"output\1",
}
_STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache_position", "num_logits_to_keep")
_SMALLEST_WEIGHT = 256  # Smaller tensors are mostly shapes and constants.

Cache = dict[str, Any]
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}

_GRAPHS = ("*.onnx", "onnx/*.onnx")


class GraphInput(Struct, frozen=True):
    """A dimension that may vary is None in `shape`."""

    dtype: str
    shape: list[int | None]


class OnnxInfo(Struct, frozen=True, kw_only=True):
    """`cache` maps each cache input to its output. `data_files` hold weights, relative to the graph's folder.

    `scales_activations` says that the graph quantizes its activations as it runs, over all the tokens of a step.
    """

    inputs: dict[str, GraphInput]
    cache: dict[str, str]
    data_files: list[str]
    tensor_types: dict[str, int]
    bits_per_weight: float
    scales_activations: bool


def import_onnxruntime() -> Any:
    """The `onnxruntime` module, with its telemetry off. The variable must be set before the first import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows does not read the variable.
    return onnxruntime


def read_onnx(path: Path) -> OnnxInfo:
    """Raises `DataError` for a damaged file, and for a graph that is not a decoder with a cache."""
    return remembered(["onnx", 1, file_sha256(path)], OnnxInfo, lambda: _read(path))


def onnx_files(path: Path) -> list[Path]:
    """The graph and the files that hold its weights."""
    return [path, *(path.parent / name for name in read_onnx(path).data_files)]


def onnx_sha256(path: Path, folder: Path) -> str:
    """One hash over the graph, its weights, and the configs in `folder` that name the stop tokens."""
    configs = [file for name in ("config.json", "generation_config.json") if (file := folder / name).exists()]
    return digest([file_sha256(file) for file in (*onnx_files(path), *configs)])


def _read(path: Path) -> OnnxInfo:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        raise DataError(f"{path}: this is not a whole ONNX file. It may be cut off.") from None
    if not graph.node:
        raise DataError(f"{path}: this is not a whole ONNX file. It holds no graph.")
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _described(value) for value in graph.input if value.name not in constants}
    nodes = [node for part in _graphs(graph) for node in part.node]
    tensors = [tensor for part in _graphs(graph) for tensor in part.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    types, bits = _weights(tensors, nodes)
    return OnnxInfo(
        inputs=inputs,
        cache=_cache(path, inputs, {value.name for value in graph.output}),
        data_files=sorted({e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}),
        tensor_types=types,
        bits_per_weight=bits,
        scales_activations=any(node.op_type.startswith("DynamicQuantize") for node in nodes),
    )


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _described(value: Any) -> GraphInput:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = value.type.tensor_type
    # transformers writes a fixed size as the name of a varying one, such as "64".
    shape = [int(size.dim_param) if size.dim_param.isdigit() else size.dim_value or None for size in tensor.shape.dim]
    return GraphInput(tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "unknown", shape)


def _cache(path: Path, inputs: dict[str, GraphInput], outputs: set[str]) -> dict[str, str]:
    cache = {
        name: match.expand(output)
        for name in inputs
        for pattern, output in _CACHE_NAMES.items()
        if (match := re.fullmatch(pattern, name))
    }
    if fault := next(_layout_faults(inputs, outputs, cache), None):
        raise DataError(
            f"{path}: slmgate does not know this graph's layout: {fault}. It runs decoder graphs with a growing "
            "cache, as `slmgate build --format onnx`, Optimum (text-generation-with-past) and transformers write them."
        )
    return cache


def _layout_faults(inputs: dict[str, GraphInput], outputs: set[str], cache: dict[str, str]) -> Iterator[str]:
    if "input_ids" not in inputs:
        yield "it has no input `input_ids`"
    yield from (f"its input `{name}` is unknown" for name in inputs if name not in (*_STEP_INPUTS, *cache))
    if not cache:
        yield "it has no cache inputs"
    yield from (f"it has no output `{name}`" for name in ("logits", *cache.values()) if name not in outputs)
    for name in cache:
        if len(shape := inputs[name].shape) != 4 or shape[2] is not None:
            yield f"its cache `{name}` does not have the shape (batch, heads, any length, head size)"
    if inputs["input_ids"].shape[-1:] != [None]:
        yield "it takes a fixed number of tokens at a time (in transformers, export with `multi_token_decode=True`)"


def _weights(tensors: list[Any], nodes: list[Any]) -> tuple[dict[str, int], float]:
    """The count of each type of weight tensor, and the bits for each weight, with the scales included."""
    from onnx import TensorProto
    from onnx.helper import tensor_dtype_to_np_dtype

    blocks = [node for node in nodes if node.op_type == "MatMulNBits"]
    packed = {node.input[1]: next((a.i for a in node.attribute if a.name == "bits"), 4) for node in blocks}
    scales = {name for node in blocks for name in node.input[2:4]}
    types: Counter[str] = Counter()
    bits = weights = 0
    for tensor in tensors:
        if (size := math.prod(tensor.dims)) < _SMALLEST_WEIGHT:
            continue
        name = TensorProto.DataType.Name(tensor.data_type)
        width = 4 if name.endswith("INT4") else 8 * tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        bits += size * width
        if tensor.name not in scales:
            weights += size * width // packed.get(tensor.name, width)
            types[f"Q{packed[tensor.name]}" if tensor.name in packed else name] += 1
    return dict(sorted(types.items())), round(bits / max(weights, 1), 2)


def _load(model: OnnxModel, identity: Identity) -> object:
    from slmgate.backends.embedded.decoder import Loaded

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
        import numpy as np

        described = self._info.inputs[name]
        heads = described.shape[1] or config.get("num_key_value_heads") or config["num_attention_heads"]
        size = described.shape[3] or config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return np.zeros((1, heads, 0, size), described.dtype)

    def forward(self, tokens: list[int], cache: Cache | None, past: int, outputs: int) -> tuple[Logits, Cache]:
        import numpy as np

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
        return {name: tensor[:, :, :length].copy() for name, tensor in cache.items()}


class OnnxSettings(EmbeddedSettings, frozen=True, kw_only=True):
    tokenizer: str | None = None
    provider: str = "CPUExecutionProvider"
    optimization: Literal["none", "basic", "extended", "all"] = "all"


class OnnxModel(Struct, frozen=True):
    """A graph, the folder with its config.json, and the folder with its tokenizer."""

    graph: Path
    folder: Path
    tokenizer: Path


def is_onnx(source: str, path: Path) -> bool:
    """A folder that also holds a checkpoint's weights is a checkpoint."""
    if is_url(source):
        return False
    if path.is_dir():
        return bool(matching(path, _GRAPHS)) and not matching(path, WEIGHT_FILES)
    return source.lower().endswith(".onnx")


def find_onnx(path: Path, tokenizer: Path | None = None) -> OnnxModel:
    """The model at `path`, which is a graph or a folder with one."""
    # The graph for the prompt that transformers exports is not needed: the other one starts from an empty cache.
    graphs = [file for file in matching(path, _GRAPHS) if file.name != "prefill.onnx"] if path.is_dir() else [path]
    if len(graphs) != 1:
        names = ", ".join(str(file.relative_to(path)) for file in graphs) or "none"
        raise DataError(f"{path}: the folder must hold one decoder graph, and it holds {names}. Name the .onnx file.")
    folder = next((parent for parent in graphs[0].parents[:2] if (parent / "config.json").exists()), None)
    if folder is None:
        raise DataError(f"{graphs[0]}: there is no config.json in its folder or in the folder above.")
    return OnnxModel(graphs[0], folder, tokenizer or folder)


class Onnx(Embedded):
    Settings: ClassVar[type[BackendSettings]] = OnnxSettings
    traits = Traits(claims=is_onnx, served=False)
    loader = staticmethod(_load)
    settings: OnnxSettings

    @cached_property
    def _model(self) -> OnnxModel:
        if not (path := self.place.path(self.settings.source)).exists():
            raise DataError(f"{path}: no such file or folder.")
        tokenizer = self.settings.tokenizer
        return find_onnx(path, locate(tokenizer, self.place, self.settings.revision) if tokenizer else None)

    def files(self) -> OnnxModel:
        return self._model

    def weight_files(self) -> list[Path]:
        return onnx_files(self._model.graph)

    def pin(self) -> Identity:
        versions("onnx", "onnx")
        runtime = versions("onnx", _distribution(), "transformers", "tokenizers", "llguidance")
        model, settings = self._model, self.settings
        info = read_onnx(model.graph)
        if not matching(model.tokenizer, TOKENIZER_FILES):
            raise ConfigError(f"{model.tokenizer}: the folder has no tokenizer. Name its folder with `tokenizer:`.")
        configs, tokenizer = Checkpoint(model.folder), Checkpoint(model.tokenizer)
        identity = Identity(
            backend="onnx",
            pinned="verified",
            weights_sha256=onnx_sha256(model.graph, model.folder),
            tokenizer_sha256=folder_sha256(model.tokenizer, TOKENIZER_FILES),
            runtime=runtime | ENGINE_VERSION,
            settings={
                **common_settings(settings, configs.trained_context, configs.repetition_penalty),
                "device": settings.provider,
                "optimization": settings.optimization,
            },
            quantization={"tensor_types": info.tensor_types, "bits_per_weight": info.bits_per_weight},
        )
        return with_templates(identity, settings, self.place, tokenizer.chat_templates, tokenizer.added_bos)


def _distribution() -> str:
    """A build for a GPU or an NPU has its own name, such as onnxruntime-gpu."""
    from importlib.metadata import distributions

    names = ("onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-qnn")
    return next((name for name in names if any(distributions(name=name))), "onnxruntime")
