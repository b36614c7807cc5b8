"""The fastest engine for transformers: all sequences go through the model as one row, without padding."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch

from slmgate.backends.embedded import shared_attention
from slmgate.backends.embedded.checkpoint_vocabulary import ModelVocabulary
from slmgate.backends.embedded.engine import Capacity, Feed, Logits, Reuse, cache_tokens

# Models in which tokens meet only in plain or sliding-window attention. Each is tested against its own `generate`.
MODEL_TYPES = (
    "gemma3_text",
    "gemma4_text",
    "gpt_oss",
    "granite",
    "granitemoehybrid",
    "llama",
    "ministral3",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}


def can_pack(model: Any) -> bool:
    config = model.config.get_text_config()
    return (
        type(model).__module__.startswith("transformers.")
        and config.model_type in MODEL_TYPES
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and getattr(config, "use_bidirectional_attention", None) not in (True, "all")
    )


class PackedEngine(ModelVocabulary):
    """Drives a model whose attention implementation is `shared_attention.attend`.

    Args:
        model: The model.
        tokenizer: Its tokenizer.
        long_rope_after: The length above which the model switches to other rotary frequencies, if it does.
    """

    reuse: Reuse = "any"

    def __init__(self, model: Any, tokenizer: Any, long_rope_after: int | None) -> None:
        super().__init__(model, tokenizer)
        self._long_rope_after = long_rope_after
        self.reset(1, 0)

    def reset(self, concurrency: int, context: int) -> Capacity:
        self._cache = shared_attention.SharedCache(self._model.device)
        self._tokens: dict[int, list[int]] = {}
        self._long: dict[int, bool] = {}
        return Capacity(concurrency, 2 * concurrency, cache_tokens(context, concurrency), shares_memory=True)

    def fork(self, source: int, target: int, length: int) -> None:
        self._cache.fork(source, target, length)
        self._tokens[target], self._long[target] = self._tokens[source][:length], self._long[source]

    def drop(self, sequence: int) -> None:
        self._cache.drop(sequence)
        self._tokens.pop(sequence, None)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        # The longest position in a row selects the frequencies for all of it, so long and short sequences run apart.
        rows = [self._forward(list(map(self._record, row))) for _, row in groupby(feeds, key=self._is_long)]
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def _is_long(self, feed: Feed) -> bool:
        return self._long_rope_after is not None and feed.past + len(feed.tokens) > self._long_rope_after

    def _record(self, feed: Feed) -> Feed:
        """A sequence whose keys have the other frequencies is computed again from its start, as `generate` does."""
        tokens = self._tokens.setdefault(feed.sequence, [])
        tokens += feed.tokens
        is_stale = feed.past and self._long[feed.sequence] != self._is_long(feed)
        self._long[feed.sequence] = self._is_long(feed)
        if not is_stale:
            return feed
        self._cache.drop(feed.sequence)
        return Feed(feed.sequence, list(tokens), 0, feed.outputs)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        self._cache.plan(feeds)
        ends = accumulate(len(feed.tokens) for feed in feeds)
        tokens, positions, wanted = (
            torch.tensor(values, dtype=torch.long, device=self._model.device)
            for values in (
                [token for feed in feeds for token in feed.tokens],
                [feed.past + offset for feed in feeds for offset in range(len(feed.tokens))],
                [column for feed, end in zip(feeds, ends, strict=True) for column in range(end - feed.outputs, end)],
            )
        )
        cache = {shared_attention.NAME: self._cache}
        result = self._model(
            tokens[None], position_ids=positions[None], logits_to_keep=wanted, use_cache=False, **cache
        )
        logits: Logits = result.logits[0].float().cpu().numpy()
        return logits
