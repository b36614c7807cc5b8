"""A model's weights under one set of names, whatever file holds them and whether or not an adapter is merged."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from slmgate.backends.checkpoint import Checkpoint, read_json
from slmgate.backends.tensors import GgufFile, Rows, StoredTensor, read_safetensors
from slmgate.files.digests import gguf_parts, matching

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"

# What llama.cpp's converter does to each architecture.
_INTERLEAVED = ("llama", "granite", "granitemoe", "granitehybrid", "smollm3")
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3")
_UNCHANGED = ("qwen2", "qwen3", "phi2", "phi3")
_TRANSFORMED = re.compile(r"\.(mamba|experts|block_sparse_moe)\.")
_SPLIT = {"shared_mlp.input_linear": ("ffn_gate", "ffn_up"), "shared_mlp.output_linear": ("ffn_down",)}

_WRAPPERS = re.compile(r"^(base_model\.|model\.|language_model\.|text_model\.)*")
_ADAPTER_PART = re.compile(
    r"(.+?)\.(?:base_layer\.|token_adapter\.|modules_to_save\.)*(lora_\w+|trainable_tokens_delta|weight|bias)"
)
_LORA_PARTS = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class UnreadableError(Exception):
    """Why some weights cannot be compared, as the end of a sentence."""


@dataclass(frozen=True)
class Tensor:
    """`rows(start, stop)` reads a part of it. `kind` is the type that it is stored in.

    A conversion may have moved each value by `slack`, however small the value is.
    """

    shape: tuple[int, ...]
    kind: str
    rows: Callable[[int, int], Rows]
    slack: float = 0.0


Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Weights:
    """A model's tensors, and those of its base if that is known. A tensor that training left alone is in both."""

    tensors: Tensors
    base: Tensors | None = None


def weights_of(files: Checkpoint | Path, base: Path | None = None) -> Weights:
    """The weights of a checkpoint, of an adapter on its base, or of a GGUF. `base` is that of a full fine-tune."""
    if isinstance(files, Path):
        parts = [GgufFile(part).tensors for part in gguf_parts(files)]
        return Weights({name: _plain(tensor) for part in parts for name, tensor in part.items() if tensor.readable})
    if files.adapter and "quantization_config" in files.config:
        raise UnreadableError("the adapter's base is quantized. Name the 16-bit model behind it with --base")
    own = _checkpoint(files.base)
    if files.adapter:
        return Weights(_with_adapter(own, files.adapter), own)
    return Weights(own, _checkpoint(base) if base else None)


def laid_out_as(source: Checkpoint | Path, wanted: Tensors, artifact: Checkpoint | Path) -> tuple[Tensors, bool]:
    """The artifact's tensors as the source names and orders them, and whether that translation is a known one."""
    tensors = weights_of(artifact).tensors
    if isinstance(source, Path) and not isinstance(artifact, Path):
        raise UnreadableError("a checkpoint cannot be compared with the GGUF before it")
    if isinstance(source, Path) or not isinstance(artifact, Path):
        return tensors, True
    fields = GgufFile(gguf_parts(artifact)[0]).fields
    architecture = str(fields.get("general.architecture"))
    number = next((number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), None)
    if number not in gguf.MODEL_TENSORS:
        raise UnreadableError(f"the `gguf` package does not know the architecture {architecture}")
    names = gguf.get_tensor_name_map(number, fields.get(f"{architecture}.block_count", 0))
    config = source.config.get("text_config") or source.config
    found = {}
    for name in {*wanted, OUTPUT}:
        parts = [tensors[part] for part in _gguf_names(name, names) if part in tensors]
        if parts:
            found[name] = _restored(name, _stacked(parts), architecture, config)
    return found, architecture in (*_INTERLEAVED, *_NORMS_PLUS_ONE, *_UNCHANGED)


def _plain(stored: StoredTensor) -> Tensor:
    return Tensor(stored.shape, stored.kind, stored.rows)


def _stored(folder: Path, pattern: str) -> dict[str, StoredTensor]:
    # Mistral's models hold their weights twice, and a training run may leave an adapter beside a checkpoint.
    if not (files := matching(folder, [pattern])):
        raise UnreadableError(f"{folder} holds no safetensors weights")
    stored = {name: tensor for file in files for name, tensor in read_safetensors(file).items() if all(tensor.shape)}
    return {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items() if tensor.shape}


def _checkpoint(folder: Path) -> Tensors:
    if {"quantization_config", "quantization"} & Checkpoint(folder).config.keys():
        raise UnreadableError(f"{folder} is a quantized checkpoint")
    return {name: _plain(tensor) for name, tensor in _stored(folder, "model*.safetensors").items() if tensor.readable}


