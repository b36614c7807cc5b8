"""Character and word error rates, for text that was read from an image or heard."""

from collections.abc import Iterable, Mapping

from rapidfuzz.distance import Levenshtein

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Scorer
from slmgate.scorers.text import composed, expected_texts, shown


class Cer(Scorer):
    version = 1

    def corpus_metrics(self) -> Mapping[str, str]:
        return {"cer": "character_edits / characters", "wer": "word_edits / words"}

    def lower_is_better(self) -> Iterable[str]:
        return ("cer", "wer")

    def validate(self, example: Example) -> None:
        expected_texts(example)

    def canonical(self, example: Example, answer: Answer) -> str:
        return composed(answer.text).strip()

    def score(self, example: Example, answer: Answer) -> Score:
        said, golds = self.canonical(example, answer), [composed(gold).strip() for gold in expected_texts(example)]
        gold = min(golds, key=lambda gold: Levenshtein.distance(gold, said) / max(len(gold), 1))
        edits, word_edits = Levenshtein.distance(gold, said), Levenshtein.distance(gold.split(), said.split())
        counts: dict[str, float] = {"character_edits": edits, "characters": len(gold)}
        counts |= {"word_edits": word_edits, "words": len(gold.split())}
        if not edits:
            return Score(1.0, said, counts=counts)
        value, reason = max(0.0, 1 - edits / max(len(gold), 1)), f"expected {shown(gold)}, got {shown(said)}"
        return Score(value, said or None, reason, "partly right" if value else "wrong answer", counts=counts)
