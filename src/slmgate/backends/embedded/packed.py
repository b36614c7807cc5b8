"""The fastest engine for transformers: all sequences go through the model as one row, and a prefix is stored once.

Every layer of a plain transformer but attention treats tokens one by one, so the row needs no padding. Attention is
planned in tiles. A tile is some queries together with all the cache cells that any of them sees. Queries behind one
prefix go into one tile, so that the prefix is read once. Tiles of similar shape are padded into one batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from slmgate.backends.embedded.engine import Capacity, Feed, Logits, Reuse, cache_tokens, common_length
from slmgate.backends.embedded.prompter import ModelVocabulary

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

ATTENTION = "slmgate_shared_prefix"

_FIRST_CELLS = 2048

Indices = NDArray[np.int64]

# Costs are in units of one query that meets one cell.
_READING_A_CELL = 6
_ONE_CALL = 3000
# A long prompt is cut into runs of queries, so that the early ones skip the later cells.
_LONGEST_RUN = 128
_HIDDEN = -1


def can_pack(model: Any) -> bool:
    config = model.config.get_text_config()
    return (
        type(model).__module__.startswith("transformers.")
        and config.model_type in MODEL_TYPES
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and getattr(config, "use_bidirectional_attention", None) not in (True, "all")
        and len({parameter.device for parameter in model.parameters()}) == 1
    )


class PackedEngine(ModelVocabulary):
    """Drives a model whose attention implementation is `attend`.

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
        self._cache = SharedCache(self._model.device)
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
        cache = {ATTENTION: self._cache}
        result = self._model(
            tokens[None], position_ids=positions[None], logits_to_keep=wanted, use_cache=False, **cache
        )
        logits: Logits = result.logits[0].float().cpu().numpy()
        return logits


def attend(module: Any, query: Any, key: Any, value: Any, mask: None, **options: Any) -> tuple[Any, None]:
    """An attention function for transformers. The cache arrives through the keywords of the model's forward pass."""
    cache: SharedCache = options[ATTENTION]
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
        self._batches = [_TilesOnDevice(batch, self._device) for batch in batches]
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


class Queries(NamedTuple):
    """`length` tokens of one sequence, from `column` of the packed row. They are the last of its `cells`."""

    column: int
    length: int
    cells: list[int]


class TileBatch(NamedTuple):
    """Padded tiles: `columns` is [tiles, queries], `cells` [tiles, keys], and `ages` [tiles, queries, keys].

    An age says how many positions a key lies behind a query, and is negative if the query must not see it.
    `is_real` marks the queries that are not padding.
    """

    columns: Indices
    is_real: NDArray[np.bool_]
    cells: Indices
    ages: NDArray[np.int32]


@dataclass
class _Tile:
    runs: list[Queries]
    queries: int
    keys: int


def plan_tiles(sequences: Sequence[Queries]) -> list[TileBatch]:
    """Every query of `sequences` is in exactly one tile of the result."""
    batches: list[list[_Tile]] = []
    for tile in sorted(_tiles(sequences), key=lambda tile: (tile.queries, tile.keys)):
        if batches and _batch_cost([*batches[-1], tile]) <= _batch_cost(batches[-1]) + _batch_cost([tile]):
            batches[-1].append(tile)
        else:
            batches.append([tile])
    return [_padded(batch) for batch in batches]


def _tiles(sequences: Sequence[Queries]) -> list[_Tile]:
    runs = [
        Queries(column + start, end - start, cells[: len(cells) - count + end])
        for column, count, cells in sequences
        for start in range(0, count, _LONGEST_RUN)
        for end in [min(start + _LONGEST_RUN, count)]
    ]
    tiles: list[_Tile] = []
    for run in sorted(runs, key=lambda run: run.cells):
        alone = _Tile([run], run.length, len(run.cells))
        if tiles:
            last = tiles[-1]
            new_keys = len(run.cells) - common_length(last.runs[-1].cells, run.cells)
            joined = _Tile([*last.runs, run], last.queries + run.length, last.keys + new_keys)
            if _cost(joined.queries, joined.keys) <= _cost(last.queries, last.keys) + _cost(alone.queries, alone.keys):
                tiles[-1] = joined
                continue
        tiles.append(alone)
    return tiles


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + _READING_A_CELL)


def _batch_cost(tiles: Sequence[_Tile]) -> int:
    return _ONE_CALL + len(tiles) * _cost(max(tile.queries for tile in tiles), max(tile.keys for tile in tiles))


def _padded(tiles: Sequence[_Tile]) -> TileBatch:
    queries, keys = max(tile.queries for tile in tiles), max(tile.keys for tile in tiles)
    columns, cells = np.zeros((len(tiles), queries), np.int64), np.zeros((len(tiles), keys), np.int64)
    is_real = np.arange(queries) < np.array([[tile.queries] for tile in tiles])
    ages = np.full((len(tiles), queries, keys), _HIDDEN, np.int32)
    for index, tile in enumerate(tiles):
        cells[index] = tile.runs[0].cells[0]  # Padding reads a cell that is in use. Any other may hold NaN.
        row, used, places, previous = 0, 0, np.zeros(0, np.int64), tile.runs[0].cells[:0]
        for run in tile.runs:
            shared, seen = common_length(previous, run.cells), len(run.cells)
            places = np.concatenate([places[:shared], np.arange(used, used + seen - shared)])
            cells[index, used : used + seen - shared] = run.cells[shared:]
            columns[index, row : row + run.length] = np.arange(run.column, run.column + run.length)
            behind = np.arange(seen - run.length, seen)[:, None] - np.arange(seen)
            ages[index, row : row + run.length][:, places] = behind
            row, used, previous = row + run.length, used + seen - shared, run.cells
    ages[~is_real, 0] = 0  # A row that sees nothing would give NaN.
    return TileBatch(columns, is_real, cells, ages)


class _TilesOnDevice:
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
