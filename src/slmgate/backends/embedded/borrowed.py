"""Runs a transformers or PEFT model that the caller has loaded, in this process, and gives it back unchanged."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from slmgate.backends.checkpoint import trained_context
from slmgate.backends.embedded.backend import EmbeddedSettings, common_settings
from slmgate.backends.embedded.loaded import Decoder
from slmgate.backends.embedded.own_generate import OwnGenerate
from slmgate.backends.embedded.torch_engine import prepare
from slmgate.records import Identity


def borrowed_settings(model: Any, **settings: Any) -> dict[str, Any]:
    """The `settings` of an identity for a loaded model.

    Args:
        model: The model.
        settings: Any of `context`, `threads`, `concurrency` and `batch_tokens`.
    """
    chosen = EmbeddedSettings(source="", **{"threads": torch.get_num_threads(), **settings})
    return {
        **common_settings(chosen, trained_context(model.config.to_dict())),
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
    }


@contextmanager
def borrowed(model: Any, tokenizer: Any, identity: Identity) -> Iterator[Decoder]:
    """Gives an object with `generate`, `likelihoods` and `render`. Do not train or call the model inside the block.

    Afterwards the weights, gradients, training mode, attention implementation and torch's random state are as before.

    Args:
        model: A transformers or PEFT model. An adapter is run as it is, without merging.
        tokenizer: Its tokenizer.
        identity: Holds the chat template, and the settings from `borrowed_settings`.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(identity.settings["threads"])
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False  # `eval` would run the overrides by which some layers merge their weights.
        if _needs_peft_forward(model):
            yield OwnGenerate(model, tokenizer, identity, 0)
        else:
            inner = model.get_base_model() if hasattr(model, "get_base_model") else model
            _without_autocast(inner, undo)
            yield prepare(inner, tokenizer, identity, started=time.perf_counter(), undo=undo)


def _needs_peft_forward(model: Any) -> bool:
    """Most adapters live in the model's layers. These kinds are applied by PEFT's wrapper, which must then run."""
    config = getattr(model, "active_peft_config", None)
    return bool(config and (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)))


def _without_autocast(model: Any, undo: ExitStack) -> None:
    """Mixed-precision training wraps `forward`. The saved checkpoint would run without that wrapper."""
    if original := vars(model).get("_original_forward"):
        undo.callback(setattr, model, "forward", model.forward)
        model.forward = original
