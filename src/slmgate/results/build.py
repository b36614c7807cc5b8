"""A built model and what it was made from. The same record lies beside the file or folder, as `NAME.build.json`."""

from msgspec import Struct

from slmgate.results.base import Result


class Recipe(Struct, frozen=True, kw_only=True):
    """Everything that decides a build's content."""

    quantization: str
    source_sha256: str
    adapter_sha256: str | None = None
    tokenizer_sha256: str | None = None
    chat_template_sha256: str | None = None
    imatrix_sha256: str | None = None
    output_type: str | None = None
    embedding_type: str | None = None
    tools: dict[str, str]
    file_format: str = "gguf"


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a build's source was: Hub ids, or paths relative to the folder that holds the build."""

    source: str
    adapter: str | None = None
    revision: str | None = None


class Build(Result, frozen=True, kw_only=True):
    format: int = 1
    path: str
    sha256: str
    size_bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    recipe: Recipe
    origin: Origin | None = None