def _with_adapter(base: Tensors, folder: Path) -> Tensors:
    config = read_json(folder / "adapter_config.json")
    unusual = [key for key in ("fan_in_fan_out", "lora_bias", "target_parameters") if config.get(key)]
    if config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE:
        unusual.append("init_lora_weights")
    if config.get("peft_type") != "LORA" or unusual:
        raise UnreadableError(f"{folder} is no plain LoRA or DoRA (see `{next(iter(unusual), 'peft_type')}`)")
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in _stored(folder, "adapter_model.safetensors").items():
        if ".original_module." in name:
            continue
        if not (found := _ADAPTER_PART.match(name)):
            raise UnreadableError(f"{folder} holds a tensor of an unknown kind, {name}")
        modules[found[1]][found[2]] = tensor
    tuned = dict(base)
    for module, parts in modules.items():
        tuned |= {f"{module}.{part}": _plain(parts.pop(part)) for part in ("weight", "bias") if part in parts}
        if not parts:
            continue
        name = f"{module}.weight"
        if (start := tuned.get(name) or (base.get(EMBEDDING) if name == OUTPUT else None)) is None:
            raise UnreadableError(f"{folder} changes {module}, which its base does not have")
        if parts.keys() == {"trainable_tokens_delta"}:
            tuned[name] = _with_rows(start, parts["trainable_tokens_delta"], _trained_tokens(config, module))
        elif parts.keys() <= _LORA_PARTS:
            tuned[name] = _with_lora(start, parts, partial(_scale, config, module))
        else:
            raise UnreadableError(f"{folder} holds a tensor of an unknown kind, in {module}")
    return tuned


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", f"model.{module}"))
    return float(next(own, config.get("lora_alpha", 8))) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _with_lora(start: Tensor, parts: dict[str, StoredTensor], scale: Callable[[int], float]) -> Tensor:
    is_embedding = "lora_embedding_A" in parts
    first, second = (parts.get(f"lora_{'embedding_' if is_embedding else ''}{half}") for half in "AB")
    magnitudes = parts.get("lora_magnitude_vector")
    if not (first and second) or (is_embedding and magnitudes):
        raise UnreadableError("the adapter's tensors are not those of a plain LoRA or DoRA")
    if start.shape != ((first.shape[1], second.shape[0]) if is_embedding else (second.shape[0], first.shape[1])):
        raise UnreadableError("the adapter's tensors do not fit its base")

    def rows(begin: int, end: int) -> Rows:
        down, up = _whole(first), _whole(second)
        update = down.T[begin:end] @ up.T if is_embedding else up[begin:end] @ down
        update *= scale(first.shape[0])
        update += start.rows(begin, end)
        if magnitudes:
            update *= magnitudes.rows(begin, end) / np.linalg.norm(update, axis=1, keepdims=True)
        return update

    return Tensor(start.shape, "F32", rows)


@lru_cache(maxsize=2)
def _whole(tensor: StoredTensor) -> Rows:
    return tensor.rows()


def _trained_tokens(config: dict[str, Any], module: str) -> list[int]:
    listed = config.get("trainable_token_indices") or []
    if isinstance(listed, dict):
        return list(next((own for key, own in listed.items() if module.endswith(key)), next(iter(listed.values()))))
    return list(listed)


def _with_rows(start: Tensor, trained: StoredTensor, tokens: list[int]) -> Tensor:
    if len(tokens) != trained.shape[0]:
        raise UnreadableError("the adapter's `trainable_token_indices` do not fit its tensors")
    count = max(start.shape[0], max(tokens) + 1)

    def rows(begin: int, end: int) -> Rows:
        values = padded(start.rows(begin, end), min(end, count) - begin)
        for place, token in enumerate(tokens):
            if begin <= token < end:
                values[token - begin] = trained.rows(place, place + 1)
        return values

    return Tensor((count, *start.shape[1:]), "F32", rows)


def padded(rows: Rows, count: int) -> Rows:
    """With rows of zeros for the tokens that a tensor lacks."""
    return rows if len(rows) == count else np.pad(rows, ((0, count - len(rows)), (0, 0)))


def _gguf_names(name: str, names: Any) -> list[str]:
    if _TRANSFORMED.search(name):
        return []
    if (found := re.fullmatch(r"layers\.(\d+)\.(.+)\.weight", name)) and found[2] in _SPLIT:
        return [f"blk.{found[1]}.{part}.weight" for part in _SPLIT[found[2]]]
    known = (names.get_name(written, try_suffixes=(".weight", ".bias")) for written in (f"model.{name}", name))
    return [*filter(None, known)][:1]


def _stacked(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    (first, second), half = parts, parts[0].shape[0]

    def rows(begin: int, end: int) -> Rows:
        return np.concatenate([first.rows(begin, end), second.rows(max(begin - half, 0), max(end - half, 0))])

    return Tensor((half + second.shape[0], *first.shape[1:]), first.kind, rows)


def _restored(name: str, tensor: Tensor, architecture: str, config: dict[str, Any]) -> Tensor:
    """Undoes what the converter did to a tensor."""
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
        # The converter adds the 1 in float16 if the checkpoint is.
        return replace(tensor, rows=lambda begin, end: tensor.rows(begin, end) - np.float32(1), slack=2**-11)
    if architecture not in _INTERLEAVED or not (found := re.search(r"\.([qk])_proj\.", name)):
        return tensor
    heads = (found[1] == "k" and config.get("num_key_value_heads")) or config.get("num_attention_heads") or 1
    size = tensor.shape[0] // heads
    if size % 2 or tensor.shape[0] % heads:
        return tensor

    def rows(begin: int, end: int) -> Rows:
        """llama.cpp interleaves the two halves of each head."""
        first = begin - begin % size
        whole = tensor.rows(first, end + -end % size)
        ordered = whole.reshape(-1, size // 2, 2, whole.shape[1]).swapaxes(1, 2).reshape(whole.shape)
        return ordered[begin - first : end - first]

    return replace(tensor, rows=rows)
