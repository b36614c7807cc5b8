"""Chooses how a transformers model is run, and prepares the model for that."""

import time
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded import shared_attention
from slmgate.backends.embedded.cached_engine import faithful_engine
from slmgate.backends.embedded.loaded import Decoder, Loaded
from slmgate.backends.embedded.own_generate import OwnGenerate
from slmgate.backends.embedded.packed_engine import PackedEngine, can_pack
from slmgate.backends.embedded.packed_linear import pack_linear_layers
from slmgate.backends.embedded.torch_model import load_checkpoint
from slmgate.records import Identity


def load(checkpoint: Checkpoint, identity: Identity, keep_base: bool = False) -> Decoder:
    """Loads a checkpoint in a worker. With `keep_base`, its base stays in memory for the next adapter."""
    settings, started = identity.settings, time.perf_counter()
    torch.set_num_threads(settings["threads"])
    torch.set_grad_enabled(False)
    model, tokenizer = load_checkpoint(
        checkpoint, dtype=settings["dtype"], trust_remote_code=settings["trust_remote_code"], keep_base=keep_base
    )
    return prepare(model.to(settings["device"]), tokenizer, identity, started=started)


def prepare(
    model: Any, tokenizer: Any, identity: Identity, *, started: float, undo: ExitStack | None = None
) -> Decoder:
    """Puts the model on the fastest path that gives its own outputs.

    Args:
        model: A transformers model in evaluation mode.
        tokenizer: Its tokenizer.
        identity: The settings and the chat template.
        started: When loading began, by `time.perf_counter`.
        undo: Collects what restores the model. Without it, the model is ours and its weights may be freed.
    """
    rope_type, rope_limit = _length_dependent_rope(model.config.get_text_config(), identity.settings["context"])
    owned, undo = undo is None, undo or ExitStack()
    if identity.settings.get("engine") != "generate" and not model.config.is_encoder_decoder:
        if can_pack(model) and rope_type != "dynamic":
            decoder = model.get_decoder()
            undo.callback(decoder.set_attn_implementation, decoder.config._attn_implementation)
            transformers.AttentionInterface.register(shared_attention.NAME, shared_attention.attend)
            decoder.set_attn_implementation(shared_attention.NAME)
            undo.callback(pack_linear_layers(model, keep_weights=not owned))
            packed = PackedEngine(model, tokenizer, rope_limit)
            return Loaded(packed, identity, time.perf_counter() - started, "in packed batches with shared prefixes")
        if rope_type is None and (cached := faithful_engine(model, tokenizer)):
            undo.callback(pack_linear_layers(model, keep_weights=True))  # An unknown model may read its weights.
            method = "in padded batches" + (" with copied prefixes" if cached.reuse == "whole" else "")
            return Loaded(cached, identity, time.perf_counter() - started, method)
    return OwnGenerate(model, tokenizer, identity, time.perf_counter() - started)


def _length_dependent_rope(config: Any, context: int) -> tuple[str | None, int | None]:
    """The type of rotary embedding and the length above which it changes, if that is within the context."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(nested for nested in parameters.values() if isinstance(nested, dict))):
        if rope.get("rope_type") == "longrope" and context > rope["original_max_position_embeddings"]:
            return "longrope", rope["original_max_position_embeddings"]
        if rope.get("rope_type") == "dynamic" and context > config.max_position_embeddings:
            return "dynamic", config.max_position_embeddings
    return None, None
