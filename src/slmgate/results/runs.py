"""Summaries of runs."""

from typing import Any

from msgspec import Struct

from slmgate.records import Manifest, Message
from slmgate.results.base import PassOrFail, Result
from slmgate.results.decision import Rank

_MOST_SHOWN = 4


class SliceScore(Struct, frozen=True, kw_only=True):
    """The mean `score` of a slice's scored examples, with Wilson's interval.

    If some examples have no score, `possible` is the range of the mean of all, if those scored 0 or 1.
    """

    slice: str
    n: int
    score: float | None
    lo: float | None
    hi: float | None
    possible: tuple[float, float] | None = None


class Holding(Struct, frozen=True, kw_only=True):
    """Of the `n` variants of one kind whose source got a full score, `held` got a full score too."""

    kind: str
    n: int
    held: int


class RunSummary(Result, frozen=True, kw_only=True):
    """`errors` counts the examples with no score. They are in `n`, and in no mean.

    `ran_on` counts the outputs that go on to a question of their own. `class_metrics` names those of `metrics` that
    are of one class.
    """

    id: str
    model: str
    task: str
    dataset: str
    time: str
    n: int
    errors: int
    first_error: str | None
    cut_off: int
    context_overflows: int
    generated: int
    reused: int
    metrics: dict[str, float]
    slices: list[SliceScore]
    failures: dict[str, int]
    confusion: dict[str, dict[str, int]] | None
    manifest: Manifest | None
    robustness: list[Holding] = []
    ran_on: int = 0
    class_metrics: list[str] = []

    _main_table = "slices"

    def _facts(self) -> dict[str, str]:
        shown = {name: repr(getattr(self, name)) for name in ("id", "model", "task", "n", "errors")}
        return shown | ({"score": f"{self.metrics['score']:.3f}"} if "score" in self.metrics else {})


class RunReport(PassOrFail, frozen=True, kw_only=True):
    format: int = 1
    runs: list[RunSummary]
    ranking: list[Rank] = []

    _main_table = "runs"

    def _faults(self) -> list[str]:
        """Low scores are no fault here, since there is no baseline. Missing scores are."""
        return [
            f"{run.model} on {run.task}: {run.errors:,} of {run.n:,} examples have no score. First: {run.first_error}"
            for run in self.runs
            if run.errors
        ]

    def _facts(self) -> dict[str, str]:
        scores = {f"{run.model} on {run.task}": run.metrics.get("score") for run in self.runs[:_MOST_SHOWN]}
        shown = {name: "None" if score is None else f"{score:.3f}" for name, score in scores.items()}
        errors = {} if self.passed else {"errors": str(sum(run.errors for run in self.runs))}
        return (shown if len(self.runs) <= _MOST_SHOWN else super()._facts()) | errors


class ShownExample(Struct, frozen=True, kw_only=True):
    id: str
    slices: tuple[str, ...]
    input: str | list[Message]
    expected: Any
    output: str | None
    finish_reason: str | None
    scores: dict[str, float]
    extracted: Any
    reason: str | None


class RunDetail(Result, frozen=True, kw_only=True):
    """A stored run, and the examples that were asked for."""

    format: int = 1
    run: RunSummary
    examples: list[ShownExample]

    _main_table = "examples"
