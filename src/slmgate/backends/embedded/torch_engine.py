"""Chooses the fastest way to run a transformers model that gives its own outputs, and prepares the model for it."""

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.decoder import Decoder, Generating, Loaded
from slmgate.backends.embedded.engine import BATCH_CACHE_TOKENS, Engine, Feed
from slmgate.backends.embedded.packed import ATTENTION, PackedEngine, attend, can_pack
from slmgate.backends.embedded.padded import PaddedEngine, ways_to_reuse
from slmgate.backends.embedded.prompter import ModelVocabulary, Prompted
from slmgate.backends.embedded.scheduler import AnyFeeding, Feeding
from slmgate.backends.embedded.torch_model import load_checkpoint
from slmgate.records import Decoding, Identity, Request

# The task sets these, whatever the checkpoint's generation config says.
_ONE_GREEDY_ANSWER = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
# These make `generate` decode as the other engines do.
_NO_PENALTIES = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
_LOGIT_ROWS = 256
# Shares of the logits' spread. Rounding in bfloat16 reaches 0.05, and a wrong attention gives over 0.5.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.15

_TYPICAL_ROWS = 64


def load(checkpoint: Checkpoint, identity: Identity, keep_base: bool = False) -> Decoder:
    """Loads a checkpoint in a worker. With `keep_base`, its base stays in memory for the next adapter."""
    started = time.perf_counter()
    return prepare(*load_model(checkpoint, identity, keep_base=keep_base), identity, started=started)


def load_model(checkpoint: Checkpoint, identity: Identity, **options: bool) -> tuple[Any, Any]:
    """The model on its device, and its tokenizer. The `options` are those of `load_checkpoint`."""
    settings = identity.settings
    torch.set_num_threads(settings["threads"])
    torch.set_grad_enabled(False)
    model, tokenizer = load_checkpoint(
        checkpoint, dtype=settings["dtype"], trust_remote_code=settings["trust_remote_code"], **options
    )
    return model.to(settings["device"]), tokenizer


def prepare(
    model: Any, tokenizer: Any, identity: Identity, *, started: float, undo: ExitStack | None = None
) -> Decoder:
    """Puts the model on the fastest path that gives its own outputs.

    Args:
        model: A transformers or PEFT model in evaluation mode.
        tokenizer: Its tokenizer.
        identity: The settings and the chat template.
        started: When loading began, by `time.perf_counter`.
        undo: Collects what restores the model. Without it, the model is ours and its weights may be freed.
    """
    # A layer with an adapter, or of an unknown model, may read the weights of the layers inside it.
    keeps_weights, undo = undo is not None or hasattr(model, "get_base_model"), undo or ExitStack()
    # cuDNN's attention builds a graph for each shape, and nearly every step has a new one.
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    if identity.settings.get("engine") == "generate" or model.config.is_encoder_decoder or _needs_peft_forward(model):
        return OwnGenerate(model, tokenizer, identity, time.perf_counter() - started)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    _without_autocast(model, undo)
    rope_type, rope_limit = _length_dependent_rope(model.config.get_text_config(), identity.settings["context"])
    probe = _Probe(model, tokenizer)

    def loaded(engine: Engine, method: str, *, keep_weights: bool) -> Loaded:
        undo.callback(pack_linear_layers(model, keep_weights=keep_weights))
        return Loaded(engine, identity, time.perf_counter() - started, method, torch.OutOfMemoryError)

    if can_pack(model) and rope_type != "dynamic":
        with ExitStack() as attempt:
            decoder = model.get_decoder()
            attempt.callback(decoder.set_attn_implementation, decoder.config._attn_implementation)
            transformers.AttentionInterface.register(ATTENTION, attend)
            decoder.set_attn_implementation(ATTENTION)
            if probe.agrees_with(packed := PackedEngine(model, tokenizer, rope_limit)):
                undo.push(attempt.pop_all())
                return loaded(packed, "in packed batches with shared prefixes", keep_weights=keeps_weights)
    if rope_type is None:
        for reuse in ways_to_reuse(model):
            if probe.agrees_with(padded := PaddedEngine(model, tokenizer, reuse)):
                method = "in padded batches with copied prefixes" if reuse == "whole" else "in padded batches"
                return loaded(padded, method, keep_weights=True)
    return OwnGenerate(model, tokenizer, identity, time.perf_counter() - started)


