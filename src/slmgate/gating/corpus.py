"""The corpus metrics of one run, and of two runs side by side. A run's manifest holds their formulas."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slmgate.config.policy import Policy
from slmgate.errors import DataError
from slmgate.heldout import as_shown, class_aliases
from slmgate.records import CORPUS_METRICS, EACH_CLASS, RECALL, SCORE, Outcome, Run
from slmgate.scorers.confusion import recurring_labels
from slmgate.stats.corpus import Counts, Formula, Measured, measure
from slmgate.stats.paired import Indices


class Definition(NamedTuple):
    """`source` is the scorer whose counts the formula takes. Without one, they are made from `score` and the golds."""

    name: str
    source: str | None
    formula: str

    @property
    def by_class(self) -> bool:
        return self.name.endswith(EACH_CLASS)

    def named(self, of_class: str | None) -> str:
        return self.name if of_class is None else f"{self.name.removesuffix(EACH_CLASS)}.{of_class}"

    def gives(self, metric: str) -> bool:
        return metric.startswith(self.name[:-1]) if self.by_class else metric == self.name


class Value(NamedTuple):
    """One metric over some examples. `missing` of them lack counts, and could move it by about `leeway`."""

    metric: str
    measured: Measured
    missing: int
    leeway: float


def definitions(run: Run) -> list[Definition]:
    return [
        Definition(name, scorer.get("name") or scorer["type"], formula)
        for scorer in (run.manifest.scorers if run.manifest else ())
        for name, formula in scorer.get(CORPUS_METRICS, {}).items()
    ]


def corpus_values(run: Run) -> dict[str, Measured]:
    """Each corpus metric of one run, as its `candidate`."""
    corpus = Corpus([(outcome,) for outcome in as_shown(run.outcomes)], definitions(run))
    return {value.metric: value.measured for value in corpus.values(np.arange(len(run.outcomes)))}


class Corpus:
    """The counts of some examples, each with its outcome on one side or on two."""

    def __init__(
        self,
        outcomes: Sequence[Sequence[Outcome]],
        defined: Sequence[Definition],
        clusters: Indices | None = None,
        named: Sequence[str] = (),
    ) -> None:
        self._outcomes, self._clusters, self._named = outcomes, clusters, named
        self.definitions = list(defined)
        self._tables: dict[str | None, tuple[Counts, dict[int, set[str]]]] = {}

    @classmethod
    def of_pair(
        cls,
        baseline: Run,
        candidate: Run,
        outcomes: Sequence[Sequence[Outcome]],
        clusters: Indices | None,
        policy: Policy,
    ) -> "Corpus":
        """With the metrics that both runs define alike. The `policy` may ask for the recall of each class too."""
        shared = [definition for definition in definitions(candidate) if definition in definitions(baseline)]
        if policy.uses_recall and not any(definition.gives(f"{RECALL}.") for definition in shared):
            shared.append(Definition(RECALL + EACH_CLASS, None, "hits / gold"))
        return cls(outcomes, shared, clusters, [*policy.metrics, *policy.floors])

    def values(self, places: Indices, wanted: Callable[[Definition], bool] = bool) -> Iterator[Value]:
        """Each `wanted` metric over the examples at `places`."""
        inside = np.zeros(len(self._outcomes), bool)
        inside[places] = True
        tables: dict[str | None, Counts] = {}
        for definition in filter(wanted, self.definitions):
            whole, unscored = self._table(definition.source)
            if definition.source not in tables:
                tables[definition.source] = whole.where(inside[whole.example])
            counts, formula = tables[definition.source], _formula(definition)
            lacking = [classes for place, classes in unscored.items() if inside[place]]
            shares = _shares(counts, lacking) if lacking else {}
            for measured in measure(formula, counts, self._clusters, by_class=definition.by_class):
                if measured.of_class is None:
                    by_class = sum(shares.values()) / len(shares) if shares and formula.averages_classes else 0
                    yield Value(definition.name, measured, len(lacking), max(len(lacking) / len(places), by_class))
                # A class that no example expects has no recall. One that is never given has a precision of 0.
                elif measured.of_class and (measured.n or "gold" not in formula.counts):
                    missing = sum(not classes or measured.of_class in classes for classes in lacking)
                    yield Value(
                        definition.named(measured.of_class), measured, missing, missing / max(missing + measured.n, 1)
                    )

    def _table(self, source: str | None) -> tuple[Counts, dict[int, set[str]]]:
        """The counts of the examples that every side scored, and the classes that are known of the others."""
        if source not in self._tables:
            found = [[self._counts(o, source, place) for o in sides] for place, sides in enumerate(self._outcomes)]
            unscored = {
                place: {key.partition(".")[2] for counts in sides for key in counts or ()}
                for place, sides in enumerate(found)
                if None in sides
            }
            scored = [
                [{} if place in unscored else counts or {} for counts in sides] for place, sides in enumerate(found)
            ]
            self._tables[source] = Counts.of(*zip(*scored, strict=True)), unscored
        return self._tables[source]

    def _counts(self, outcome: Outcome, source: str | None, place: int) -> Mapping[str, float] | None:
        if source is not None:
            return outcome.counts.get(source)
        if self._labels is None or SCORE not in outcome.scores:
            return None
        return {f"gold.{self._labels[place]}": 1, f"hits.{self._labels[place]}": outcome.scores[SCORE]}

    @cached_property
    def _labels(self) -> list[str] | None:
        examples = [sides[-1].example for sides in self._outcomes]
        if (labels := recurring_labels([example.expected for example in examples], in_a_sample=True)) is None:
            return None
        aliases = class_aliases(zip(examples, ([label] for label in labels), strict=True), self._named)
        return [aliases.get(label, label) for label in labels]


def _formula(definition: Definition) -> Formula:
    try:
        return Formula(definition.formula)
    except ValueError as error:
        raise DataError(f"A stored run's formula of {definition.name!r} cannot be used: {error}.") from None


def _shares(counts: Counts, lacking: list[set[str]]) -> dict[str, float]:
    """For each class, the share of its examples that lack counts."""
    missing = Counter(name for classes in lacking for name in classes)
    scored = dict(zip(counts.classes, counts.distinct(counts.example).tolist(), strict=True))
    return {name: missing[name] / (missing[name] + scored.get(name, 0)) for name in {*scored, *missing}}
