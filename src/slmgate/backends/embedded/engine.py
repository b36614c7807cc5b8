"""The little that a runtime must do for `batching` to drive it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Feed(NamedTuple):
    """Tokens for a slot that holds `past` of its own after the shared prefix. A `past` of 0 starts it anew."""

    slot: int
    tokens: list[int]
    past: int
    outputs: int


class Vocabulary(Protocol):
    bos_token: int | None
    adds_bos: bool
    stop_tokens: set[int]
    special_tokens: dict[str, str]

    def encode(self, text: str) -> list[int]:
        """Adds no token of its own, and reads special tokens as such."""


class Engine(Vocabulary, Protocol):
    def __hash__(self) -> int: ...

    def decode(self, tokens: list[int]) -> str: ...

    def grammar_tokenizer(self) -> Any:
        """The vocabulary as llguidance wants it."""

    def reserve(self, slots: int, tokens_each: int) -> None:
        """Empties the slots, and makes room in them."""

    def hold(self, prefix: list[int]) -> int:
        """Makes this the prefix of every slot. Returns how many of its tokens were there from the last one."""

    def step(self, feeds: Sequence[Feed]) -> Logits:
        """The logits after each feed's last `outputs` tokens, in order."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)


def cache_tokens(context: int, slots: int) -> int:
    """How many tokens the sequences of a batch may hold together."""
    return context if slots == 1 else max(context, 8192)
