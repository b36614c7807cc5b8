"""transformers, for a runtime that needs only its tokenizers."""

import sys
from pathlib import Path
from typing import Any

from slmgate.errors import DataError


def hide_torch() -> None:
    """For a worker only. transformers imports torch if it can, which would count as the runtime's time and memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        raise DataError(f"{folder}: transformers cannot load the tokenizer: {error!s:.300}") from None
