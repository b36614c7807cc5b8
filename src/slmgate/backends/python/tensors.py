"""Hashes a model that is in memory."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from slmgate.errors import UsageError
from slmgate.files.fingerprint import fingerprint
from slmgate.records import digest

# Saving or training a model changes these keys of its configs, and none of them changes an output.
_IDLE_KEYS = {"_name_or_path", "architectures", "use_cache", "transformers_version", "dtype", "inference_mode"}
_ADAPTER_STATE = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")


def model_hashes(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Its part of an identity. Beside the tensors, it covers the configs, the adapters in use and forward hooks."""
    tensors = _tensor_hashes(model)
    adapters = getattr(model, "peft_config", None) or {}
    own = {name: sha256 for name, sha256 in tensors.items() if not adapters.keys().isdisjoint(name.split("."))}
    base = {name: sha256 for name, sha256 in tensors.items() if name not in own}
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    configs = {name: _settings(config) for name, config in adapters.items()}
    return {
        "weights_sha256": digest([base, _settings(model.config), stops, _hooks(model)]),
        "adapter_sha256": digest([own, configs, _adapter_state(model)]) if adapters else None,
        "tokenizer_sha256": _tokenizer_hash(tokenizer),
    }


def _tensor_hashes(model: Any) -> dict[str, str]:
    tensors = {name: tensor for name, tensor in model.state_dict().items() if torch.is_tensor(tensor)}
    for name, tensor in tensors.items():
        if tensor.is_meta or hasattr(tensor, "placements"):
            raise UsageError(
                f"The tensor {name} is offloaded or sharded, so this process does not hold the whole model. "
                "Save a checkpoint, and gate that."
            )
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # hashlib releases the GIL.
        return dict(zip(tensors, threads.map(_tensor_hash, tensors.values()), strict=True))


def _tensor_hash(tensor: Any) -> str:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()}"


def _settings(config: Any) -> str:
    kept = {key: value for key, value in config.to_dict().items() if key not in _IDLE_KEYS}
    return json.dumps(kept, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v))


def _adapter_state(model: Any) -> list[Any]:
    """An adapter can be switched off, exchanged or scaled with no change to a tensor."""
    layers = [module for module in model.modules() if hasattr(module, "_disable_adapters")]
    state = [[repr(getattr(layer, key, None)) for key in _ADAPTER_STATE] for layer in layers]
    switched_off = getattr(model, "_adapters_disabled", False)  # A learned prompt has no layer that shows this.
    active = repr(model.active_adapter) if hasattr(model, "get_base_model") else None
    return [state, switched_off, active]


def _hooks(model: Any) -> list[tuple[str, str]]:
    """Those of transformers itself only record values."""
    return [
        (name, fingerprint(hook))
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not getattr(hook, "__module__", "").startswith("transformers.")
    ]


def _tokenizer_hash(tokenizer: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Each call of the tokenizer leaves its own padding and truncation here.
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = tokenizer.get_vocab()
    return digest([type(tokenizer).__name__, rules, str(tokenizer.special_tokens_map)])
