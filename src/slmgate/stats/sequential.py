"""A test for a drop that may be looked at after every example."""

import numpy as np

_STAKES = np.array([0.1, 0.25, 0.45, 0.65, 0.85])


class Wager:
    """Bets that each example drops by more than `max_drop`, with its wealth spread over several stakes.

    If the true drop is at most `max_drop`, no bet is favourable. By Ville's inequality the wealth then reaches
    `1 / alpha` with a chance of at most `alpha`, however long the game goes on.
    """

    def __init__(self, max_drop: float, alpha: float) -> None:
        self._max_drop = max_drop
        self._goal = np.log(len(_STAKES) / alpha)
        self._log_wealth = np.zeros(len(_STAKES))
        self.won = False

    def observe(self, difference: float) -> None:
        """Takes one example's difference, in [-1, 1] and negative for a loss."""
        self._log_wealth += np.log1p(_STAKES * (-difference - self._max_drop) / (1 + self._max_drop))
        self.won = self.won or bool(np.logaddexp.reduce(self._log_wealth) >= self._goal)
