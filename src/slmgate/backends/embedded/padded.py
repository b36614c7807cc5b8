"""An engine for any transformers model: each sequence has a copy of the model's own cache, and they decode together.

transformers has no call that joins or splits caches. Here keys and values are padded on the left, as `generate` pads
them, and every other state is joined along its batch dimension.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from slmgate.backends.embedded.engine import Capacity, Feed, Logits, Reuse, cache_tokens
from slmgate.backends.embedded.prompter import ModelVocabulary

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_SPARE_SEQUENCES = 8

_BY_POSITION = ("keys", "values")  # [batch, heads, tokens, width]


def ways_to_reuse(model: Any) -> list[Reuse]:
    """What may work for this model's cache, the fastest first."""
    # Mamba 1 layers forget their state when given several tokens, and 16-bit rounding could hide that from a check.
    return ["none"] if any(hasattr(module, "dt_proj") for module in model.modules()) else ["whole", "none"]


class PaddedEngine(ModelVocabulary):
    """`reuse` is "none" for a model whose cache takes only one token at a time. It is fed each prompt whole."""

    def __init__(self, model: Any, tokenizer: Any, reuse: Reuse) -> None:
        super().__init__(model, tokenizer)
        self.reuse = reuse
        self._parameters = inspect.signature(type(model).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), _CACHE_NAMES[0])
        self.reset(1, 0)

    def reset(self, concurrency: int, context: int) -> Capacity:
        self._caches: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._tokens: dict[int, list[int]] = {}
        # The sequences that decoded together last keep their joined cache, until that group changes.
        self._group: list[int] = []
        self._group_cache: Any = None
        # Each sequence has its own copy of a prefix, so a batch needs more room than in the other engines.
        tokens = 2 * cache_tokens(context, concurrency)
        return Capacity(concurrency, concurrency + _SPARE_SEQUENCES, tokens, shares_memory=False, mixes_lengths=False)

    def fork(self, source: int, target: int, length: int) -> None:
        self._caches[target], self._lengths[target] = self._joined([source]), length

    def drop(self, sequence: int) -> None:
        self._caches.pop(sequence, None)
        self._lengths.pop(sequence, None)
        self._group = [-1 if member == sequence else member for member in self._group]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def step(self, feeds: Sequence[Feed]) -> Logits:
        """Feeds of the same length run as one batch. Padding in the middle would corrupt a recurrent state."""
        batches: dict[tuple[int, bool], list[Feed]] = defaultdict(list)
        for feed in filter(None, map(self._whole, feeds)) if self.reuse == "none" else feeds:
            batches[len(feed.tokens), feed.past > 0].append(feed)
        rows = {}
        for batch in batches.values():
            for feed, logits in zip(batch, self._forward(batch), strict=True):
                rows[feed.sequence] = logits[len(logits) - feed.outputs :]
        wanted = [rows[feed.sequence] for feed in feeds if feed.outputs]
        return torch.cat(wanted).float().cpu().numpy() if wanted else np.empty((0, 0), np.float32)

    def _whole(self, feed: Feed) -> Feed | None:
        """Holds tokens back until logits are needed. Anything but one next token then starts from the beginning."""
        tokens = self._tokens[feed.sequence] = (self._tokens[feed.sequence] if feed.past else []) + feed.tokens
        if not feed.outputs:
            return None
        is_next = len(feed.tokens) == 1 and self._lengths.get(feed.sequence) == feed.past
        return feed if is_next else Feed(feed.sequence, tokens, 0, feed.outputs)

    def _forward(self, feeds: Sequence[Feed]) -> Any:
        sequences, count = [feed.sequence for feed in feeds], len(feeds[0].tokens)
        is_decoding = count == 1 and feeds[0].past > 0
        if is_decoding and sequences != self._group:
            self._regroup(sequences)
        cache = self._group_cache if is_decoding else self._joined(sequences) if feeds[0].past else None
        pasts, longest = self._tensor([[feed.past] for feed in feeds]), max(feed.past for feed in feeds)
        optional = {
            "position_ids": pasts + self._tensor(range(count)),
            "logits_to_keep": max(1, *(feed.outputs for feed in feeds)),
        }
        if any(feed.past < longest for feed in feeds) and _has_keys(cache):
            optional["attention_mask"] = (self._tensor(range(longest + count)) >= longest - pasts).long()
        options = {name: value for name, value in optional.items() if name in self._parameters}
        options[self._cache_name] = cache
        result = self._model(self._tensor([feed.tokens for feed in feeds]), use_cache=True, **options)
        cache = getattr(result, self._cache_name)
        for row, feed in enumerate(feeds):
            if not is_decoding:
                self.drop(feed.sequence)
                self._caches[feed.sequence] = _select(cache, row, feed.past + count)
            self._lengths[feed.sequence] = feed.past + count
        if is_decoding:
            self._group_cache = cache
        return result.logits

    def _regroup(self, sequences: list[int]) -> None:
        cache = self._joined(sequences)
        for member in self._group:
            if member in self._lengths and member not in sequences:
                self._caches[member] = self._joined([member])  # A view would keep the whole group's memory.
        for sequence in sequences:
            self._caches.pop(sequence, None)
        self._group, self._group_cache = sequences, cache

    def _joined(self, sequences: Sequence[int]) -> Any:
        """A new cache with a copy of each of these sequences."""
        caches = [
            _select(self._group_cache, self._group.index(sequence), self._lengths[sequence])
            if sequence in self._group
            else self._caches[sequence]
            for sequence in sequences
        ]
        return _stack(caches, max(self._lengths[sequence] for sequence in sequences))

    def _tensor(self, values: Sequence[Any]) -> Any:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)


