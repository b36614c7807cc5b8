"""chrF, the F-score of character n-grams, for translation and rewriting. sacreBLEU does the counting."""

from collections.abc import Mapping
from typing import Any

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings
from slmgate.scorers.text import composed, expected_texts, shown

# Each length of n-gram is a class. Recall weighs four times as much as precision.
_PRECISION, _RECALL = "mean(hits / said, said * gold)", "mean(hits / gold, said * gold)"


class ChrfSettings(ScorerSettings, frozen=True, kw_only=True):
    """`word_order: 2` adds words and pairs of words, which gives chrF++."""

    word_order: int = 0
    lowercase: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.word_order <= 4:
            raise ValueError("`word_order` must be from 0 to 4")


class Chrf(Scorer):
    version = 1
    Settings = ChrfSettings
    settings: ChrfSettings

    def __init__(self, settings: ChrfSettings, context: Context) -> None:
        from sacrebleu.metrics.chrf import CHRF

        super().__init__(settings, context)
        self._metric: Any = CHRF(word_order=settings.word_order, lowercase=settings.lowercase)

    def corpus_metrics(self) -> Mapping[str, str]:
        return {"chrf": f"5 * {_PRECISION} * {_RECALL} / (4 * {_PRECISION} + {_RECALL})"}

    def validate(self, example: Example) -> None:
        expected_texts(example)

    def canonical(self, example: Example, answer: Answer) -> str:
        return " ".join(composed(answer.text).split())

    def score(self, example: Example, answer: Answer) -> Score:
        golds = expected_texts(example)
        # sacreBLEU's public methods give the score without its counts.
        [found] = self._metric._extract_corpus_statistics([composed(answer.text)], [[composed(gold)] for gold in golds])
        counts = {f"{('said', 'gold', 'hits')[place % 3]}.{place // 3 + 1}": float(n) for place, n in enumerate(found)}
        value = min(self._metric._compute_f_score(found) / 100, 1.0)
        if value == 1:
            return Score(1.0, answer.text, counts=counts)
        reason = f"expected {shown(golds[0])}, got {shown(answer.text)}"
        return Score(value, answer.text or None, reason, "partly right" if value else "wrong answer", counts=counts)
