"""A model's files, on disk or on the Hugging Face Hub, and a checkpoint among them, read without loading it."""

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.errors import ConfigError, DataError
from slmgate.files.digests import (
    MODEL_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    file_sha256,
    folder_sha256,
    gguf_parts,
    matching,
    remembered,
    weights_sha256,
)
from slmgate.files.text import read_text
from slmgate.progress import log
from slmgate.settings import Place

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
PROCESSOR_FILES = ("*processor_config.json",)
# Templates, and what vLLM and converters read beside config.json.
_CONFIGS = ("*.jinja", "chat_template.json", *PROCESSOR_FILES, "*quant*_config.json")


def locate(source: str, place: Place, revision: str | None = None) -> Path:
    """A checkpoint's folder or a GGUF file. On the Hub they are `OWNER/NAME` and `OWNER/NAME/FILE.gguf`."""
    path = place.path(source)
    if path.exists():
        return path
    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id or hub_id[1].endswith(".gguf") or place.path(source.partition("/")[0]).exists():
        raise DataError(f"{path}: no such file or folder.")
    repository, file = hub_id.groups()
    if file:
        return _download(repository, revision, [part.as_posix() for part in gguf_parts(Path(file))], source) / file
    small_files = [pattern for pattern in (*MODEL_FILES, *TOKENIZER_FILES, *_CONFIGS) if pattern not in WEIGHT_FILES]
    folder = _download(repository, revision, [*small_files, "*model*.safetensors"], source)
    if not matching(folder, WEIGHT_FILES):
        _download(repository, revision, ["pytorch_model*.bin", "adapter_model.bin"], source)
    return folder


def _download(repository: str, revision: str | None, patterns: Sequence[str], source: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE"):  # The Hub's client reads only OpenSSL's variables.
        os.environ.setdefault("SSL_CERT_DIR" if Path(bundle).is_dir() else "SSL_CERT_FILE", bundle)
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars  # type: ignore[attr-defined]

    is_file = source != repository
    first_files = patterns[:1] if is_file else ("config.json", "adapter_config.json")
    disable_progress_bars()
    if not any(isinstance(try_to_load_from_cache(repository, file, revision=revision), str) for file in first_files):
        log.info("Fetching %s from the Hugging Face Hub.", source)
        if sys.stderr.isatty():
            enable_progress_bars()
    try:
        # A pattern's star matches a slash too. In subfolders only `.jinja` is wanted, which ends in "ja".
        ignored = None if is_file else ["*/*[!a]", "*/*[!j]a"]
        commit = _commit(repository, revision, first_files)
        return Path(snapshot_download(repository, revision=commit, allow_patterns=[*patterns], ignore_patterns=ignored))
    except Exception as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise DataError(
                f"{source} is a gated model. Accept its licence on its page of the Hugging Face Hub. Then log in "
                "with `hf auth login`, or set HF_TOKEN to a token of the same account."
            ) from None
        cause = str(error).strip().splitlines()[0]
        raise DataError(
            f"{source}: no such file or folder, and it cannot be downloaded from the Hub: {cause}"
        ) from None


def _commit(repository: str, revision: str | None, files: Sequence[str]) -> str | None:
    """As in `from_pretrained`, a file says which commit is meant. A mirror's index can name one that it lacks."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in files:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository, file, revision=revision)).parents[file.count("/")].name
    return revision


class Checkpoint(Struct, frozen=True):
    base: Path
    adapter: Path | None = None

    @property
    def tokenizer(self) -> Path:
        """Training may have added tokens or a template, so an adapter's own tokenizer takes priority."""
        return self.adapter if self.adapter and matching(self.adapter, TOKENIZER_FILES) else self.base

    @property
    def processor(self) -> Path | None:
        """The folder that says how images are prepared, if the model has an image encoder."""
        folders = (self.adapter, self.base) if "vision_config" in self.config else ()
        return next((folder for folder in folders if folder and matching(folder, PROCESSOR_FILES)), None)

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
    def chat_templates(self) -> dict[str, str]:
        """By name, such as `default` and `tool_use`."""
        return (_chat_templates(self.adapter) if self.adapter else {}) or _chat_templates(self.base)

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def repetition_penalty(self) -> float | None:
        file = self.base / "generation_config.json"
        return (read_json(file) if file.exists() else self.config).get("repetition_penalty")

    @property
    def added_bos(self) -> str | None:
        """The token that the tokenizer puts before a plain text, as far as its files tell."""
        file, rules = self.tokenizer / "tokenizer_config.json", self.tokenizer / "tokenizer.json"
        config = read_json(file) if file.exists() else {}
        bos = config.get("bos_token")
        if config.get("add_bos_token") or (_starts_with_special_token(rules) if rules.exists() else bos):
            return bos.get("content") if isinstance(bos, dict) else bos or "<s>"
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


def _chat_templates(folder: Path) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").exists():
        return {other.stem: read_text(other) for other in matching(folder, [NAMED_TEMPLATES])} | {
            "default": read_text(file)
        }
    for name in ("tokenizer_config.json", "chat_template.json"):  # An image model's processor saves the second.
        if (folder / name).exists() and (own := read_json(folder / name).get("chat_template")):
            return {"default": own} if isinstance(own, str) else {entry["name"]: entry["template"] for entry in own}
    return {}


def _starts_with_special_token(tokenizer_json: Path) -> bool:
    def read() -> bool:
        last_step = read_json(tokenizer_json).get("post_processor") or {}
        return any(
            "SpecialToken" in step["single"][0] for step in last_step.get("processors", [last_step]) if "single" in step
        )

    return remembered(["starts with a special token", file_sha256(tokenizer_json)], bool, read)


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
