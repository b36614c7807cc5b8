"""A transformers model as an engine."""

import inspect
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import transformers

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded import shared_attention
from slmgate.backends.embedded.checkpoint_vocabulary import CheckpointVocabulary
from slmgate.backends.embedded.engine import Engine, Feed, Logits, common_length
from slmgate.backends.embedded.loaded import Loaded
from slmgate.backends.embedded.packed_linear import pack_linear_layers
from slmgate.backends.embedded.torch_model import load_checkpoint
from slmgate.records import Identity


def load(checkpoint: Checkpoint, identity: Identity) -> Loaded:
    settings, started = identity.settings, time.perf_counter()
    torch.set_num_threads(settings["threads"])
    torch.set_grad_enabled(False)
    model, tokenizer = load_checkpoint(
        checkpoint, dtype=settings["dtype"], trust_remote_code=settings["trust_remote_code"]
    )
    packs = shared_attention.supports(model.config) and type(model).__module__.startswith("transformers.")
    kind = PackedEngine if packs else SeparateEngine
    engine: Engine = kind(model.to(settings["device"]), tokenizer, settings["batch_tokens"])
    return Loaded(engine, identity, time.perf_counter() - started)


class _TorchEngine(CheckpointVocabulary):
    def __init__(self, model: Any, tokenizer: Any, step_tokens: int) -> None:
        super().__init__(tokenizer, model.generation_config.eos_token_id)
        self._model = model
        self._step_tokens = step_tokens
        self._prefix: list[int] = []

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def grammar_tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        size = max(len(self._tokenizer), self._model.get_output_embeddings().out_features)
        return from_tokenizer(self._tokenizer, size, sorted(self.stop_tokens))

    def _row(self, values: Sequence[int]) -> Any:
        return torch.tensor([values], dtype=torch.long, device=self._model.device)


class PackedEngine(_TorchEngine):
    """All sequences in one forward pass."""

    def __init__(self, model: Any, tokenizer: Any, step_tokens: int) -> None:
        super().__init__(model, tokenizer, step_tokens)
        self._cache = shared_attention.SharedCache()
        transformers.AttentionInterface.register(shared_attention.NAME, self._cache.attend)
        model.set_attn_implementation(shared_attention.NAME)
        pack_linear_layers(model)

    def reserve(self, slots: int, tokens_each: int) -> None:
        self._cache.reserve(slots, tokens_each)

    def hold(self, prefix: list[int]) -> int:
        kept = self._cache.prefix_length = common_length(self._prefix, prefix)
        self._cache.plan(None, self._model.device)
        for start in range(kept, len(prefix), self._step_tokens):
            tokens = prefix[start : start + self._step_tokens]
            self._forward(tokens, range(start, start + len(tokens)), [])
            self._cache.prefix_length += len(tokens)
        self._prefix = prefix
        return kept

    def step(self, feeds: Sequence[Feed]) -> Logits:
        packed = sorted(feeds, key=lambda feed: len(feed.tokens) > 1)
        ends = dict(zip((feed.slot for feed in packed), accumulate(len(feed.tokens) for feed in packed), strict=True))
        self._cache.plan(packed, self._model.device)
        return self._forward(
            [token for feed in packed for token in feed.tokens],
            [len(self._prefix) + feed.past + offset for feed in packed for offset in range(len(feed.tokens))],
            [column for feed in feeds for column in range(ends[feed.slot] - feed.outputs, ends[feed.slot])],
        )

    def _forward(self, tokens: Sequence[int], positions: Sequence[int], wanted: Sequence[int]) -> Logits:
        result = self._model(
            self._row(tokens), position_ids=self._row(positions), logits_to_keep=self._row(wanted)[0], use_cache=False
        )
        logits: Logits = result.logits[0].float().cpu().numpy()
        return logits


class SeparateEngine(_TorchEngine):
    """Any other architecture: one sequence to a forward pass, each with the model's own cache."""

    def __init__(self, model: Any, tokenizer: Any, step_tokens: int) -> None:
        super().__init__(model, tokenizer, step_tokens)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(name for name in ("cache", "cache_params", "past_key_values") if name in parameters)
        self._trims_logits = "logits_to_keep" in parameters
        self._caches: dict[int, Any] = {}
        self._tokens: dict[int, list[int]] = {}

    def reserve(self, slots: int, tokens_each: int) -> None:
        self._caches.clear()

    def hold(self, prefix: list[int]) -> int:
        self._prefix = prefix
        return 0

    def step(self, feeds: Sequence[Feed]) -> Logits:
        rows = [row for feed in feeds if (row := self._feed(feed)) is not None]
        return torch.cat(rows).float().cpu().numpy() if rows else np.empty((0, 0), np.float32)

    def _feed(self, feed: Feed) -> Any:
        """A recurrent cache takes only one token at a time, so a prompt waits until it is whole."""
        tokens = self._tokens[feed.slot] = (self._tokens[feed.slot] if feed.past else self._prefix) + feed.tokens
        cache = self._caches.pop(feed.slot, None)
        if not feed.outputs:
            return None
        goes_on = cache is not None and feed.past and len(feed.tokens) == 1
        options: dict[str, Any] = {"logits_to_keep": feed.outputs} if self._trims_logits else {}
        options[self._cache_name] = cache if goes_on else None
        result = self._model(self._row(feed.tokens if goes_on else tokens), use_cache=True, **options)
        self._caches[feed.slot] = getattr(result, self._cache_name)
        return result.logits[0, -feed.outputs :]
