"""Checks a scorer's corpus metrics, and gathers the counts that they need."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import isfinite

from slmgate.errors import ConfigError
from slmgate.records import EACH_CLASS, Example, Score
from slmgate.scorers.base import Answer, Scorer, Unscored


class Counting:
    """`names` maps the scorer's own name for each metric to the one that it has in the task."""

    def __init__(self, scorer: Scorer, names: Mapping[str, list[str]]) -> None:
        from slmgate.stats.formula import Formula

        self._scorer = scorer
        self.source = scorer.settings.name or scorer.settings.type
        self.formulas = {names[own][0]: text for own, text in scorer.corpus_metrics().items()}
        self._used: set[str] = set()
        for own, text in scorer.corpus_metrics().items():
            try:
                self._used |= Formula(text).counts
            except ValueError as error:
                raise ConfigError(f"{scorer.context.place}: the formula of {own!r} cannot be used: {error}.") from None

    def mean(self, repeats: Sequence[Score]) -> dict[str, float] | Unscored:
        """One example's counts, averaged over its repeats."""
        counts: dict[str, float] = defaultdict(float)
        for score in repeats:
            for key, value in score.counts.items():
                # A misspelt count would be 0 in its formula, and on both sides alike.
                if key.partition(".")[0] not in self._used or not isfinite(value):
                    cause = f"which is none of {', '.join(sorted(self._used))}" if isfinite(value) else f"of {value}"
                    return Unscored(f"the {self._scorer.settings.type} scorer gave the count {key!r}, {cause}")
                counts[key] += value / len(repeats)
        return dict(counts)

    def metrics(self, examples: Sequence[Example]) -> set[str]:
        """The metrics' names, with one for each class. The classes are those that an empty answer misses."""
        stems = [name.removesuffix(EACH_CLASS) for name in self.formulas if name.endswith(EACH_CLASS)]
        classes: set[str] = set()
        for example in examples if stems else ():
            with suppress(Exception):  # Scoring the example reports the fault.
                if isinstance(score := self._scorer.score(example, Answer("")), Score):
                    classes.update(key.partition(".")[2] for key in score.counts)
        whole = {name for name in self.formulas if not name.endswith(EACH_CLASS)}
        return whole | {f"{stem}.{name}" for stem in stems for name in classes if name}
