"""Builds the model that ships."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.devices.building.formats import FORMATS, Format, Gguf
from slmgate.devices.building.quantize import TENSOR_TYPES, known_type
from slmgate.devices.building.records import content_sha256, read_record, write_record
from slmgate.devices.building.sources import Source, find_source, origin_of, source_hashes, source_paths
from slmgate.devices.building.toolchain import Toolchain
from slmgate.errors import DataError, UsageError
from slmgate.files.digests import file_sha256
from slmgate.results.build import Build, Recipe
from slmgate.runs.sources import find_model
from slmgate.settings import suggest


@verb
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
    format: str = "gguf",
) -> Build:
    """Turns a checkpoint or an adapter into a GGUF file, or an ONNX or MLX folder. An up-to-date build is kept.

    Args:
        checkpoint: A name from the config, a folder, a Hub id, an adapter, or an unquantized GGUF or ONNX model.
        quantization: A type of the format. The default means Q4 in ONNX and MLX, and for F32 in safetensors.
        output: The file or folder to write. The default is `NAME.TYPE.gguf`, or `NAME.TYPE-FORMAT` for a folder.
        imatrix: An importance matrix from llama-imatrix. For GGUF only.
        output_type: The output layer's own type. For GGUF only.
        embedding_type: The token embeddings' own type. For GGUF only.
        llama_cpp: Your own llama.cpp checkout.
        config: The config file, if it is not slmgate.yaml.
        format: `gguf`, `onnx`, `mlx`, or `safetensors` for a checkpoint with its adapter merged.

    Example:
        >>> Path(slmgate.build("checkpoint", format="safetensors", output="merged").path).name
        'merged'
    """
    if format not in FORMATS:
        raise UsageError(f"Unknown format {format!r}. {suggest(format, FORMATS)}")
    kind = FORMATS[format]
    if kind is not Gguf and (imatrix or output_type or embedding_type):
        raise UsageError("An importance matrix, an output type and an embedding type are for GGUF only.")
    quantization = known_type(kind.default if quantization == Gguf.default else quantization, kind.quantizations)
    source = find_source(*find_model(load_config(config), str(checkpoint))[1:])
    name = Path(checkpoint).absolute().name.removesuffix(".gguf")
    path = Path(output or f"{name}.{quantization}{kind.suffix or f'-{format}'}").absolute()
    return build_from(
        source,
        path,
        format,
        quantization,
        llama_cpp=llama_cpp,
        imatrix=Path(imatrix).absolute() if imatrix else None,
        output_type=output_type and known_type(output_type, TENSOR_TYPES),
        embedding_type=embedding_type and known_type(embedding_type, TENSOR_TYPES),
    )


def build_from(
    source: Source,
    path: Path,
    format: str,
    quantization: str,
    *,
    llama_cpp: str | Path | None = None,
    imatrix: Path | None = None,
    output_type: str | None = None,
    embedding_type: str | None = None,
) -> Build:
    """As `build`, for a source that has been found and names that have been checked."""
    own_folder = llama_cpp or os.environ.get("SLMGATE_LLAMA_CPP")
    writer = FORMATS[format](Toolchain(Path(own_folder).absolute() if own_folder else None), imatrix)
    if not isinstance(source, writer.sources):
        raise UsageError(f"{source_paths(source)[0]} cannot be built into {format}. Build from its checkpoint.")
    _check_output(path, source, writer)
    recipe = Recipe(
        quantization=quantization,
        **source_hashes(source),
        imatrix_sha256=file_sha256(imatrix) if imatrix else None,
        output_type=output_type,
        embedding_type=embedding_type,
        tools=writer.tools(source),
        file_format=format,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    origin, earlier = origin_of(source, path.parent), _intact_build(path)
    if earlier and earlier.recipe == recipe:
        if earlier.origin != origin:
            write_record(earlier := replace(earlier, origin=origin))
        return earlier
    if path.is_dir() and any(path.iterdir()) and not earlier:
        raise UsageError(f"{path}: the folder holds files that `build` did not write. Name another output.")
    with tempfile.TemporaryDirectory(prefix=".slmgate-", dir=path.parent) as scratch:
        writer.write(source, recipe, draft := Path(scratch) / f"draft{writer.suffix}")
        if path.is_dir():
            path.rename(Path(scratch) / "replaced")
        draft.replace(path)
    built = Build(
        path=str(path),
        sha256=content_sha256(path),
        size_bytes=sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])),
        **writer.describe(path),
        recipe=recipe,
        origin=origin,
    )
    write_record(built)
    return built


def _check_output(path: Path, source: Source, writer: Format) -> None:
    holds_source = any(part.resolve().is_relative_to(path.resolve()) for part in source_paths(source))
    if writer.suffix and (path.suffix != writer.suffix or holds_source):
        raise UsageError(f"{path}: the output must end in {writer.suffix}, and may not be the source.")
    if not writer.suffix and (path.is_file() or path.suffix == ".gguf" or holds_source):
        raise UsageError(f"{path}: the output must be a folder, and may not hold the source.")


def _intact_build(path: Path) -> Build | None:
    """The build at `path`, if nothing in it was changed or added."""
    with suppress(DataError):
        earlier = read_record(path)
        has_folders = path.is_dir() and any(entry.is_dir() for entry in path.iterdir())
        if earlier and not has_folders and earlier.sha256 == content_sha256(path):
            return earlier
    return None
