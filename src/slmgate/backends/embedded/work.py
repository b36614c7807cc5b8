"""The kinds of sequence that the scheduler runs."""

import time

import numpy as np

from slmgate.backends.embedded.engine import Logits
from slmgate.backends.embedded.sampling import Completion, log_softmax


class Work:
    """Tokens to feed. By itself it is a prefix that is computed for other work to start from.

    Args:
        tokens: What is known of the sequence so far. The work is finished when all of it has been fed.
        first_output: The first position whose logits are needed. Only tokens before it can come from a cache.
        size: The most tokens that the sequence will hold.
    """

    def __init__(self, tokens: list[int], first_output: int, size: int) -> None:
        self.tokens = tokens
        self.first_output = first_output
        self.size = size
        self.cached_tokens = 0
        self.started = time.perf_counter()

    def read(self, logits: Logits, position: int) -> None:
        """Takes the logits after the tokens from `position` on. It may add to `tokens`."""


class Generating(Work):
    """Writes an answer. With `skips_forced`, tokens that a grammar forces are fed along with the one before them."""

    def __init__(self, prompt: list[int], completion: Completion, *, skips_forced: bool) -> None:
        super().__init__(list(prompt), len(prompt) - 1, len(prompt) + completion.room)
        self.completion = completion
        self.first_token_at = 0.0
        self._prompt_length = len(prompt)
        self._skips_forced = skips_forced

    def read(self, logits: Logits, position: int) -> None:
        self.completion.extend(logits[-1])
        if self._skips_forced:
            self.completion.extend_forced()
        self.first_token_at = self.first_token_at or time.perf_counter()
        if not self.completion.finish_reason:
            self.tokens += self.completion.tokens[len(self.tokens) - self._prompt_length :]
            self.first_output = len(self.tokens) - 1


class Scoring(Work):
    """Scores continuations that differ only in their last token, such as the letters of a multiple-choice question.

    `totals` and `greedy` are keyed by that last token.
    """

    def __init__(self, tokens: list[int], start: int) -> None:
        super().__init__(tokens, start - 1, len(tokens))
        self.totals: dict[int, float] = {}
        self.greedy: dict[int, bool] = {}

    def add_ending(self, token: int) -> None:
        self.totals[token], self.greedy[token] = 0.0, True

    def read(self, logits: Logits, position: int) -> None:
        rows, best = log_softmax(logits), logits.argmax(axis=1).tolist()
        for ending in self.totals:
            targets = [*self.tokens[position + 1 : position + 1 + len(rows)], ending][: len(rows)]
            self.totals[ending] += float(rows[np.arange(len(rows)), targets].sum())
            self.greedy[ending] &= best == targets


class Recording(Work):
    """Keeps the log-probabilities of the whole vocabulary for each token from `start` on."""

    def __init__(self, tokens: list[int], start: int) -> None:
        super().__init__(tokens, start - 1, len(tokens))
        self.rows: list[Logits] = []

    def read(self, logits: Logits, position: int) -> None:
        self.rows.append(log_softmax(logits))
