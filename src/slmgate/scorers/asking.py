"""Scorers that need more than the answer: another model's reply, or the other side's answer."""

from slmgate.records import Dialogue, Example, Score
from slmgate.scorers.base import Answer, Scorer, Unscored


class AskingScorer(Scorer):
    """A scorer that asks a model. Its requests are batched, stored and resumed like any others."""

    @property
    def model(self) -> str:
        """The model to ask: a name from the config, or a source."""
        raise NotImplementedError

    @property
    def pairwise(self) -> bool:
        """Whether it needs both sides' answers, so that a single run gets no score from it."""
        return False

    def grade(self, example: Example, answer: Answer, task: str) -> Dialogue[Score | Unscored]:
        """Asks the model about one answer."""
        raise NotImplementedError