def _stack(caches: Sequence[Any], length: int) -> Any:
    """One cache for a batch of sequences, of which the longest has `length` tokens."""

    def join(name: str, tensors: Sequence[Any]) -> Any:
        if name not in _BY_POSITION:
            return torch.cat(list(tensors))
        longest = max(tensors, key=lambda tensor: tensor.shape[2])
        joined = longest.new_zeros(len(tensors), *longest.shape[1:])
        for row, tensor in zip(joined, tensors, strict=True):
            row[:, longest.shape[2] - tensor.shape[2] :] = tensor[0]
        return joined

    return _rebuild(caches, "", join, length)


def _select(cache: Any, row: int, length: int) -> Any:
    """The cache of one sequence of a batch, as views of the batch's tensors. It has `length` tokens."""

    def cut(name: str, tensors: Sequence[Any]) -> Any:
        return tensors[0][row : row + 1, :, -length:] if name in _BY_POSITION else tensors[0][row : row + 1]

    return _rebuild([cache], "", cut, length)


def _has_keys(cache: Any) -> bool:
    """False for a model without attention, whose states need no padding and which takes no mask for them."""
    return not hasattr(cache, "layers") or any(hasattr(layer, "keys") for layer in cache.layers)


def _rebuild(parts: Sequence[Any], name: str, combine: Callable[[str, Sequence[Any]], Any], length: int) -> Any:
    """Builds a new structure from the same attribute of several caches."""
    first = parts[0]
    if name.startswith("cumulative_length"):
        return torch.full_like(first, length) if isinstance(first, torch.Tensor) else length
    if isinstance(first, torch.Tensor):
        return combine(name, parts) if first.ndim > 1 else first.clone()
    if isinstance(first, dict):
        return {key: _rebuild([part[key] for part in parts], name, combine, length) for key in first}
    if type(first) in (list, tuple):
        return type(first)(_rebuild(items, name, combine, length) for items in zip(*parts, strict=True))
    if not name or name == "layers":
        built = copy.copy(first)
        for key in vars(first):
            vars(built)[key] = _rebuild([vars(part)[key] for part in parts], key, combine, length)
        return built
    return first