class _Probe:
    """Two short texts with a common start, and the logits that a plain forward pass gives for their last two tokens.

    Some models' caches cannot be copied or joined, and a library such as Unsloth replaces `forward` with one that
    ignores our attention. Neither need raise an error.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        text = "One two three four five six seven eight nine ten eleven twelve."
        self._long = tokenizer.encode(text, add_special_tokens=False)[:12]
        self._short = [*self._long[:4], *self._long[:-4:-1]]
        # A GPU may multiply float32 in fewer bits, and quantized layers do.
        is_exact = (
            model.dtype == torch.float32 and model.device.type == "cpu" and not getattr(model, "is_quantized", False)
        )
        self._tolerance = _EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
        with torch.no_grad():
            texts = (torch.tensor([tokens], device=model.device) for tokens in (self._long, self._short))
            rows = [model(tokens, use_cache=False).logits[0, -2:] for tokens in texts]
        self._expected = torch.stack(rows, dim=1).float().cpu().numpy()

    def agrees_with(self, engine: Engine) -> bool:
        long, short, expected = self._long, self._short, self._expected
        try:
            engine.step([Feed(0, long[:4], 0, 0)])
            if engine.reuse == "none":
                engine.step([Feed(1, short[:4], 0, 0)])
            else:
                engine.fork(0, 1, 4)
            engine.step([Feed(0, long[4:-3], 4, 0)])
            first = engine.step([Feed(0, long[-3:-1], len(long) - 3, 1), Feed(1, short[4:6], 4, 1)])
            second = engine.step([Feed(0, long[-1:], len(long) - 1, 1), Feed(1, short[6:], 6, 1)])
            error = np.linalg.norm(np.stack([first, second]) - expected)
        except Exception:  # A model's own code can fail in any way on a call that it did not expect.
            return False
        finally:
            engine.reset(1, 0)
        return bool(error < self._tolerance * np.linalg.norm(expected - expected.mean()))


def _length_dependent_rope(config: Any, context: int) -> tuple[str | None, int | None]:
    """The type of rotary embedding and the length above which it changes, if that is within the context."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(nested for nested in parameters.values() if isinstance(nested, dict))):
        if rope.get("rope_type") == "longrope" and context > rope["original_max_position_embeddings"]:
            return "longrope", rope["original_max_position_embeddings"]
        if rope.get("rope_type") == "dynamic" and context > config.max_position_embeddings:
            return "dynamic", config.max_position_embeddings
    return None, None


