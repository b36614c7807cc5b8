"""Builds the GGUF that ships."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.backends.checkpoint import Checkpoint, find_checkpoint
from slmgate.backends.gguf_file import read_gguf
from slmgate.backends.hub import locate
from slmgate.config.loading import load_config
from slmgate.devices.building.convert import convert
from slmgate.devices.building.quantize import FILE_TYPES, TENSOR_TYPES, known_type, quantize
from slmgate.devices.building.toolchain import Toolchain
from slmgate.errors import DataError, UsageError
from slmgate.files.digests import file_sha256, weights_sha256
from slmgate.files.writing import replacing
from slmgate.records import digest
from slmgate.results.build import Build, Recipe
from slmgate.runs.sources import find_model


def build(
    checkpoint: str | Path,
    *,
    quantization: str = "Q4_K_M",
    output: str | Path | None = None,
    imatrix: str | Path | None = None,
    output_type: str | None = None,
    embedding_type: str | None = None,
    llama_cpp: str | Path | None = None,
    config: str | Path | None = None,
) -> Build:
    """Turns a checkpoint, an adapter or an unquantized GGUF into a GGUF. One that is already built is kept."""
    quantization = known_type(quantization, FILE_TYPES)
    own_folder = llama_cpp or os.environ.get("SLMGATE_LLAMA_CPP")
    toolchain = Toolchain(Path(own_folder).absolute() if own_folder else None)
    source = _find_source(str(checkpoint), config)
    name = Path(checkpoint).absolute().name.removesuffix(".gguf")
    path = Path(output or f"{name}.{quantization}.gguf").absolute()
    if path.suffix != ".gguf" or (isinstance(source, Path) and source.resolve() == path.resolve()):
        raise UsageError(f"{path}: the output must end in .gguf, and may not be the source.")
    imatrix = Path(imatrix).absolute() if imatrix else None
    recipe = Recipe(
        quantization=quantization,
        **_source_hashes(source),
        imatrix_sha256=file_sha256(imatrix) if imatrix else None,
        output_type=output_type and known_type(output_type, TENSOR_TYPES),
        embedding_type=embedding_type and known_type(embedding_type, TENSOR_TYPES),
        tools=_tools(source, toolchain),
    )
    if earlier := _already_built(path, recipe):
        return earlier
    with replacing(path) as draft, tempfile.TemporaryDirectory(prefix=".slmgate-", dir=path.parent) as scratch:
        if isinstance(source, Checkpoint):
            kind = quantization.lower() if quantization in ("F32", "BF16") else "f16"
            source = convert(source, kind, Path(scratch), toolchain)
        quantize(source, draft, recipe, imatrix, toolchain)
    return _record(path, recipe)


def _find_source(reference: str, config: str | Path | None) -> Checkpoint | Path:
    _, spec, place = find_model(load_config(config), reference)
    parts = {key: spec.options.get(key) for key in ("base", "adapter", "revision")}
    if not spec.source.endswith(".gguf"):
        return find_checkpoint(spec.source, place, **parts)
    path = locate(spec.source, place, parts["revision"])
    if (name := read_gguf(path).name) not in ("F32", "F16", "BF16"):
        raise DataError(f"{path}: it is quantized already ({name}). Build from the checkpoint or an F16 file.")
    return path


def _source_hashes(source: Checkpoint | Path) -> dict[str, Any]:
    if isinstance(source, Path):
        return {"source_sha256": weights_sha256(source)}
    hashes = source.hashes()
    return {
        "source_sha256": hashes.pop("weights_sha256"),
        **hashes,
        "chat_template_sha256": digest(source.chat_template),
    }


def _tools(source: Checkpoint | Path, toolchain: Toolchain) -> dict[str, str]:
    converter = {} if isinstance(source, Path) else {"converter": toolchain.converter_version()}
    return converter | {"quantizer": toolchain.quantizer_version()}


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.build.json")


def _already_built(path: Path, recipe: Recipe) -> Build | None:
    with suppress(OSError, msgspec.DecodeError, DataError):
        earlier = msgspec.json.decode(_record_path(path).read_bytes(), type=Build)
        if earlier.recipe == recipe and earlier.sha256 == file_sha256(path):
            return replace(earlier, path=str(path))
    return None


def _record(path: Path, recipe: Recipe) -> Build:
    info = read_gguf(path)
    built = Build(
        path=path.name,
        sha256=file_sha256(path),
        size_bytes=path.stat().st_size,
        bits_per_weight=info.bits_per_weight,
        tensor_types=info.tensor_types,
        recipe=recipe,
    )
    with replacing(_record_path(path)) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(built)) + b"\n")
    return replace(built, path=str(path))
