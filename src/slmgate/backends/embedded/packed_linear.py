"""Linear layers with their weights laid out once for oneDNN, which is faster on a processor than a plain product."""

import platform
from typing import Any

import torch

_TYPICAL_ROWS = 64


def pack_linear_layers(model: Any) -> None:
    """Leaves the model as it is where torch has no such kernel for its device and type."""
    if model.device.type != "cpu" or platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    if model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter:
                _pack(layer)


def _pack(layer: Any) -> None:
    weight, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS), layer.bias
    layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))
    layer.forward = lambda rows: torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
