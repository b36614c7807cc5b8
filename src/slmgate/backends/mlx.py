"""MLX models and their LoRA adapters, through mlx-lm."""

import math
import sys
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.checkpoint import Checkpoint, find_checkpoint, read_json
from slmgate.backends.embedded.backend import ENGINE_VERSION, Embedded, EmbeddedSettings, choose_template
from slmgate.backends.embedded.hardware import find_gpu, versions
from slmgate.backends.hub import locate
from slmgate.backends.served.settings import is_url
from slmgate.errors import DataError
from slmgate.files.digests import matching
from slmgate.records import Identity

BUILT_FOR_MLX = {"library_name": "mlx"}
_ADAPTER = "adapters.safetensors"
_GPU_PROBE = """import mlx.core as mx
if mx.default_device() == mx.gpu: print("gpu")"""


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


def _load(checkpoint: Checkpoint, identity: Identity) -> object:
    from slmgate.backends.embedded.mlx_engine import load

    return load(checkpoint, identity)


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
        common = self.common_settings(checkpoint.trained_context)
        del common["threads"]  # MLX has no such setting.
        return Identity(
            backend="mlx",
            pinned="verified",
            **checkpoint.hashes(),
            runtime=runtime | ENGINE_VERSION,
            settings=common
            | {"device": "gpu" if sys.platform == "darwin" else find_gpu(_GPU_PROBE, "mlx_lm") or "cpu"},
            chat_template=choose_template(settings.chat_template, checkpoint.chat_template, self.place),
            template_args=settings.template_args,
            quantization=describe_weights(checkpoint.base),
        )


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
