"""What a build is made from: a checkpoint with or without an adapter, or an unquantized export."""

import os
from pathlib import Path
from typing import Any

from slmgate.backends.checkpoint import Checkpoint, find_checkpoint, locate
from slmgate.backends.llamacpp import read_gguf
from slmgate.backends.onnx import OnnxModel, find_onnx, onnx_sha256, read_onnx
from slmgate.config.spec import ModelSpec
from slmgate.errors import DataError, UsageError
from slmgate.files.digests import TOKENIZER_FILES, folder_sha256, weights_sha256
from slmgate.records import digest
from slmgate.results.build import Origin
from slmgate.settings import Place

Source = Checkpoint | OnnxModel | Path
"""A path is a GGUF file."""


def find_source(spec: ModelSpec, place: Place) -> Source:
    """The files of a model that can be built from."""
    parts = {key: spec.options.get(key) for key in ("base", "adapter", "revision")}
    if spec.backend == "mlx":
        raise UsageError(f"{spec.source} is an MLX model. Build from the checkpoint that it was made from.")
    if spec.backend == "onnx":
        tokenizer = spec.options.get("tokenizer")
        model = find_onnx(place.path(spec.source), locate(tokenizer, place) if tokenizer else None)
        if read_onnx(model.graph).bits_per_weight < 16:
            raise DataError(f"{model.graph}: it is already quantized. Build from the checkpoint or an F32 export.")
        return model
    if not spec.source.endswith(".gguf"):
        return find_checkpoint(spec.source, place, **parts)
    path = locate(spec.source, place, parts["revision"])
    if (name := read_gguf(path).name) not in ("F32", "F16", "BF16"):
        raise DataError(f"{path}: it is already quantized ({name}). Build from the checkpoint or an F16 file.")
    return path


def source_paths(source: Source) -> list[Path]:
    """The files and folders that a build reads."""
    if isinstance(source, Checkpoint):
        return [source.base, *filter(None, [source.adapter])]
    return [source] if isinstance(source, Path) else [source.graph, source.tokenizer]


def source_hashes(source: Source) -> dict[str, Any]:
    """The source's part of a recipe."""
    if isinstance(source, Path):
        return {"source_sha256": weights_sha256(source)}
    if isinstance(source, OnnxModel):
        return {
            "source_sha256": onnx_sha256(source.graph, source.folder),
            "tokenizer_sha256": folder_sha256(source.tokenizer, TOKENIZER_FILES),
            "chat_template_sha256": digest(Checkpoint(source.tokenizer).chat_template),
        }
    hashes = source.hashes()
    return {
        "source_sha256": hashes.pop("weights_sha256"),
        **hashes,
        "chat_template_sha256": digest(source.chat_template),
    }


def origin_of(source: Source, folder: Path) -> Origin:
    """Where the source is, as seen from `folder`. A download is named by its Hub id and commit."""
    first = source_paths(source)[0]
    adapter = source.adapter if isinstance(source, Checkpoint) else None
    name, revision = _named(first, folder)
    return Origin(source=name, revision=revision, adapter=_named(adapter, folder)[0] if adapter else None)


def _named(path: Path, folder: Path) -> tuple[str, str | None]:
    for snapshot in (path, *path.parents):
        repository = snapshot.parent.parent.name
        if snapshot.parent.name == "snapshots" and repository.startswith("models--"):
            return "/".join([*repository.split("--")[1:], *path.relative_to(snapshot).parts]), snapshot.name
    relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    return relative if relative.startswith("../") else f"./{relative}", None  # Without the dot it could be a Hub id.
