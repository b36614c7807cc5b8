"""ONNX decoder graphs through ONNX Runtime."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.backend import ENGINE_VERSION, Embedded, EmbeddedSettings, choose_template
from slmgate.backends.embedded.hardware import versions
from slmgate.backends.hub import locate
from slmgate.backends.onnx_file import onnx_files, onnx_sha256, read_onnx
from slmgate.backends.served.settings import is_url
from slmgate.errors import ConfigError, DataError
from slmgate.files.digests import TOKENIZER_FILES, WEIGHT_FILES, folder_sha256, matching
from slmgate.records import Identity

_GRAPHS = ("*.onnx", "onnx/*.onnx")


class OnnxSettings(EmbeddedSettings, frozen=True, kw_only=True):
    tokenizer: str | None = None
    provider: str = "CPUExecutionProvider"
    optimization: Literal["none", "basic", "extended", "all"] = "all"


class OnnxModel(Struct, frozen=True):
    """A graph, the folder with its config.json, and the folder with its tokenizer."""

    graph: Path
    folder: Path
    tokenizer: Path


def is_onnx(source: str, path: Path) -> bool:
    """A folder that also holds a checkpoint's weights is a checkpoint."""
    if is_url(source):
        return False
    if path.is_dir():
        return bool(matching(path, _GRAPHS)) and not matching(path, WEIGHT_FILES)
    return source.lower().endswith(".onnx")


def find_onnx(path: Path, tokenizer: Path | None = None) -> OnnxModel:
    """The model at `path`, which is a graph or a folder with one."""
    # The graph for the prompt that transformers exports is not needed: the other one starts from an empty cache.
    graphs = [file for file in matching(path, _GRAPHS) if file.name != "prefill.onnx"] if path.is_dir() else [path]
    if len(graphs) != 1:
        names = ", ".join(str(file.relative_to(path)) for file in graphs) or "none"
        raise DataError(f"{path}: the folder must hold one decoder graph, and it holds {names}. Name the .onnx file.")
    folder = next((parent for parent in graphs[0].parents[:2] if (parent / "config.json").exists()), None)
    if folder is None:
        raise DataError(f"{graphs[0]}: there is no config.json in its folder or in the folder above.")
    return OnnxModel(graphs[0], folder, tokenizer or folder)


def _load(model: OnnxModel, identity: Identity) -> object:
    from slmgate.backends.embedded.onnx_engine import load

    return load(model, identity)


class Onnx(Embedded):
    Settings: ClassVar[type[BackendSettings]] = OnnxSettings
    traits = Traits(claims=is_onnx, served=False)
    loader = staticmethod(_load)
    settings: OnnxSettings

    @cached_property
    def _model(self) -> OnnxModel:
        if not (path := self.place.path(self.settings.source)).exists():
            raise DataError(f"{path}: no such file or folder.")
        tokenizer = self.settings.tokenizer
        return find_onnx(path, locate(tokenizer, self.place, self.settings.revision) if tokenizer else None)

    def files(self) -> OnnxModel:
        return self._model

    def weight_files(self) -> list[Path]:
        return onnx_files(self._model.graph)

    def pin(self) -> Identity:
        versions("onnx", "onnx")
        runtime = versions("onnx", _distribution(), "transformers", "tokenizers", "llguidance")
        model, settings = self._model, self.settings
        info = read_onnx(model.graph)
        if not matching(model.tokenizer, TOKENIZER_FILES):
            raise ConfigError(f"{model.tokenizer}: the folder has no tokenizer. Name its folder with `tokenizer:`.")
        return Identity(
            backend="onnx",
            pinned="verified",
            weights_sha256=onnx_sha256(model.graph, model.folder),
            tokenizer_sha256=folder_sha256(model.tokenizer, TOKENIZER_FILES),
            runtime=runtime | ENGINE_VERSION,
            settings={
                **self.common_settings(Checkpoint(model.folder).trained_context),
                "device": settings.provider,
                "optimization": settings.optimization,
            },
            chat_template=choose_template(
                settings.chat_template, Checkpoint(model.tokenizer).chat_template, self.place
            ),
            template_args=settings.template_args,
            quantization={"tensor_types": info.tensor_types, "bits_per_weight": info.bits_per_weight},
        )


def _distribution() -> str:
    """A build for a GPU or an NPU has its own name, such as onnxruntime-gpu."""
    from importlib.metadata import distributions

    names = ("onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-qnn")
    return next((name for name in names if any(distributions(name=name))), "onnxruntime")
