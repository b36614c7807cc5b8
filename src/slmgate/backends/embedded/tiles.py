"""Plans attention for sequences that share cache cells, as a few padded matrix products.

A tile is some queries together with all the cells that any of them sees. Queries behind one prefix go into one tile,
so that the prefix is read once. Tiles of similar shape are then padded into one batch, so that there are few calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.backends.embedded.engine import common_length

Indices = NDArray[np.int64]

# Costs are in units of one query that meets one cell.
_READING_A_CELL = 6
_ONE_CALL = 3000
# A long prompt is cut into runs of queries, so that the early ones skip the later cells.
_LONGEST_RUN = 128
_HIDDEN = -1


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
