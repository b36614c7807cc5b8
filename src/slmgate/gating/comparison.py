"""Two sides' outcomes on one task, joined by example id. Every command that decides makes these."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.config.policy import Policy, matches
from slmgate.data.images import image_key
from slmgate.data.selection import copy_key
from slmgate.data.variants import source_id
from slmgate.errors import DataError
from slmgate.files.rows import lookup
from slmgate.gating.corpus import Corpus, Value, definitions
from slmgate.gating.sequential import Watch
from slmgate.heldout import class_aliases, counted_classes, is_hidden, veiled
from slmgate.records import GOLD_PROBABILITY, OVERALL, SCORE, Example, Outcome, Run, digest
from slmgate.scorers.confusion import recurring_labels
from slmgate.stats.paired import DECIMALS, Indices, link
from slmgate.stats.significance import Floats

DEFAULT_FLOOR = 0.99
FIELD = "field."

Role = Literal["task", "smoke", "canary", "probe", "incidents"]
"""The last two add examples to a task's own comparison. A probe's only rows are the scores of its slices, and
`incidents` are those that the split left out, which have no rows."""


class Column(NamedTuple):
    """One metric over a comparison's examples, scaled to [0, 1] and NaN where a side has no score."""

    baseline: Floats
    candidate: Floats
    applies: NDArray[np.bool_]
    sign: int

    def gains(self, *, missing: float = np.nan) -> Floats:
        """Each example's change, negative for a loss. `missing` fills in the candidate's best (1) or worst (0) case."""
        stand_in = missing if self.sign > 0 else 1 - missing
        baseline = np.where(np.isnan(self.baseline), 1 - stand_in, self.baseline)
        candidate = np.where(np.isnan(self.candidate), stand_in, self.candidate)
        return np.asarray(self.sign * (candidate - baseline)).round(DECIMALS)

    def at(self, places: Indices) -> "Column":
        """The examples at `places` to which the metric applies."""
        places = places[self.applies[places]]
        return Column(self.baseline[places], self.candidate[places], self.applies[places], self.sign)

    @property
    def binary(self) -> bool:
        return not (np.any(self.baseline % 1 > 0) or np.any(self.candidate % 1 > 0))


