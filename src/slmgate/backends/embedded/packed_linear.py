"""Linear layers with their weights laid out once for oneDNN, which is faster on a CPU than a plain product."""

import platform
from collections.abc import Callable
from typing import Any

import psutil
import torch

_TYPICAL_ROWS = 64


def pack_linear_layers(model: Any, *, keep_weights: bool) -> Callable[[], None]:
    """Packs the layers where this torch has a working kernel for the model's device and dtype.

    Args:
        model: The model, which is changed in place.
        keep_weights: Whether each layer's `weight` must stay readable. That takes twice the memory, so the model
            is left as it is if the machine cannot spare that.

    Returns:
        A function that undoes the packing, provided that the weights were kept.
    """
    layers = [layer for layer in model.modules() if _is_plain(layer, model.dtype)]
    lacks_memory = keep_weights and 2 * sum(layer.weight.nbytes for layer in layers) > psutil.virtual_memory().available
    if lacks_memory or not _kernel_works(model.dtype):
        layers = []
    for layer in layers:
        layer.forward = _packed_forward(layer)
        if not keep_weights:
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))

    def undo() -> None:
        for layer in layers:
            del layer.forward

    return undo


def _is_plain(layer: Any, dtype: Any) -> bool:
    return (
        type(layer) is torch.nn.Linear
        and type(layer.weight) is torch.nn.Parameter
        and (layer.weight.device.type, layer.weight.dtype) == ("cpu", dtype)
        and "forward" not in vars(layer)
    )


def _kernel_works(dtype: Any) -> bool:
    """The calls are private to torch, so they are tried on a small layer before any model relies on them."""
    if platform.machine().lower() not in ("x86_64", "amd64") or dtype not in (torch.float32, torch.bfloat16):
        return False
    try:
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        layer = torch.nn.Linear(8, 4, dtype=dtype, device="meta")
        layer.weight = torch.nn.Parameter(torch.arange(32, dtype=dtype).view(4, 8))
        layer.bias = torch.nn.Parameter(torch.ones(4, dtype=dtype))
        with torch.no_grad():
            return bool(torch.equal(_packed_forward(layer)(rows := torch.eye(8, dtype=dtype)), layer(rows)))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed_forward(layer: Any) -> Callable[[Any], Any]:
    weight, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS), layer.bias
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
