"""What a runtime must do so that the scheduler can drive it. `SerialEngine` is the easiest way to write one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Logits: TypeAlias = "NDArray[np.float32]"

# Which beginnings of a sequence can start another one. A recurrent state cannot be rewound, so it is reused whole.
Reuse = Literal["any", "whole", "none"]

BATCH_CACHE_TOKENS = 8192


class Feed(NamedTuple):
    """More tokens for a sequence that holds `past` already. The last `outputs` of them give logits."""

    sequence: int
    tokens: list[int]
    past: int
    outputs: int


class Capacity(NamedTuple):
    """What an engine can hold at one time.

    Args:
        running: How many sequences one step may feed.
        sequences: How many sequences may exist, including finished ones. It must be more than `running`.
        tokens: How many tokens they may hold together.
        shares_memory: Whether a fork refers to its source's tokens, so that they count only once.
        mixes_lengths: Whether prompts and answers share a forward pass. If not, answers wait while a prompt is read.
    """

    running: int
    sequences: int
    tokens: int
    shares_memory: bool
    mixes_lengths: bool = True


class Vocabulary(Protocol):
    """llama.cpp adds the BOS to chats too, where `apply_chat_template` leaves that to the template."""

    bos_token: int | None
    adds_bos: bool
    adds_bos_to_chats: bool
    stop_tokens: set[int]
    special_tokens: dict[str, str]

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or other token, and parses special tokens in the text."""

    def decode(self, tokens: list[int]) -> str: ...

    def grammar_tokenizer(self) -> Any:
        """The vocabulary in the form that llguidance needs."""


class Engine(Vocabulary, Protocol):
    """Holds numbered sequences. The numbers are below `Capacity.sequences`, and an unused one is empty."""

    reuse: Reuse

    def reset(self, concurrency: int, context: int) -> Capacity:
        """Drops all sequences, and makes room for up to `concurrency` of at most `context` tokens each."""

    def fork(self, source: int, target: int, length: int) -> None:
        """Starts the empty sequence `target` with the first `length` tokens of `source`."""

    def drop(self, sequence: int) -> None: ...

    def step(self, feeds: Sequence[Feed]) -> Logits:
        """The logits after each feed's last `outputs` tokens, in order."""


class SerialEngine(ABC):
    """An engine that runs one sequence at a time. A subclass adds a vocabulary and writes `forward`.

    To reuse prefixes, it also sets `reuse` and writes `copy`.
    """

    reuse: Reuse = "none"
    _caches: dict[int, Any]

    @abstractmethod
    def forward(self, tokens: list[int], cache: Any, past: int, outputs: int) -> tuple[Logits, Any]:
        """Returns the logits after the last `outputs` tokens, and the cache with the tokens added.

        Args:
            tokens: The next tokens of the sequence.
            cache: What the last call returned for this sequence, or None at its start.
            past: How many tokens the cache holds.
            outputs: How many rows of logits are needed. If it is 0, the logits are not read.
        """

    def copy(self, cache: Any, length: int) -> Any:
        """A cache of the first `length` tokens. Feeding it must not change the original."""
        raise NotImplementedError(f"{type(self).__name__} sets `reuse`, so it needs `copy`.")

    def reset(self, concurrency: int, context: int) -> Capacity:
        self._caches = {}
        return Capacity(1, 8, cache_tokens(context, concurrency), shares_memory=False)

    def fork(self, source: int, target: int, length: int) -> None:
        self._caches[target] = self.copy(self._caches[source], length)

    def drop(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        ((sequence, tokens, past, outputs),) = feeds
        logits, self._caches[sequence] = self.forward(tokens, self._caches.get(sequence), past, outputs)
        return logits


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix. Halving compares slices in C, which is much faster than a loop over tokens."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def cache_tokens(context: int, concurrency: int) -> int:
    """How many tokens the sequences of a batch may hold together."""
    return context if concurrency == 1 else max(context, BATCH_CACHE_TOKENS)
