"""MLX models and their LoRA adapters, through mlx-lm."""

from __future__ import annotations

import copy
import math
import sys
import time
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.checkpoint import Checkpoint, find_checkpoint, locate, read_json
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    Embedded,
    EmbeddedSettings,
    common_settings,
    find_gpu,
    versions,
    with_templates,
)
from slmgate.backends.embedded.engine import Logits, SerialEngine
from slmgate.backends.embedded.prompter import CheckpointVocabulary, hide_torch, load_tokenizer
from slmgate.backends.served.settings import is_url
from slmgate.errors import DataError
from slmgate.files.digests import matching
from slmgate.records import Identity

BUILT_FOR_MLX = {"library_name": "mlx"}
_ADAPTER = "adapters.safetensors"
_GPU_PROBE = """import mlx.core as mx
if mx.default_device() == mx.gpu: print("gpu")"""


def _load(checkpoint: Checkpoint, identity: Identity) -> object:
    hide_torch()
    import mlx_lm

    from slmgate.backends.embedded.decoder import Loaded

    started, adapter = time.perf_counter(), checkpoint.adapter and str(checkpoint.adapter)
    try:
        model, _, config = mlx_lm.load(str(checkpoint.base), adapter_path=adapter, return_config=True)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise DataError(f"{checkpoint.adapter or checkpoint.base}: mlx-lm cannot load it: {cause}") from None
    engine = MlxEngine(model, load_tokenizer(checkpoint.tokenizer), config)
    return Loaded(engine, identity, time.perf_counter() - started)


class MlxEngine(CheckpointVocabulary, SerialEngine):
    def __init__(self, model: Any, tokenizer: Any, config: dict[str, Any]) -> None:
        from mlx_lm.models import cache

        self._tools = cache
        text = config.get("text_config") or config
        super().__init__(tokenizer, config.get("eos_token_id", text.get("eos_token_id")), text.get("vocab_size", 0))
        self._model = model
        # A rotating or recurrent cache cannot be rewound.
        self.reuse = "any" if all(type(layer) is cache.KVCache for layer in cache.make_prompt_cache(model)) else "none"

    def forward(self, tokens: list[int], cache: Any, past: int, outputs: int) -> tuple[Logits, Any]:
        import mlx.core as mx
        import numpy as np

        cache = cache or self._tools.make_prompt_cache(self._model)
        logits = self._model(mx.array([tokens]), cache=cache)
        if not outputs:
            mx.eval([layer.state for layer in cache])  # MLX is lazy, so the output layer is never computed.
            return np.empty((0, 0), np.float32), cache
        return np.array(logits[0, -outputs:].astype(mx.float32)), cache

    def copy(self, cache: Any, length: int) -> Any:
        copied = copy.deepcopy(cache)
        self._tools.trim_prompt_cache(copied, copied[0].offset - length)
        return copied


class MlxSettings(EmbeddedSettings, frozen=True, kw_only=True):
    base: str | None = None
    adapter: str | None = None


def _is_mlx(source: str, path: Path) -> bool:
    """An unquantized MLX folder is also a valid checkpoint, so it is claimed only if `build` made it for MLX."""
    if is_url(source):
        return False
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    quantized = isinstance(config.get("quantization"), dict) and "group_size" in config["quantization"]
    return quantized or BUILT_FOR_MLX.items() <= config.items() or (path / _ADAPTER).is_file()


class Mlx(Embedded):
    Settings: ClassVar[type[BackendSettings]] = MlxSettings
    traits = Traits(claims=_is_mlx, served=False)
    loader = staticmethod(_load)
    settings: MlxSettings

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        s = self.settings
        config = locate(s.source, self.place, s.revision) / "adapter_config.json"
        base = s.base or (read_json(config).get("model") if config.is_file() else None)
        found = find_checkpoint(s.source, self.place, base=base, adapter=s.adapter, revision=s.revision)
        if found.adapter and not (found.adapter / _ADAPTER).is_file():
            raise DataError(
                f"{found.adapter}: an MLX adapter has the file {_ADAPTER}, and this one does not. "
                "To run a PEFT adapter on MLX, merge it with `slmgate build --format mlx`."
            )
        return found

    def files(self) -> Checkpoint:
        return self._checkpoint

    def weight_files(self) -> list[Path]:
        base, adapter = self._checkpoint.base, self._checkpoint.adapter
        return [*matching(base, ["model*.safetensors"]), *([adapter / _ADAPTER] if adapter else [])]

    def pin(self) -> Identity:
        runtime = versions("mlx", "mlx", "mlx-lm", "transformers", "tokenizers", "llguidance")
        checkpoint, settings = self._checkpoint, self.settings
        common = common_settings(settings, checkpoint.trained_context)
        del common["threads"]  # MLX has no such setting.
        identity = Identity(
            backend="mlx",
            pinned="verified",
            **checkpoint.hashes(),
            runtime=runtime | ENGINE_VERSION,
            settings=common
            | {"device": "gpu" if sys.platform == "darwin" else find_gpu(_GPU_PROBE, "mlx_lm") or "cpu"},
            quantization=describe_weights(checkpoint.base),
        )
        return with_templates(identity, settings, self.place, checkpoint.chat_templates, checkpoint.added_bos)


def describe_weights(folder: Path) -> dict[str, Any]:
    """The `tensor_types` and `bits_per_weight` of a folder of safetensors files, which MLX may have quantized."""
    from safetensors import SafetensorError, safe_open

    tensors: dict[str, tuple[str, list[int]]] = {}
    files = matching(folder, ["model*.safetensors"])
    for file in files:
        try:
            with safe_open(file, "numpy") as opened:
                slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                tensors |= {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
        except (SafetensorError, OSError) as error:
            raise DataError(f"{file}: this is not a whole safetensors file ({error}).") from None
    if not tensors:
        raise DataError(f"{folder}: the folder has no weights in model*.safetensors.")
    quantization = read_json(folder / "config.json").get("quantization") or {}
    types: Counter[str] = Counter()
    weights = 0
    for name, (dtype, shape) in tensors.items():
        layer, _, part = name.rpartition(".")
        if f"{layer}.scales" not in tensors:
            types[dtype] += 1
            weights += math.prod(shape)
        elif part == "weight":
            own = quantization.get(layer)
            bits = (own if isinstance(own, dict) else quantization).get("bits", 4)
            types[f"Q{bits}"] += 1
            weights += math.prod(shape) * 32 // bits
    size = sum(file.stat().st_size for file in files)
    return {"tensor_types": dict(sorted(types.items())), "bits_per_weight": round(8 * size / weights, 2)}