@dataclass(frozen=True)
class Comparison:
    """A task's two runs and how to judge them. An example that one run lacks counts as unscored there.

    Attributes:
        cluster: The key that ties related examples together.
        uncalibrated: For each metric that may not gate, why not.
        whole: Whether it holds all of the task's examples, or has proved as much by a sequential test.
        watch: The sequential test that ended it. A test for a fixed size would then be biased, so only this counts.
        labelled: False for traffic, whose outcomes have no score. The `watch` knows what labels there are.
    """

    baseline: Run
    candidate: Run
    policy: Policy
    role: Role = "task"
    cluster: str | None = None
    uncalibrated: dict[str, str] = field(default_factory=dict)
    whole: bool = False
    watch: Watch | None = None
    labelled: bool = True

    @property
    def task(self) -> str:
        return self.candidate.task

    @cached_property
    def outcomes(self) -> list[tuple[Outcome, Outcome]]:
        """Both sides of each example. No error and no name of a class in them gives away a held-out example."""
        joined = self._joined()
        if not any(old.example.split == "heldout" or new.example.split == "heldout" for old, new in joined):
            return joined
        members = ((new.example, counted_classes(old, new)) for old, new in joined)
        aliases = class_aliases(members, [*self.policy.metrics, *self.policy.floors])
        olds, news = (veiled(side, aliases) for side in zip(*joined, strict=True))
        return list(zip(olds, news, strict=True))

    def _joined(self) -> list[tuple[Outcome, Outcome]]:
        unpaired = {outcome.example.id: outcome for outcome in self.candidate.outcomes}
        joined = [
            (old, unpaired.pop(old.example.id) if old.example.id in unpaired else _absent(old))
            for old in self.baseline.outcomes
        ]
        return joined + [(_absent(new), new) for new in unpaired.values()]

    @cached_property
    def slices(self) -> dict[str, Indices]:
        """The places of each slice's examples, `overall` first, which has no variants. A tag on either side counts."""
        members = defaultdict(list)
        for place, (old, new) in enumerate(self.outcomes):
            for name in {*old.example.slices, *new.example.slices}:
                members[name].append(place)
        members.pop(OVERALL, None)
        originals = np.flatnonzero(self._sources == np.arange(len(self.outcomes)))
        return {OVERALL: originals} | {name: np.array(members[name]) for name in sorted(members)}

    @cached_property
    def _sources(self) -> Indices:
        """For a variant, the place of its source. For any other example, its own place."""
        places = {new.example.id: place for place, (_, new) in enumerate(self.outcomes)}
        sources = (source_id(new.example) or new.example.id for _, new in self.outcomes)
        return np.array([places.get(source, place) for place, source in enumerate(sources)], np.intp)

    def clusters_at(self, places: Indices) -> Indices | None:
        return None if self._clusters is None else self._clusters[places]

    @cached_property
    def copies(self) -> Indices | None:
        """The same number for copies of one question. None if there are no copies."""
        examples = (new.example for _, new in self.outcomes)
        return link([copy_key(e) if e.input and source_id(e) is None else None for e in examples])

    @cached_property
    def _clusters(self) -> Indices | None:
        """Examples that share the cluster key or images, or are copies, are dependent. A variant joins its source."""
        shown = [image_key(new.example) if source_id(new.example) is None else "" for _, new in self.outcomes]
        ties: list[list[Any]] = [[images or None for images in shown]] if any(shown) else []
        if (key := self.cluster) is not None:
            ties.append([cluster_of(new.example, key) or cluster_of(old.example, key) for old, new in self.outcomes])
        clusters = self.copies
        if ties:
            clusters = link(*ties, *([] if clusters is None else [clusters.tolist()]))
        return None if clusters is None else clusters[self._sources]

    @cached_property
    def metrics(self) -> list[str]:
        """Every metric that either side has, `score` first."""
        defined = (one.name for run in (self.baseline, self.candidate) for one in definitions(run) if not one.by_class)
        return [*self._means, *sorted({*defined, *self.corpus_values})]

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus.of_pair(self.baseline, self.candidate, self.outcomes, self._clusters, self.policy)

    @cached_property
    def corpus_values(self) -> dict[str, Value]:
        """The corpus metrics that can be compared, over `overall`."""
        return {value.metric: value for value in self.corpus.values(self.slices[OVERALL])}

    @cached_property
    def _means(self) -> list[str]:
        """The metrics that are a mean of the examples' scores."""
        names = set().union(*(o.scores for run in (self.baseline, self.candidate) for o in run.outcomes))
        return [SCORE, *sorted(names - {SCORE})]

    @cached_property
    def floors(self) -> dict[str, float]:
        return floors_of(self.policy, self.metrics)

    def is_quotable(self, place: int) -> bool:
        """Whether a result may show the example at this `place`."""
        old, new = self.outcomes[place]
        return not is_hidden(old.example, new.example)

    def places_in(self, slice: str | None) -> list[int]:
        """The places of a `slice`'s examples, or of all."""
        return list(self.slices[slice or OVERALL].tolist()) if (slice or OVERALL) in self.slices else []

    def failing(self, metric: str | None, slice: str | None) -> list[int]:
        """The places in a `slice` that lost in a `metric` or, if there are none, where the candidate is not right."""
        places = self.places_in(slice)
        if self.watch and (lost := self.watch.losses(metric)):
            return [place for place in places if self.outcomes[place][1].example.id in lost]
        column = self.columns.get(metric or SCORE, self.columns[SCORE])
        lost_here, flawed = column.gains() < 0, abs(column.candidate - (column.sign > 0)) > 0
        return [place for place in places if lost_here[place]] or [place for place in places if flawed[place]]

    def mark(self, place: int) -> str:
        """Hashes of the input at this `place`, and of that input with both sides' outputs."""
        old, new = self.outcomes[place]
        asked = new.example.input or new.example.id
        said = [[(one.text, one.tool_calls) for one in side.generations] for side in (old, new)]
        return f"{input_mark(new.example)}:{digest([asked, said])[:8]}"

    def is_gated(self, metric: str) -> bool:
        """Whether the decision rests on this metric."""
        return metric == SCORE or (self.role == "task" and (self.policy.gates(metric) or metric in self.floors))

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The metrics that can be compared.

        An ungated metric is left out if it has no scale, or only one side has it.
        """
        columns = {}
        for metric in self._means:
            column = self._column(metric)
            sides = np.array([column.baseline, column.candidate])
            outside = np.argwhere(abs(sides - 0.5) > 0.5)
            if len(outside) and self.is_gated(metric):
                raise self._out_of_range(metric, *outside[0])
            if self.is_gated(metric) or not (len(outside) or np.isnan(sides).all(axis=1).any()):
                columns[metric] = column
        return columns

    def _column(self, metric: str) -> Column:
        old, new = self._scores(metric, 0), self._scores(metric, 1)
        # A detail such as a field may apply to some examples only; the score applies to all.
        applies = ~(np.isnan(old) & np.isnan(new)) | self._unscored | (metric == SCORE)
        return Column(old, new, applies, self.policy.sign(metric))

    def _scores(self, metric: str, side: int) -> Floats:
        scores = np.array([both[side].scores.get(metric, np.nan) for both in self.outcomes], float)
        # Built-in scorers always give 0 to 1, whatever range the policy sets for files.
        ours = (self.baseline, self.candidate)[side].manifest
        lowest, highest = (0, 1) if ours else self.policy.ranges.get(metric, (0, 1))
        return np.asarray((scores - lowest) / (highest - lowest), float).round(DECIMALS)

    @cached_property
    def _unscored(self) -> NDArray[np.bool_]:
        return np.array([not (old.scores or new.scores) for old, new in self.outcomes], bool)

    def _out_of_range(self, metric: str, side: int, place: int) -> DataError:
        outcome = self.outcomes[place][side]
        lowest, highest = self.policy.ranges.get(metric, (0, 1))
        return DataError(
            f"{(self.baseline, self.candidate)[side].model}: the {metric} of {outcome.example.id!r} is "
            f"{outcome.scores[metric]:g}, outside {lowest:g} to {highest:g}. Give its scale as "
            f"`gate.ranges: {{{metric}: [LOW, HIGH]}}` in the config, or to `compare` as --range LOW HIGH."
        )


def floors_of(policy: Policy, metrics: Sequence[str]) -> dict[str, float]:
    """The floor of each of these `metrics` that has one under the `policy`. Valid JSON has one by default."""
    validity = next((name for name in ("schema_valid", "json_valid") if name in metrics), None)
    floors: dict[str, float] = {validity: DEFAULT_FLOOR} if validity else {}
    for pattern in sorted(policy.floors, key=lambda pattern: "*" not in pattern):
        floors |= {metric: policy.floors[pattern] for metric in metrics if matches(metric, pattern)}
    floors.pop(GOLD_PROBABILITY, None)
    return floors


def gold_classes(examples: Sequence[Example], metrics: Iterable[str]) -> dict[str, list[str]]:
    """For each of these `metrics` whose golds are a few recurring labels, the label of each of the `examples`."""
    golds = [example.expected for example in examples]
    labels = {SCORE: recurring_labels(golds, in_a_sample=True)}
    for metric in (name for name in metrics if name.startswith(FIELD)):
        values = (gold.get(metric.removeprefix(FIELD)) if isinstance(gold, dict) else None for gold in golds)
        labels[metric] = recurring_labels(["" if value is None else value for value in values], in_a_sample=True)
    return {metric: own for metric, own in labels.items() if own and len(set(own)) < len(own)}


def is_cut_off(outcome: Outcome) -> bool:
    """Whether the token limit cut an output of this `outcome`."""
    return any(generation.finish_reason == "length" for generation in outcome.generations)


def is_handicapped(outcome: Outcome, policy: Policy) -> bool:
    """Whether an `outcome` overflowed, was filtered, was cut or is empty, and lacks full marks under the `policy`."""
    ended_early = any(generation.finish_reason not in ("stop", "error") for generation in outcome.generations)
    is_empty = outcome.output is not None and not any(one.text.strip() or one.tool_calls for one in outcome.generations)
    return (ended_early or is_empty) and policy.merit(SCORE, outcome.scores.get(SCORE)) != 1


def cluster_of(example: Example, key: str) -> str | None:
    """A cluster is named by one of the example's keys, by a dotted path, or by a slice `key:NAME`."""
    value = example.source if key == "source" else lookup(example.extra, key)
    if value is not None and value != "":
        return str(value)
    return next((name for name in example.slices if name.startswith(f"{key}:")), None)


def _absent(other: Outcome) -> Outcome:
    return Outcome(other.example, error="only the other side has this id")


def input_mark(example: Example) -> str:
    """The hash by which the ledger knows an `example`'s input."""
    return digest(example.input or example.id)[:8]
