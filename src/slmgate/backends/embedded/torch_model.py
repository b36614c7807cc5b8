"""Loads a checkpoint into torch, with its adapter merged."""

import warnings
from typing import Any

import transformers

from slmgate.backends.checkpoint import Checkpoint
from slmgate.errors import DataError


def load_checkpoint(checkpoint: Checkpoint, *, dtype: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer, **options)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.base, dtype=dtype, output_loading_info=True, **options
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it brings code of its own. If you trust that code, set `trust_remote_code: true`."
        raise DataError(f"{checkpoint.base}: transformers cannot load it: {cause}") from None
    if missing := sorted(report["missing_keys"]):
        raise DataError(
            f"{checkpoint.base}: {len(missing)} tensors are missing and would be random, first {missing[0]}."
        )
    return (_merged(model, tokenizer, checkpoint) if checkpoint.adapter else model).eval(), tokenizer


def _merged(model: Any, tokenizer: Any, checkpoint: Checkpoint) -> Any:
    from peft import PeftModel

    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    try:
        with warnings.catch_warnings():
            # PEFT only warns when an adapter's tensors find no place, and the base would then be tested in its stead.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(model, str(checkpoint.adapter)).merge_and_unload()
    except (Warning, ValueError, RuntimeError) as error:
        raise DataError(f"{checkpoint.adapter}: the adapter does not fit {checkpoint.base}: {error!s:.300}") from None