@contextmanager
def borrowed(model: Any, tokenizer: Any, identity: Identity) -> Iterator[Decoder]:
    """Gives an object with `generate`, `likelihoods` and `render`. Do not train or call the model inside the block.

    Afterwards the weights, gradients, training mode, attention implementation and torch's random state are as before.

    Args:
        model: A transformers or PEFT model. An adapter is run as it is, without merging.
        tokenizer: Its tokenizer.
        identity: Holds the chat template, and the settings.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(identity.settings["threads"])
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False  # `eval` would run the overrides by which some layers merge their weights.
        yield prepare(model, tokenizer, identity, started=time.perf_counter(), undo=undo)


def _needs_peft_forward(model: Any) -> bool:
    """Most adapters live in the model's layers. These kinds are applied by PEFT's wrapper, which must then run."""
    config = getattr(model, "active_peft_config", None)
    return bool(config and (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)))


def _without_autocast(model: Any, undo: ExitStack) -> None:
    """Mixed-precision training wraps `forward`. The saved checkpoint would run without that wrapper."""
    if original := vars(model).get("_original_forward"):
        undo.callback(setattr, model, "forward", model.forward)
        model.forward = original


class OwnGenerate(Decoder):
    """Sampling, grammars and stops are slmgate's. With `engine: generate`, all of the generation config applies."""

    def __init__(self, model: Any, tokenizer: Any, identity: Identity, load_seconds: float) -> None:
        super().__init__(ModelVocabulary(model, tokenizer), identity, load_seconds)
        self._model = model
        self._is_seq2seq: bool = model.config.is_encoder_decoder
        self._padding: int = tokenizer.pad_token_id or 0
        # An encoder's input ends in the tokenizer's end token.
        adds_eos = self._is_seq2seq and tokenizer.encode("a")[-1] == tokenizer.eos_token_id
        self._suffix: list[int] = [tokenizer.eos_token_id] if adds_eos else []

    def method(self) -> str:
        return "through its own `generate`, " + ("in batches" if self._is_seq2seq else "one sequence at a time")

    def _room(self, request: Request, prompt_tokens: int) -> int:
        if not self._is_seq2seq:
            return super()._room(request, prompt_tokens)
        fits = prompt_tokens + len(self._suffix) <= self._context
        return min(request.decoding.max_tokens, self._context) if fits else 0

    def _run(self, works: Sequence[AnyFeeding], concurrency: int, *, cold: bool = False) -> Iterator[AnyFeeding]:
        waiting = sorted(works, key=lambda work: len(work.tokens))
        while waiting:
            size = min(concurrency, BATCH_CACHE_TOKENS // len(waiting[-1].tokens) or 1) if self._is_seq2seq else 1
            batch, waiting = waiting[-size:], waiting[:-size]
            with torch.no_grad():
                if answers := [work for work in batch if isinstance(work, Generating)]:
                    self._generate(answers)
                else:
                    for work in batch:
                        self._score(work)
            yield from batch

    def _generate(self, works: Sequence[Generating]) -> None:
        def choose(_: Any, scores: Any) -> Any:
            """Leaves only the token that the request's own sampler picks."""
            chosen = torch.full_like(scores, -torch.inf)
            for row, work in enumerate(works):
                if not work.completion.finish_reason:
                    work.completion.extend(scores[row].float().cpu().numpy())
                    work.first_token_at = work.first_token_at or time.perf_counter()
                chosen[row, work.completion.tokens[-1] if work.completion.tokens else self._padding] = 0
            return chosen

        def finished(tokens: Any, *_: Any, **__: Any) -> Any:
            return torch.tensor([bool(work.completion.finish_reason) for work in works], device=tokens.device)

        for work in works:
            work.started = time.perf_counter()
        self._model.generate(
            **self._inputs([work.tokens for work in works]),
            max_new_tokens=max(work.completion.room for work in works),
            logits_processor=[choose],
            stopping_criteria=[finished],
            pad_token_id=self._padding,
            use_cache=True,
            **self._options(works[0].completion.decoding),
        )

    def _options(self, decoding: Decoding) -> dict[str, Any]:
        if self.identity.settings.get("engine") != "generate":
            return _ONE_GREEDY_ANSWER | _NO_PENALTIES
        return _ONE_GREEDY_ANSWER | ({"repetition_penalty": 1.0} if decoding.repetition_penalty else {})

    def _generating(self, job: Prompted, *, skips_forced: bool) -> Generating:
        work = super()._generating(job, skips_forced=skips_forced)
        if self._is_seq2seq:
            work.completion.penalized_prompt = []  # The decoder has not seen it.
        return work

    def _score(self, work: Feeding) -> None:
        if self._is_seq2seq:
            start = self._model.generation_config.decoder_start_token_id
            answer = torch.tensor([[start, *work.tokens[work.first_output + 1 :]]], device=self._model.device)
            inputs = self._inputs([work.tokens[: work.first_output + 1]]) | {"decoder_input_ids": answer}
        else:
            inputs = self._inputs([work.tokens])
        logits = self._model(**inputs, use_cache=False).logits[0, work.first_output - len(work.tokens) :]
        for row in range(0, len(logits), _LOGIT_ROWS):
            work.read(logits[row : row + _LOGIT_ROWS].float().cpu().numpy(), work.first_output + row)

    def _inputs(self, prompts: Sequence[list[int]]) -> dict[str, Any]:
        """Pads on the right, which suits an encoder. A decoder-only model gets one prompt at a time."""
        rows = [torch.tensor([*prompt, *self._suffix], device=self._model.device) for prompt in prompts]
        return {
            "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._padding),
            "attention_mask": torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
        }


def pack_linear_layers(model: Any, *, keep_weights: bool) -> Callable[[], None]:
    """Packs the layers where this torch has a working kernel for the model's device and dtype.

    Args:
        model: The model, which is changed in place.
        keep_weights: Whether each layer's `weight` must stay readable. That takes twice the memory, so the model
            is left as it is if the machine cannot spare that.

    Returns:
        A function that undoes the packing, provided that the weights were kept.
    """
    layers = [layer for layer in model.modules() if _is_plain(layer, model.dtype)]
    lacks_memory = keep_weights and 2 * sum(layer.weight.nbytes for layer in layers) > psutil.virtual_memory().available
    if lacks_memory or not _kernel_works(model.dtype):
        layers = []
    for layer in layers:
        layer.forward = _packed_forward(layer)
        if not keep_weights:
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))

    def undo() -> None:
        for layer in layers:
            del layer.forward

    return undo


def _is_plain(layer: Any, dtype: Any) -> bool:
    return (
        type(layer) is torch.nn.Linear
        and type(layer.weight) is torch.nn.Parameter
        and (layer.weight.device.type, layer.weight.dtype) == ("cpu", dtype)
        and "forward" not in vars(layer)
    )


def _kernel_works(dtype: Any) -> bool:
    """The calls are private to torch, so they are tried on a small layer before any model relies on them."""
    if platform.machine().lower() not in ("x86_64", "amd64") or dtype not in (torch.float32, torch.bfloat16):
        return False
    try:
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        layer = torch.nn.Linear(8, 4, dtype=dtype, device="meta")
        layer.weight = torch.nn.Parameter(torch.arange(32, dtype=dtype).view(4, 8))
        layer.bias = torch.nn.Parameter(torch.ones(4, dtype=dtype))
        with torch.no_grad():
            return bool(torch.equal(_packed_forward(layer)(rows := torch.eye(8, dtype=dtype)), layer(rows)))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed_forward(layer: Any) -> Callable[[Any], Any]:
    weight, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS), layer.bias
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
