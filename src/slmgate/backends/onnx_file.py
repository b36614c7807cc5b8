"""What an ONNX decoder graph says about itself, read without running it."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from slmgate.errors import DataError
from slmgate.files.cache import remembered
from slmgate.files.digests import file_sha256
from slmgate.records import digest

# Each cache input, and the output that continues it: first as Optimum names them, then as transformers does.
_CACHE_NAMES = {
    r"past_key_values(\.\d+\.(?:key|value))": r"present\1",
    r"input(\.cache\..+\.(?:keys|values))": r"output\1",
}
_STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache_position", "num_logits_to_keep")
_SMALLEST_WEIGHT = 256  # Smaller tensors are mostly shapes and constants.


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
