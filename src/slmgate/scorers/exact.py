"""The answer is the expected text."""

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Scorer, ScorerSettings
from slmgate.scorers.text import composed, expected_texts, normalized, shown


class ExactSettings(ScorerSettings, frozen=True, kw_only=True):
    normalize: bool = False


class Exact(Scorer):
    version = 2
    Settings = ExactSettings
    settings: ExactSettings

    def validate(self, example: Example) -> None:
        expected_texts(example)

    def canonical(self, example: Example, answer: Answer) -> str:
        return self._form(answer.text)

    def score(self, example: Example, answer: Answer) -> Score:
        given = self._form(answer.text)
        golds = expected_texts(example)
        for gold in golds:
            if self._form(gold) == given:
                return Score(1.0, gold)
        if not given:
            return Score(0.0, None, "the answer is empty", "no answer")
        near = normalized(given) in map(normalized, golds)
        reason = f"expected {' or '.join(map(shown, golds))}, got {shown(answer.text)}"
        return Score(0.0, answer.text, reason, "case or punctuation" if near else "wrong answer")

    def _form(self, text: str) -> str:
        return normalized(text) if self.settings.normalize else composed(text)
