"""Loads a checkpoint into torch, with its adapter merged."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import transformers

from slmgate.backends.checkpoint import Checkpoint
from slmgate.errors import DataError
from slmgate.files.digests import weights_sha256

_kept_bases: dict[tuple[object, ...], Any] = {}


def load_checkpoint(
    checkpoint: Checkpoint, *, dtype: str, trust_remote_code: bool, keep_base: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer.

    Args:
        checkpoint: The folders of the base and the adapter.
        dtype: The name of a torch dtype.
        trust_remote_code: Whether the checkpoint's own code may run.
        keep_base: Whether to keep an untouched copy of the base for the next call, if the memory can be spared.
    """
    options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    with _explained(checkpoint):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer, **options)
        kind = _model_class(transformers.AutoConfig.from_pretrained(checkpoint.base, **options), checkpoint)
    key = (weights_sha256(checkpoint.base) if keep_base or _kept_bases else None, kind, dtype)
    model = _kept_bases.pop(key, None)
    _kept_bases.clear()
    if model is None:
        model = _load_base(checkpoint, kind, dtype=dtype, **options)
    can_copy = keep_base and not getattr(model, "is_quantized", False)
    if can_copy and 3 * model.get_memory_footprint() < psutil.virtual_memory().available:
        # Taking an adapter out again would leave rounding errors, and some adapters overwrite tensors of the base.
        _kept_bases[key], model = model, copy.deepcopy(model)
    return (_merged(model, tokenizer, checkpoint) if checkpoint.adapter else model).eval(), tokenizer


def _load_base(checkpoint: Checkpoint, kind: Any, **options: Any) -> Any:
    with _explained(checkpoint):
        model, report = kind.from_pretrained(checkpoint.base, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise DataError(
            f"{checkpoint.base}: {len(missing)} tensors are missing and would be random. The first is {missing[0]}."
        )
    return model


def _model_class(config: Any, checkpoint: Checkpoint) -> Any:
    """A model with an image encoder is loaded without it, unless its adapter names the layers through the wrapper."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_wrapper and (not has_text_class or any("language_model." in name for name in _adapter_tensors(checkpoint))):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _adapter_tensors(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.adapter is None:
        return []
    from peft import load_peft_weights

    return list(load_peft_weights(str(checkpoint.adapter), device="cpu"))


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it includes custom code. If you trust that code, set `trust_remote_code: true`."
        raise DataError(f"{checkpoint.base}: transformers cannot load it: {cause}") from None


def _merged(model: Any, tokenizer: Any, checkpoint: Checkpoint) -> Any:
    from peft import PeftModel

    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    try:
        with warnings.catch_warnings():
            # PEFT only warns when an adapter's tensors do not match, and the base model would then be tested instead.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(model, str(checkpoint.adapter)).merge_and_unload()
    except (Warning, ValueError, RuntimeError) as error:
        raise DataError(f"{checkpoint.adapter}: the adapter does not fit {checkpoint.base}: {error!s:.300}") from None
