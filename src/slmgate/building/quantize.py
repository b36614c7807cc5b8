"""Quantizes a GGUF file, and records its source in the metadata."""

import ctypes
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from slmgate.backends.embedded.process import run_in_worker
from slmgate.backends.llamacpp import BUILT_WITH_KEY
from slmgate.building.toolchain import Toolchain, run_tool
from slmgate.errors import BackendError, DataError, UsageError
from slmgate.progress import log
from slmgate.results.build import Recipe
from slmgate.settings import suggest

FILE_TYPES = {kind.name.partition("_")[2]: kind.value for kind in gguf.LlamaFileType if "_" in kind.name}
TENSOR_TYPES = {kind.name: kind.value for kind in gguf.GGMLQuantizationType}


def known_type(name: str, known: Collection[str]) -> str:
    if name.upper() not in known:
        raise UsageError(f"Unknown quantization {name!r}. {suggest(name.upper(), known)}")
    return name.upper()


def quantize(source: Path, target: Path, recipe: Recipe, imatrix: Path | None, toolchain: Toolchain) -> None:
    log.info("Writing %s.", recipe.quantization)
    if toolchain.quantizer is None:
        try:
            run_in_worker("Quantizing", quantize_in_library, source, target, recipe, imatrix)
        except BackendError as error:
            raise UsageError(str(error)) from None
        return
    given = {
        "--imatrix": imatrix,
        "--output-tensor-type": recipe.output_type,
        "--token-embedding-type": recipe.embedding_type,
    }
    flags = [part for flag, value in given.items() if value for part in (flag, value)]
    flags += [part for key, value in _stamps(recipe).items() for part in ("--override-kv", f"{key}=str:{value}")]
    run_tool("Quantizing", [toolchain.quantizer, *flags, source, target, recipe.quantization])


def _stamps(recipe: Recipe) -> dict[str, str]:
    return {BUILT_WITH_KEY: recipe.tools["quantizer"], "slmgate.source_sha256": recipe.source_sha256}


def quantize_in_library(source: Path, target: Path, recipe: Recipe, imatrix: Path | None) -> None:
    import llama_cpp as llama

    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = FILE_TYPES[recipe.quantization]
    if recipe.output_type:
        parameters.output_tensor_type = TENSOR_TYPES[recipe.output_type]
    if recipe.embedding_type:
        parameters.token_embedding_type = TENSOR_TYPES[recipe.embedding_type]
    stamps = [
        (llama.LLAMA_KV_OVERRIDE_TYPE_STR, key.encode(), llama.llama_model_kv_override_value(val_str=value.encode()))
        for key, value in _stamps(recipe).items()
    ]
    parameters.kv_overrides = _zero_terminated(llama.llama_model_kv_override, stamps)
    if imatrix:
        importances = _read_importances(imatrix)
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(name.encode(), values.ctypes.data_as(floats), values.size) for name, values in importances.items()]
        parameters.imatrix = _zero_terminated(llama.llama_model_imatrix_data, entries)
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp cannot write {recipe.quantization}")


def _zero_terminated(kind: Any, entries: list[Any]) -> Any:
    return (kind * (len(entries) + 1))(*entries)


def _read_importances(path: Path) -> dict[str, Any]:
    """Each tensor's mean squared input. An expert that saw no token gets uniform importance."""
    try:
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    except (ValueError, IndexError):
        tensors = {}
    importances = {}
    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        counts = tensors[f"{name}.counts"].reshape(-1, 1)
        sums = tensors[f"{name}.in_sum2"].reshape(len(counts), -1)
        importances[name] = np.where(counts > 0, sums / np.maximum(counts, 1), 1).astype(np.float32)
    if not importances:
        raise DataError(f"{path}: not an importance matrix in GGUF form, as llama-imatrix writes it.")
    return importances
