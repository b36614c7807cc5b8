"""Finds a model's files: on disk, or else on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from slmgate.errors import DataError
from slmgate.files.digests import MODEL_FILES, TOKENIZER_FILES, WEIGHT_FILES, gguf_parts, matching
from slmgate.progress import log
from slmgate.settings import Place

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?")
# Templates, and what vLLM and converters read beside config.json.
_CONFIGS = ("*.jinja", "chat_template.json", "*processor_config.json", "*quant*_config.json")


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
    if try_to_load_from_cache(repository, patterns[0] if is_file else "config.json", revision=revision):
        disable_progress_bars()
    else:
        log.info("Fetching %s from the Hugging Face Hub.", source)
        enable_progress_bars()
    try:
        ignored = None if is_file else ["*/*"]
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=[*patterns], ignore_patterns=ignored)
        )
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
