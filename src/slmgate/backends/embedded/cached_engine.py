"""An engine for any transformers model: each sequence has a copy of the model's own cache, and they decode together."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from slmgate.backends.embedded import model_caches
from slmgate.backends.embedded.checkpoint_vocabulary import ModelVocabulary
from slmgate.backends.embedded.engine import Capacity, Feed, Logits, Reuse, cache_tokens

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_SPARE_SEQUENCES = 8


def faithful_engine(model: Any, tokenizer: Any) -> "CachedEngine | None":
    """The fastest engine that gives this model's own logits, if there is one."""
    # Mamba 1 layers forget their state when given several tokens, and 16-bit rounding could hide that from the check.
    forgets = any(hasattr(module, "dt_proj") for module in model.modules())
    kinds: list[Reuse] = ["none"] if forgets else ["whole", "none"]
    engines = (CachedEngine(model, tokenizer, reuse) for reuse in kinds)
    return next((engine for engine in engines if engine.is_faithful()), None)


class CachedEngine(ModelVocabulary):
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

    def is_faithful(self) -> bool:
        """Whether copied and joined caches give the logits of a plain forward pass. Some models' caches cannot."""
        long = self.encode("One two three four five six seven eight nine ten eleven twelve.")[:12]
        short = [*long[:4], *long[:-4:-1]]
        try:
            self.step([Feed(0, long[:4], 0, 0)])
            if self.reuse == "none":
                self.step([Feed(1, short[:4], 0, 0)])
            else:
                self.fork(0, 1, 4)
            self.step([Feed(0, long[4:-3], 4, 0)])
            first = self.step([Feed(0, long[-3:-1], len(long) - 3, 1), Feed(1, short[4:6], 4, 1)])
            second = self.step([Feed(0, long[-1:], len(long) - 1, 1), Feed(1, short[6:], 6, 1)])
        except Exception:  # A model's own code can fail in any way on a cache that it did not expect.
            return False
        finally:
            self.reset(1, 0)
        with torch.no_grad():
            rows = [self._model(self._tensor([tokens]), use_cache=False).logits[0, -2:] for tokens in (long, short)]
        plain = torch.stack(rows, dim=1).float().cpu().numpy()
        error = np.linalg.norm(np.stack([first, second]) - plain) / np.linalg.norm(plain - plain.mean())
        return bool(error < (1e-3 if self._model.dtype == torch.float32 else 5e-2))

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
        if any(feed.past < longest for feed in feeds) and model_caches.has_keys(cache):
            optional["attention_mask"] = (self._tensor(range(longest + count)) >= longest - pasts).long()
        options = {name: value for name, value in optional.items() if name in self._parameters}
        options[self._cache_name] = cache
        result = self._model(self._tensor([feed.tokens for feed in feeds]), use_cache=True, **options)
        cache = getattr(result, self._cache_name)
        for row, feed in enumerate(feeds):
            if not is_decoding:
                self.drop(feed.sequence)
                self._caches[feed.sequence] = model_caches.select(cache, row, feed.past + count)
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
            model_caches.select(self._group_cache, self._group.index(sequence), self._lengths[sequence])
            if sequence in self._group
            else self._caches[sequence]
            for sequence in sequences
        ]
        return model_caches.stack(caches, max(self._lengths[sequence] for sequence in sequences))

    def _tensor(self, values: Sequence[Any]) -> Any:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)
