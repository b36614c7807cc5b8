"""A checkpoint in the Hugging Face layout, with or without a LoRA adapter, read without loading it."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.backends.hub import locate
from slmgate.errors import ConfigError, DataError
from slmgate.files.digests import TOKENIZER_FILES, WEIGHT_FILES, folder_sha256, matching, weights_sha256
from slmgate.files.text import read_text
from slmgate.settings import Place


class Checkpoint(Struct, frozen=True):
    base: Path
    adapter: Path | None = None

    @property
    def tokenizer(self) -> Path:
        """Training may have added tokens or a template, so an adapter's own tokenizer takes priority."""
        return self.adapter if self.adapter and matching(self.adapter, TOKENIZER_FILES) else self.base

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.base / "config.json")

    @property
    def trained_context(self) -> int | None:
        return trained_context(self.config)

    @property
    def saved_dtype(self) -> str:
        """A model with an image encoder may name its dtype only in `text_config`."""
        configs = (self.config, self.config.get("text_config") or {})
        return next(
            (config[key] for config in configs for key in ("dtype", "torch_dtype") if config.get(key)), "float32"
        )

    @property
    def chat_template(self) -> str | None:
        for folder in filter(None, (self.adapter, self.base)):
            if (file := folder / "chat_template.jinja").exists():
                return read_text(file)
            if (file := folder / "tokenizer_config.json").exists() and (own := read_json(file).get("chat_template")):
                return own if isinstance(own, str) else {t["name"]: t["template"] for t in own}.get("default")
            if (file := folder / "chat_template.json").exists():  # where an image model's processor saves it
                return read_json(file).get("chat_template")
        return None

    @property
    def weight_files(self) -> list[Path]:
        return [file for folder in filter(None, (self.base, self.adapter)) for file in matching(folder, WEIGHT_FILES)]

    def hashes(self) -> dict[str, Any]:
        """The fields that this checkpoint contributes to a model's identity."""
        return {
            "weights_sha256": weights_sha256(self.base),
            "adapter_sha256": weights_sha256(self.adapter) if self.adapter else None,
            "tokenizer_sha256": folder_sha256(self.tokenizer, TOKENIZER_FILES),
        }


def trained_context(config: dict[str, Any]) -> int | None:
    """The context length in a model's config."""
    text = config.get("text_config") or config
    return text.get("max_position_embeddings") or text.get("n_positions")


def find_checkpoint(
    source: str, place: Place, *, base: str | None = None, adapter: str | None = None, revision: str | None = None
) -> Checkpoint:
    folder = locate(source, place, revision)
    if not folder.is_dir():
        raise DataError(f"{folder}: a checkpoint is a folder, and this is a file.")
    if not (folder / "adapter_config.json").exists():
        if base:
            raise ConfigError(f"{place / 'base'}: {source} is not an adapter, so `base` does not apply.")
        return Checkpoint(folder, locate(adapter, place) if adapter else None)
    if adapter and adapter != source:
        raise ConfigError(f"{place / 'adapter'}: {source} is already an adapter.")
    base = base or read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    if not base:
        raise ConfigError(f"{folder}: the adapter does not name its base. Name it with `base:`.")
    return Checkpoint(locate(base, place), folder)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(read_text(path)), dict[str, Any])
    except (ValueError, msgspec.ValidationError) as error:
        raise DataError(f"{path}: not a JSON object: {error}.") from None
