"""Attention over many sequences that are packed into one row, with each shared prefix stored once.

Every other layer of a plain transformer treats tokens one by one, so the packed row needs no padding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from slmgate.backends.embedded.engine import Feed
from slmgate.backends.embedded.tiles import Queries, TileBatch, plan_tiles

NAME = "slmgate_shared_prefix"

_FIRST_CELLS = 2048


def attend(module: Any, query: Any, key: Any, value: Any, mask: None, **options: Any) -> tuple[Any, None]:
    """An attention function for transformers. The cache arrives through the keywords of the model's forward pass."""
    cache: SharedCache = options[NAME]
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    window, sinks = options.get("sliding_window"), options.get("s_aux")
    return cache.attend(module.layer_idx, *rows, scale=options["scaling"], window=window, sinks=sinks)[None], None


class SharedCache:
    """A cell holds the keys and values of one token. A sequence is a list of cells, which its forks share."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._cells: dict[int, list[int]] = {}
        self._references = np.zeros(0, np.int32)
        self._layers: dict[tuple[int, str], Any] = {}  # Each is [cells, heads, width].

    def fork(self, source: int, target: int, length: int) -> None:
        self._cells[target] = self._cells[source][:length]
        self._references[self._cells[target]] += 1

    def drop(self, sequence: int) -> None:
        self._references[self._cells.pop(sequence, [])] -= 1

    def plan(self, feeds: Sequence[Feed]) -> None:
        """Prepares for a row that holds the tokens of these feeds, in order."""
        fresh, sequences, column = self._allocate(sum(len(feed.tokens) for feed in feeds)), [], 0
        for feed in feeds:
            cells = self._cells.setdefault(feed.sequence, [])
            cells += fresh[column : column + len(feed.tokens)]
            sequences.append(Queries(column, len(feed.tokens), cells))
            column += len(feed.tokens)
        batches = plan_tiles(sequences)
        self._fresh = torch.tensor(fresh, device=self._device)
        self._batches = [_Tiles(batch, self._device) for batch in batches]
        columns = np.concatenate([np.where(batch.is_real, batch.columns, column).ravel() for batch in batches])
        self._row_order = torch.from_numpy(np.argsort(columns)[:column]).to(self._device)

    def attend(self, layer: int, *states: Any, scale: float, window: int | None, sinks: Any) -> Any:
        """`states` are the row's queries, keys and values. They and the result are [tokens, heads, width]."""
        query, key, value = states
        keys, values = self._store((layer, "keys"), key), self._store((layer, "values"), value)
        mixed = [batch.attend(query, keys, values, scale, window, sinks) for batch in self._batches]
        return torch.cat(mixed).index_select(0, self._row_order)

    def _allocate(self, count: int) -> list[int]:
        while len(free := np.flatnonzero(self._references == 0)) < count:
            self._references = np.pad(self._references, (0, max(len(self._references) // 2, _FIRST_CELLS)))
        self._references[free[:count]] = 1
        return list(free[:count].tolist())

    def _store(self, name: tuple[int, str], fresh: Any) -> Any:
        held = self._layers.get(name, fresh[:0])
        if len(held) < len(self._references):
            self._layers[name] = fresh.new_empty(len(self._references), *fresh.shape[1:])
            self._layers[name][: len(held)] = held
        return self._layers[name].index_copy_(0, self._fresh, fresh)


class _Tiles:
    """A batch of tiles on the device. All layers use the same one."""

    def __init__(self, batch: TileBatch, device: Any) -> None:
        self._columns, self._cells = (torch.from_numpy(a.ravel()).to(device) for a in (batch.columns, batch.cells))
        self._ages = torch.from_numpy(batch.ages).to(device)
        self._masks: dict[tuple[object, ...], Any] = {}

    def attend(self, query: Any, keys: Any, values: Any, scale: float, window: int | None, sinks: Any) -> Any:
        (tiles, queries, cells), heads = self._ages.shape, keys.shape[1]
        group = query.shape[1] // heads
        # The query heads that share a key head become more rows for it, so that no key is repeated.
        query = (
            query.index_select(0, self._columns).view(tiles, queries, heads, group, -1).transpose(1, 2).flatten(2, 3)
        )
        keys, values = (
            held.index_select(0, self._cells).view(tiles, cells, heads, -1).transpose(1, 2) for held in (keys, values)
        )
        mask = self._mask(window, group, query.dtype)
        if sinks is None:
            # It computes the scores in float32 for 16-bit inputs too.
            mixed = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        else:
            scores = query.float() @ keys.float().mT * scale + mask
            sinks = sinks.float().view(heads, group, 1).repeat(tiles, 1, queries, 1)
            mixed = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1].to(values.dtype) @ values
        return mixed.unflatten(2, (queries, group)).transpose(1, 2).reshape(tiles * queries, heads * group, -1)

    def _mask(self, window: int | None, group: int, dtype: Any) -> Any:
        if (window, group, dtype) not in self._masks:
            hidden = (self._ages < 0) | (self._ages >= window) if window else self._ages < 0
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, group, dtype] = mask.repeat_interleave(group, dim=1)[:, None]
        return self._masks[window, group, dtype]
