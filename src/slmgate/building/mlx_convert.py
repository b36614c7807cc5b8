"""A checkpoint to an MLX folder, with mlx-lm's own converter."""

import json
from pathlib import Path

from slmgate.backends.checkpoint import read_json
from slmgate.backends.embedded.prompter import hide_torch
from slmgate.backends.mlx import BUILT_FOR_MLX

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def convert(checkpoint: Path, target: Path, quantization: str) -> None:
    """A quantized build keeps its other tensors in float16, so it differs from the F16 build only by quantization."""
    hide_torch()
    import mlx_lm

    bits = None if quantization in _DTYPES else int(quantization[1:])
    mlx_lm.convert(
        str(checkpoint), str(target), quantize=bool(bits), q_bits=bits, dtype=_DTYPES.get(quantization, "float16")
    )
    config = target / "config.json"
    config.write_text(json.dumps(read_json(config) | BUILT_FOR_MLX, indent=2), encoding="utf-8")
