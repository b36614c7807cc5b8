"""Joins and splits the caches of transformers models, whatever layers they have.

transformers has no call for this. Keys and values are padded on the left, as `generate` pads them, and every other
state is joined along its batch dimension. `CachedEngine.is_faithful` checks the result for each model that is loaded.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

_BY_POSITION = ("keys", "values")  # [batch, heads, tokens, width]


def stack(caches: Sequence[Any], length: int) -> Any:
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


def select(cache: Any, row: int, length: int) -> Any:
    """The cache of one sequence of a batch, as views of the batch's tensors. It has `length` tokens."""

    def cut(name: str, tensors: Sequence[Any]) -> Any:
        return tensors[0][row : row + 1, :, -length:] if name in _BY_POSITION else tensors[0][row : row + 1]

    return _rebuild([cache], "", cut, length)


def has_keys(cache: Any) -> bool:
    """False for a model without attention, whose states need no padding and which takes no mask for them."""
    return not hasattr(cache, "layers") or any(hasattr(layer, "keys") for layer in cache.layers)


def _rebuild(parts: Sequence[Any], name: str, combine: Callable[[str, Sequence[Any]], Any], length: int) -> Any:
    """Builds a new structure from the same attribute of several caches."""
    first = parts[0]
    if name.startswith("cumulative_length"):
        return first * 0 + length  # It may be an int or a tensor.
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
