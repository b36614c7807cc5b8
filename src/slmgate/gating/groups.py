"""Finds the untagged group of examples in which losses concentrate."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import log
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from slmgate.gating.traits import MARKS, MEASURES, Marks, Measures
from slmgate.records import Example
from slmgate.stats.significance import log_enrichment_p

FALSE_FIND_RATE = 0.05
_FEWEST = 4
_MOST_CUTS = 40
_MOST_SEARCHED = 3_000


class Group(Struct, frozen=True, kw_only=True):
    """`lost` of the `total_lost` losses, and `size` of the `total` examples, match the `description`.

    With `within`, all four counts are of that slice alone.
    """

    description: str
    lost: int
    size: int
    total_lost: int
    total: int
    within: str | None = None


class _Marked(NamedTuple):
    source: Marks
    description: str

    def holds(self, example: Example) -> bool:
        return self.description in self.source(example)


class _Beyond(NamedTuple):
    source: Measures
    phrases: tuple[str, str]
    cut: float
    above: bool

    @property
    def description(self) -> str:
        return self.phrases[self.above].replace("{}", f"{self.cut:,.10g}")

    def holds(self, example: Example) -> bool:
        value = self.source(example).get(self.phrases)
        return value is not None and (value > self.cut) == self.above


class _Tally(NamedTuple):
    """`hits` of the `size` examples in a group were lost."""

    group: _Marked | _Beyond
    hits: int
    size: int


def find_group(examples: Sequence[Example], lost: Sequence[bool]) -> Group | None:
    """The group with the most surprising share of the losses, if that survives a correction for all groups tried.

    If a slice explains the losses better than any group, the search continues inside that slice. It would not help
    to report that German losses contain the word "bitte".
    """
    losses = [example for example, is_lost in zip(examples, lost, strict=True) if is_lost]
    others = [example for example, is_lost in zip(examples, lost, strict=True) if not is_lost]
    return _search(losses, others, None) if len(losses) >= _FEWEST and others else None


def _search(losses: list[Example], others: list[Example], within: str | None) -> Group | None:
    # Sampling losses and other examples separately keeps the test exact, and the search fast on a large set.
    some_losses, some_others = (Random(0).sample(kind, min(len(kind), _MOST_SEARCHED)) for kind in (losses, others))
    marked, total = len(some_losses), len(some_losses) + len(some_others)
    tried = [
        *(found for marks in MARKS for found in _marked(marks, some_losses, some_others)),
        *(found for measures in MEASURES for found in _beyond(measures, some_losses, some_others)),
    ]
    tagged = list(_marked(_slices, some_losses, some_others))

    def log_p(tally: _Tally) -> float:
        return log_enrichment_p(tally.hits, tally.size, marked, total)

    if not tried:
        return None
    strongest = min(tried, key=log_p)
    corrected = log_p(strongest) + log(len(tried))
    if corrected > log(FALSE_FIND_RATE):
        return None
    if tagged and log_p(rival := min(tagged, key=log_p)) <= corrected:
        tag = rival.group
        inside = f"{within} and {tag.description}" if within else tag.description
        return _search(list(filter(tag.holds, losses)), list(filter(tag.holds, others)), inside)
    best = strongest.group
    hits = sum(map(best.holds, losses))
    return Group(
        description=best.description,
        lost=hits,
        size=hits + sum(map(best.holds, others)),
        total_lost=len(losses),
        total=len(losses) + len(others),
        within=within,
    )


def _slices(example: Example) -> set[str]:
    return set(example.slices)


def _marked(marks: Marks, losses: list[Example], others: list[Example]) -> Iterator[_Tally]:
    hits = Counter(mark for example in losses for mark in marks(example))
    sizes = hits + Counter(mark for example in others for mark in marks(example))
    for mark, size in sorted(sizes.items()):
        if _FEWEST <= size < len(losses) + len(others):
            yield _Tally(_Marked(marks, mark), hits[mark], size)


def _beyond(measures: Measures, losses: list[Example], others: list[Example]) -> Iterator[_Tally]:
    """For each measure and each threshold, the groups below and above it."""
    measured = defaultdict(list)
    for place, example in enumerate(losses + others):
        for phrases, value in measures(example).items():
            measured[phrases].append((value, place < len(losses)))
    for phrases, rows in measured.items():
        values, lost = np.array(rows).T
        cuts = np.unique(values)
        if len(cuts) > _MOST_CUTS:
            cuts = np.unique(np.quantile(values, np.linspace(0, 1, _MOST_CUTS + 1), method="lower"))
        for cut in cuts[:-1].tolist():
            for above, inside in enumerate([values <= cut, values > cut]):
                if (size := int(inside.sum())) >= _FEWEST:
                    yield _Tally(_Beyond(measures, phrases, cut, bool(above)), int(lost[inside].sum()), size)
