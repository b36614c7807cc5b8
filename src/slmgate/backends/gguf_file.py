"""Reads the metadata of a GGUF file."""

from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import Struct

from slmgate.errors import DataError
from slmgate.files.cache import remembered
from slmgate.files.digests import gguf_parts, weights_sha256


class GgufInfo(Struct, frozen=True, kw_only=True):
    """`name` is the quantization that the file claims; `tensor_types` counts what it holds."""

    architecture: str | None
    name: str | None
    tensor_types: dict[str, int]
    parameters: int
    bits_per_weight: float
    context_length: int | None
    chat_template: str | None
    bos_token: int | None
    eos_token: int | None
    built_with: str | None

    @property
    def quantization(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "tensor_types": self.tensor_types,
            "bits_per_weight": self.bits_per_weight,
            "built_with": self.built_with,
        }


BUILT_WITH_KEY = "slmgate.built_with"


def read_gguf(path: Path) -> GgufInfo:
    return remembered(["gguf", 1, weights_sha256(path)], GgufInfo, lambda: _read(path))


def _read(path: Path) -> GgufInfo:
    import gguf

    try:
        readers = [gguf.GGUFReader(part) for part in gguf_parts(path)]
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise DataError(f"{path}: not a complete GGUF file; it may be truncated ({error}).") from None

    def field(key: str) -> Any:
        found = readers[0].get_field(key)
        return found.contents() if found else None

    tensors = [tensor for reader in readers for tensor in reader.tensors]
    if not tensors:
        raise DataError(f"{path}: the GGUF file holds no tensors.")
    parameters = sum(int(tensor.n_elements) for tensor in tensors)
    names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    architecture = field("general.architecture")
    return GgufInfo(
        architecture=architecture,
        name=names.get(field("general.file_type")),
        tensor_types=dict(sorted(Counter(tensor.tensor_type.name for tensor in tensors).items())),
        parameters=parameters,
        bits_per_weight=round(8 * sum(int(tensor.n_bytes) for tensor in tensors) / parameters, 2),
        context_length=field(f"{architecture}.context_length"),
        chat_template=field("tokenizer.chat_template"),
        bos_token=field("tokenizer.ggml.bos_token_id"),
        eos_token=field("tokenizer.ggml.eos_token_id"),
        built_with=field(BUILT_WITH_KEY),
    )
