"""`build`: makes the file that ships."""

from pathlib import Path

from slmgate.backends.checkpoint import Checkpoint
from slmgate.building.build import build_from
from slmgate.building.convert import write_projector
from slmgate.building.formats import FORMATS, GgufFormat
from slmgate.building.quantize import TENSOR_TYPES, known_type
from slmgate.building.sources import find_source
from slmgate.building.toolchain import find_toolchain
from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.errors import UsageError
from slmgate.results.build import Build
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
    if kind is not GgufFormat and (imatrix or output_type or embedding_type):
        raise UsageError("An importance matrix, an output type and an embedding type are for GGUF only.")
    quantization = known_type(kind.default if quantization == GgufFormat.default else quantization, kind.quantizations)
    source = find_source(*find_model(load_config(config), str(checkpoint))[1:])
    name = Path(checkpoint).absolute().name.removesuffix(".gguf")
    path = Path(output or f"{name}.{quantization}{kind.suffix or f'-{format}'}").absolute()
    built = build_from(
        source,
        path,
        format,
        quantization,
        llama_cpp=llama_cpp,
        imatrix=Path(imatrix).absolute() if imatrix else None,
        output_type=output_type and known_type(output_type, TENSOR_TYPES),
        embedding_type=embedding_type and known_type(embedding_type, TENSOR_TYPES),
    )
    if kind is GgufFormat and isinstance(source, Checkpoint) and source.processor:
        write_projector(source, path, find_toolchain(llama_cpp))
    return built
