"""A checkpoint to one ONNX graph with a cache, with the input names that Optimum uses.

It uses torch's tracing exporter, which takes seconds where the one behind `torch.export` takes many minutes.
Tracing freezes every Python branch, so each export is compared with the checkpoint before it is kept.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from transformers import DynamicCache

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.torch_model import load_merged
from slmgate.backends.onnx import OnnxEngine, OnnxModel, open_session
from slmgate.errors import UsageError

_OPSET = 18
_PROBE_STEPS = (19, 1, 4)
_TOLERANCE = 1e-3  # A share of the largest logit.


class _WithFlatCache(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        output = self.model(
            input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
        )
        return output.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


@torch.no_grad()  # type: ignore[untyped-decorator]
def export(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes model.onnx with its weights, the configs and the tokenizer into `folder`."""
    model, tokenizer = load_merged(checkpoint)
    if unfit := _why_not_traceable(model.config):
        raise UsageError(f"{checkpoint.base}: slmgate cannot export it to ONNX, because {unfit}.")
    model.set_attn_implementation("eager")
    for part in (tokenizer, model.config, model.generation_config):
        part.save_pretrained(folder)
    graph = folder / "model.onnx"
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _trace(model, traced := Path(scratch) / graph.name)
        onnx.save(onnx.load(traced), graph, save_as_external_data=True, location="model.onnx.data")
    _check(model, OnnxEngine(OnnxModel(graph, folder, folder), open_session(graph, "CPUExecutionProvider", "none", 0)))


def _why_not_traceable(config: Any) -> str | None:
    """A short probe would not show the first two faults."""
    text = config.get_text_config()
    if any(kind in str(getattr(text, "rope_parameters", "")) for kind in ("'longrope'", "'dynamic'")):
        return "its position embedding changes with the length of the text"
    if any(getattr(text, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts")):
        return "it is a mixture of experts"
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if set(getattr(text, "layer_types", None) or ()) - {"attention", "full_attention", "sliding_attention"}:
        return "some of its layers are not attention layers"
    return None


def _trace(model: Any, path: Path) -> None:
    cache = DynamicCache()
    model(input_ids=torch.tensor([[3, 4]]), past_key_values=cache, use_cache=True)
    past = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    parts = [f"{layer}.{kind}" for layer in range(len(cache.layers)) for kind in ("key", "value")]
    inputs = {"input_ids": {1: "sequence"}, "attention_mask": {1: "total"}, "position_ids": {1: "sequence"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "sequence"}} | {f"present.{part}": {2: "total"} for part in parts}
    torch.onnx.export(
        _WithFlatCache(model).eval(),
        (torch.tensor([[5, 6, 7]]), torch.ones(1, 5, dtype=torch.long), torch.tensor([[2, 3, 4]]), *past),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=inputs | outputs,
        opset_version=_OPSET,
        dynamo=False,
    )


def _check(model: Any, engine: OnnxEngine) -> None:
    tokens = np.random.default_rng(0).integers(model.get_input_embeddings().num_embeddings, size=sum(_PROBE_STEPS))
    expected = model(input_ids=torch.tensor(tokens[None])).logits[0].numpy()
    cache, past = None, 0
    for step in _PROBE_STEPS:
        logits, cache = engine.forward(tokens[past : past + step].tolist(), cache, past, step)
        error = float(np.abs(logits - expected[past : past + step]).max())
        if not error <= _TOLERANCE * np.abs(expected).max():
            raise UsageError(f"The ONNX export is not kept: its logits differ from the checkpoint's by {error:.3g}.")
        past += step
