"""Metrics from the probabilities of the answers. A task's `confidence` and `choose` keys add these scorers."""

from collections.abc import Iterable, Mapping
from typing import Any

from slmgate.records import GOLD_PROBABILITY, Example, Score
from slmgate.scorers.base import Answer, Scorer, ScorerSettings, Unscored
from slmgate.scorers.text import normalized, spellings

BRIER_SCORE = "brier_score"
CALIBRATION_ERROR = "calibration_error"
COVERAGE = "coverage"
CONFIDENT_ACCURACY = "confident_accuracy"
CONFIDENT_ERRORS = "confident_errors"

_LOWEST_LOG_PROBABILITY = -20.0  # One example that is almost impossible must not decide a mean.


class Derived(Scorer):
    """A scorer that runs after the main one, and receives its score."""

    def derive(self, example: Example, answer: Answer | None, right: float) -> Score | Unscored | None:
        """The score of one answer, or None if this scorer does not apply to it.

        Args:
            example: The example that was answered.
            answer: The answer, or None if the model never came to one.
            right: The main scorer's score.
        """
        raise NotImplementedError


class ConfidenceSettings(ScorerSettings, frozen=True, kw_only=True):
    threshold: float | None
    bins: int


class Confidence(Derived):
    """The Brier score, the expected calibration error, and the accuracy and coverage at a threshold."""

    version = 1
    settings: ConfidenceSettings

    def details(self, example: Example) -> Iterable[str]:
        return (BRIER_SCORE, COVERAGE, CONFIDENT_ERRORS) if self.settings.threshold else (BRIER_SCORE,)

    def corpus_metrics(self) -> Mapping[str, str]:
        at_threshold = {CONFIDENT_ACCURACY: "confident_right / confident"} if self.settings.threshold else {}
        return {CALIBRATION_ERROR: "sum(abs(right - confidence)) / sum(n)", **at_threshold}

    def lower_is_better(self) -> Iterable[str]:
        return (BRIER_SCORE, CALIBRATION_ERROR, *([CONFIDENT_ERRORS] if self.settings.threshold else []))

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"lower_is_better": list(self.lower_is_better())}

    def derive(self, example: Example, answer: Answer | None, right: float) -> Score | Unscored:
        confidence = answer.confidence if answer else 0.0
        if confidence is None:
            return Unscored("the task's `confidence` needs log-probabilities, and the backend gave none")
        level = min(int(confidence * self.settings.bins), self.settings.bins - 1)
        counts = {f"n.{level}": 1.0, f"right.{level}": right, f"confidence.{level}": confidence}
        details = {BRIER_SCORE: (confidence - right) ** 2}
        if not self.settings.threshold:
            return Score(right, details=details, counts=counts)
        used = float(confidence >= self.settings.threshold)
        details |= {COVERAGE: used, CONFIDENT_ERRORS: used * (1 - right)}
        return Score(right, details=details, counts=counts | {"confident": used, "confident_right": used * right})


class GoldProbability(Derived):
    """The geometric mean of the gold's probability among the choices. A policy can never gate on it."""

    version = 1

    def corpus_metrics(self) -> Mapping[str, str]:
        return {GOLD_PROBABILITY: "exp(log_probability / n)"}

    def derive(self, example: Example, answer: Answer | None, right: float) -> Score | None:
        gold = normalized(spellings(example.expected)[0])
        for label, log_probability in ((answer and answer.choices) or {}).items():
            if normalized(label) == gold:
                return Score(right, counts={"n": 1.0, "log_probability": max(log_probability, _LOWEST_LOG_PROBABILITY)})
        return None
