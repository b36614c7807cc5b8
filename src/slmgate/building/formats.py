"""The formats that `build` writes. Each knows its quantizations, its tools, and how to describe what it wrote."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from slmgate.backends.checkpoint import NAMED_TEMPLATES, Checkpoint
from slmgate.backends.embedded.backend import versions
from slmgate.backends.embedded.process import Arguments, run_in_worker
from slmgate.backends.llamacpp import read_gguf
from slmgate.backends.mlx import describe_weights
from slmgate.backends.onnx import OnnxModel, find_onnx, read_onnx
from slmgate.building import mlx_convert, onnx_quantize
from slmgate.building.convert import convert, merge
from slmgate.building.quantize import FILE_TYPES, quantize
from slmgate.building.sources import Source
from slmgate.building.toolchain import Toolchain
from slmgate.errors import BackendError, UsageError
from slmgate.files.digests import TOKENIZER_FILES, matching
from slmgate.progress import log
from slmgate.results.build import Recipe

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Format(ABC):
    """`toolchain` and `imatrix` are llama.cpp's, and only GGUF uses them."""

    toolchain: Toolchain
    imatrix: Path | None

    suffix: ClassVar[str] = ""
    quantizations: ClassVar[Collection[str]]
    default: ClassVar[str]
    unquantized: ClassVar[str]
    sources: ClassVar[tuple[type, ...]] = (Checkpoint,)

    @abstractmethod
    def tools(self, source: Source) -> dict[str, str]:
        """The versions of the programs that would write it. `quantizer` is always among them."""

    @abstractmethod
    def write(self, source: Any, recipe: Recipe, target: Path) -> None:
        """Writes the file or folder `target`. Its parent is a scratch folder."""

    def describe(self, path: Path) -> dict[str, Any]:
        """The `bits_per_weight` and `tensor_types` of a build."""
        return describe_weights(path)


class GgufFormat(Format):
    suffix, default, unquantized, quantizations = ".gguf", "Q4_K_M", "F16", FILE_TYPES
    sources = (Checkpoint, Path)

    def tools(self, source: Source) -> dict[str, str]:
        converter = {} if isinstance(source, Path) else {"converter": self.toolchain.converter_version()}
        return converter | {"quantizer": self.toolchain.quantizer_version()}

    def write(self, source: Checkpoint | Path, recipe: Recipe, target: Path) -> None:
        if isinstance(source, Checkpoint):
            kind = recipe.quantization.lower() if recipe.quantization in ("F32", "BF16") else "f16"
            source = convert(source, kind, target.parent, self.toolchain)
        quantize(source, target, recipe, self.imatrix, self.toolchain)

    def describe(self, path: Path) -> dict[str, Any]:
        info = read_gguf(path)
        return {"bits_per_weight": info.bits_per_weight, "tensor_types": info.tensor_types}


class OnnxFormat(Format):
    default, unquantized, quantizations = "Q4", "F32", ("F32", "INT8", "Q8", "Q4")
    sources = (Checkpoint, OnnxModel)

    def tools(self, source: Source) -> dict[str, str]:
        versions("onnx", "onnx", "onnx-ir")
        converter = (
            {"converter": _named("transformers", "torch", "transformers")} if isinstance(source, Checkpoint) else {}
        )
        return converter | {"quantizer": _named("onnx", "onnxruntime")}

    def write(self, source: Checkpoint | OnnxModel, recipe: Recipe, target: Path) -> None:
        if isinstance(source, Checkpoint):
            exported = target if recipe.quantization == "F32" else target.with_name("exported")
            _in_worker("Exporting to ONNX", _export_onnx, source, exported)
            if exported == target:
                return
            source = find_onnx(exported)
        elif recipe.quantization == "F32":
            raise UsageError(f"{source.graph} is an unquantized ONNX graph already.")
        target.mkdir()
        configs = matching(source.folder, ["config.json", "generation_config.json"])
        for file in (*configs, *matching(source.tokenizer, [*TOKENIZER_FILES, "*.jinja"])):
            shutil.copyfile(file, target / file.name)
        for folder in {file.parent for file in matching(source.tokenizer, [NAMED_TEMPLATES])}:
            shutil.copytree(folder, target / folder.name)
        arguments = (source.graph, target / "model.onnx", recipe.quantization)
        _in_worker(f"Writing {recipe.quantization}", onnx_quantize.quantize, *arguments)

    def describe(self, path: Path) -> dict[str, Any]:
        info = read_onnx(path / "model.onnx")
        return {"bits_per_weight": info.bits_per_weight, "tensor_types": info.tensor_types}


class MlxFormat(Format):
    default, unquantized, quantizations = "Q4", "F16", ("F32", "F16", "BF16", "Q8", "Q6", "Q5", "Q4", "Q3", "Q2")

    def tools(self, source: Source) -> dict[str, str]:
        return {"quantizer": _named("mlx", "mlx-lm", "mlx")}

    def write(self, source: Checkpoint, recipe: Recipe, target: Path) -> None:
        folder = merge(source, target.with_name("merged")) if source.adapter else source.base
        _in_worker(f"Writing {recipe.quantization}", mlx_convert.convert, folder, target, recipe.quantization)


class SafetensorsFormat(Format):
    """A checkpoint with its adapter merged."""

    default, unquantized, quantizations = "F32", "F32", ("F32",)

    def tools(self, source: Source) -> dict[str, str]:
        tools = {"quantizer": _named("transformers", "transformers", "peft")}
        if isinstance(source, Checkpoint) and source.config.get("quantization_config"):
            tools["dequantizer"] = _named("transformers", "transformers")
        return tools

    def write(self, source: Checkpoint, recipe: Recipe, target: Path) -> None:
        merge(source, target)


FORMATS: dict[str, type[Format]] = {
    "gguf": GgufFormat,
    "onnx": OnnxFormat,
    "mlx": MlxFormat,
    "safetensors": SafetensorsFormat,
}


def _named(extra: str, *packages: str) -> str:
    return ", ".join(f"{package} {version}" for package, version in versions(extra, *packages).items())


def _export_onnx(checkpoint: Checkpoint, folder: Path) -> None:
    from slmgate.building.onnx_export import export  # It imports torch, which only the worker should do.

    export(checkpoint, folder)


def _in_worker(purpose: str, function: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
    log.info("%s.", purpose)
    try:
        run_in_worker(purpose, function, *arguments, env=_NO_TELEMETRY)
    except BackendError as error:
        raise UsageError(str(error)) from None
