"""A built GGUF and what it was made from. The same record lies beside the file, as `FILE.build.json`."""

from msgspec import Struct


class Recipe(Struct, frozen=True, kw_only=True):
    quantization: str
    source_sha256: str
    adapter_sha256: str | None = None
    tokenizer_sha256: str | None = None
    chat_template_sha256: str | None = None
    imatrix_sha256: str | None = None
    output_type: str | None = None
    embedding_type: str | None = None
    tools: dict[str, str]


class Build(Struct, frozen=True, kw_only=True):
    format: int = 1
    path: str
    sha256: str
    size_bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    recipe: Recipe
