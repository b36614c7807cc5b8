"""Evaluation examples that were found in training data."""

from msgspec import Struct

from slmgate.results.base import Check


class Occurrence(Struct, frozen=True):
    file: str
    line: int


class Match(Struct, frozen=True, kw_only=True):
    """An example and the first place that holds it.

    `text` is the shared wording, normalized; a held-out example has none unless it was asked for.
    `count` is the number of training lines or rows that match, and `others` the first few after this one.
    """

    id: str
    file: str
    line: int
    dataset: str
    text: str | None = None
    count: int = 1
    others: list[Occurrence] = []


class CheckedSet(Struct, frozen=True, kw_only=True):
    dataset: str
    n: int
    flagged: int


class Cleaned(Struct, frozen=True, kw_only=True):
    file: str
    removed: int


class OverlapReport(Check, frozen=True, kw_only=True):
    format: int = 1
    ngram: int
    training: list[str]
    datasets: list[CheckedSet]
    flagged: list[Match]
    cleaned: Cleaned | None = None

    _main_table = "flagged"

    def _faults(self) -> list[str]:
        counts = [f"{d.dataset}: {d.flagged:,} of {d.n:,} examples are in the training data." for d in self.datasets]
        places = [f"{match.id} is in {match.file}, line {match.line}." for match in self.flagged[:10]]
        return counts + places if self.flagged else []
