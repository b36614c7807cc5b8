"""Loads a checkpoint into torch, to run it or to build from it."""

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
    checkpoint: Checkpoint, *, dtype: str, trust_remote_code: bool, keep_base: bool = False, sees: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer. An adapter is merged, unless that would round it to a quantized base's steps.

    Args:
        checkpoint: The folders of the base and the adapter.
        dtype: The name of a torch dtype.
        trust_remote_code: Whether the checkpoint's own code may run.
        keep_base: Whether to keep an untouched copy of the base for the next call, if the memory can be spared.
        sees: Whether to load its image encoder too.
    """
    model, tokenizer = _load(
        checkpoint, dtype=dtype, trust_remote_code=trust_remote_code, keep_base=keep_base, sees=sees
    )
    if checkpoint.adapter:
        tuned = _with_adapter(model, tokenizer, checkpoint)
        model = tuned if getattr(model, "is_quantized", False) else tuned.merge_and_unload()
    return model.eval(), tokenizer


def load_merged(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The model as plain float32 layers, and its tokenizer. In fewer bits, the sum would round a small adapter away."""
    model, tokenizer = _load(checkpoint, dtype="float32", trust_remote_code=False, keep_base=False)
    if getattr(model, "is_quantized", False):
        try:
            model = model.dequantize()
        except NotImplementedError:
            raise DataError(
                f"{checkpoint.base}: its weights are quantized in a way that cannot be undone. "
                "Build from the unquantized checkpoint, or name that as the adapter's base."
            ) from None
    if checkpoint.adapter:
        model = _with_adapter(model, tokenizer, checkpoint).merge_and_unload()
    tokenizer.chat_template = (
        checkpoint.chat_templates if len(checkpoint.chat_templates) > 1 else checkpoint.chat_template
    )
    return model.eval(), tokenizer


def _load(
    checkpoint: Checkpoint, *, dtype: str, trust_remote_code: bool, keep_base: bool, sees: bool = False
) -> tuple[Any, Any]:
    options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    with explained(checkpoint):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer, **options)
        config = transformers.AutoConfig.from_pretrained(checkpoint.base, **options)
        kind = transformers.AutoModelForImageTextToText if sees else _model_class(config, checkpoint)
    key = (weights_sha256(checkpoint.base) if keep_base or _kept_bases else None, kind, dtype)
    model = _kept_bases.pop(key, None)
    _kept_bases.clear()
    if model is None:
        model = _load_base(checkpoint, kind, dtype=dtype, **options)
    can_copy = keep_base and not getattr(model, "is_quantized", False)
    if can_copy and 3 * model.get_memory_footprint() < psutil.virtual_memory().available:
        # Taking an adapter out again would leave rounding errors, and some adapters overwrite tensors of the base.
        _kept_bases[key], model = model, copy.deepcopy(model)
    return model, tokenizer


def _load_base(checkpoint: Checkpoint, kind: Any, **options: Any) -> Any:
    with explained(checkpoint):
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
def explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it includes custom code. If you trust that code, set `trust_remote_code: true`."
        raise DataError(f"{checkpoint.base}: transformers cannot load it: {cause}") from None


def _with_adapter(model: Any, tokenizer: Any, checkpoint: Checkpoint) -> Any:
    from peft import PeftModel

    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    try:
        with warnings.catch_warnings():
            # PEFT only warns when an adapter's tensors do not match, and the base model would then be tested instead.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(model, str(checkpoint.adapter))
    except (Warning, ValueError, RuntimeError) as error:
        raise DataError(f"{checkpoint.adapter}: the adapter does not fit {checkpoint.base}: {error!s:.300}") from None
