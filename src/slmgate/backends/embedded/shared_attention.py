"""Attention over many sequences packed into one row, behind a prefix that is stored once.

Every other layer of a plain transformer treats tokens one by one, so the packed row needs no padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from slmgate.backends.embedded.engine import Feed

NAME = "slmgate_shared_prefix"

# Models in which tokens meet only in plain or sliding-window attention. Each is tested against its own forward pass.
MODEL_TYPES = ("gemma3_text", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")


def supports(config: Any) -> bool:
    # These rotary embeddings depend on the longest position in the row, which would let neighbours change an answer.
    rope = str(getattr(config, "rope_parameters", ""))
    return config.model_type in MODEL_TYPES and "dynamic" not in rope and "longrope" not in rope


class SharedCache:
    """Keys and values by layer: [2, heads, tokens, width] of the prefix, [2, slots, heads, tokens, width] after it."""

    def __init__(self) -> None:
        self.prefix_length = 0
        self._prefix: dict[int, Any] = {}
        self._own: dict[int, Any] = {}
        self._shape = (0, 0)
        self._feeds: Sequence[Feed] | None = None

    def reserve(self, slots: int, tokens_each: int) -> None:
        self._shape = (slots, tokens_each)
        self._own.clear()

    def plan(self, feeds: Sequence[Feed] | None, device: Any) -> None:
        """Says what the next row holds: these feeds, single tokens first, or with None more of the prefix."""
        self._feeds = feeds
        singles = [feed for feed in feeds or () if len(feed.tokens) == 1]
        self._singles = len(singles)
        if singles:
            self._slots = torch.tensor([feed.slot for feed in singles], device=device)
            self._pasts = torch.tensor([feed.past for feed in singles], device=device)
            self._span = (max(feed.slot for feed in singles) + 1, max(feed.past for feed in singles) + 1)
            newest = torch.zeros(self._span[0], dtype=torch.long, device=device).index_copy(0, self._slots, self._pasts)
            self._ages = (newest[:, None] - torch.arange(-self.prefix_length, self._span[1], device=device))[
                :, None, None
            ]

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, mask: None, *, scaling: float, **options: Any
    ) -> tuple[Any, None]:
        layer, window = module.layer_idx, options.get("sliding_window")
        query, fresh = query[0], torch.stack([key[0], value[0]])
        prefix = self._prefix.get(layer, fresh)[:, :, : self.prefix_length]
        if self._feeds is None:
            self._prefix[layer] = torch.cat([prefix, fresh], dim=2)
            return _causal(query, self._prefix[layer], scaling, window)[None], None
        if layer not in self._own:
            self._own[layer] = fresh.new_zeros(2, self._shape[0], fresh.shape[1], self._shape[1], fresh.shape[3])
        own, start, results = self._own[layer], self._singles, []
        if start:
            own[:, self._slots, :, self._pasts] = fresh[:, :, :start].permute(2, 0, 1, 3)
            results.append(self._attend_singles(query[:, :start] * scaling, prefix, own, window))
        for feed in self._feeds[self._singles :]:
            end, held = start + len(feed.tokens), feed.past + len(feed.tokens)
            own[:, feed.slot, :, feed.past : held] = fresh[:, :, start:end]
            seen = torch.cat([prefix, own[:, feed.slot, :, :held]], dim=2)
            results.append(_causal(query[:, start:end], seen, scaling, window))
            start = end
        return torch.cat(results)[None], None

    def _attend_singles(self, query: Any, prefix: Any, own: Any, window: int | None) -> Any:
        """One token to a slot. All of them meet the prefix in one product, and their own tokens in another."""
        (slots, length), heads, width = self._span, prefix.shape[1], query.shape[-1]
        spread = query.new_zeros(slots, query.shape[0], width).index_copy(0, self._slots, query.transpose(0, 1))
        grouped = spread.view(slots, heads, -1, width)
        own = own[:, :slots, :, :length]
        scores = torch.cat([torch.einsum("shgw,hpw->shgp", grouped, prefix[0]), grouped @ own[0].mT], dim=-1)
        weights = (
            scores.masked_fill_(_hidden(self._ages, window), -torch.inf).softmax(-1, torch.float32).to(query.dtype)
        )
        on_prefix, on_own = weights.split([self.prefix_length, length], dim=-1)
        mixed = torch.einsum("shgp,hpw->shgw", on_prefix, prefix[1]) + on_own @ own[1]
        return mixed.reshape(slots, -1, width)[self._slots]


def _hidden(ages: Any, window: int | None) -> Any:
    """Which keys a token may not see, from how far behind it each lies."""
    return (ages < 0) | (ages >= window) if window else ages < 0


def _causal(query: Any, seen: Any, scaling: float, window: int | None) -> Any:
    """Attention for one sequence, whose newest keys belong to the queries. Returns [tokens, heads, width]."""
    positions = torch.arange(seen.shape[2], device=query.device)
    visible = ~_hidden(positions[-query.shape[1] :, None] - positions, window)
    mixed = scaled_dot_product_attention(query[None], seen[:1], seen[1:], visible, scale=scaling, enable_gqa=True)
    return mixed[0].transpose(0, 1)
