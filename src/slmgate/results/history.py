"""Stored runs: listed, queried, followed over time, and bisected."""

from typing import Any, Literal

from msgspec import Struct

from slmgate.records import Manifest
from slmgate.results.base import Result
from slmgate.results.decision import Row


class ListedRun(Struct, frozen=True, kw_only=True):
    """`errors` counts the examples with no score. They are in `n`, and not in the mean `score`."""

    id: str
    model: str
    task: str
    dataset: str
    time: str
    n: int
    errors: int
    score: float | None
    manifest: Manifest | None


class RunList(Result, frozen=True, kw_only=True):
    format: int = 1
    runs: list[ListedRun]

    _main_table = "runs"


class QueryResult(Result, frozen=True, kw_only=True):
    format: int = 1
    columns: list[str]
    rows: list[dict[str, Any]]

    _main_table = "rows"


class Point(Struct, frozen=True, kw_only=True):
    """A metric's mean in one run, over `n` scored examples; `missing` more have no score.

    `change` compares it with the task's previous run that has a value, if the two can be compared.
    `output` is that of the one example, if one was asked for.
    """

    run: str
    model: str
    task: str
    time: str
    value: float | None
    n: int
    missing: int
    dataset: str
    dataset_changed: bool = False
    scorers_changed: bool = False
    change: Row | None = None
    output: str | None = None


class Fall(Struct, frozen=True, kw_only=True):
    """The first run of a task that is below an earlier one, `against`. For one example there is no test, or `row`.

    `p` is the row's, corrected for the number of comparisons.
    """

    task: str
    run: str
    model: str
    time: str
    against: str
    row: Row | None = None
    p: float | None = None


class History(Result, frozen=True, kw_only=True):
    format: int = 1
    metric: str
    slice: str
    example: str | None
    points: list[Point]
    falls: list[Fall]

    _main_table = "points"


class Probe(Struct, frozen=True, kw_only=True):
    """One checkpoint against the good one. `position` counts from 1."""

    position: int
    model: str
    verdict: Literal["good", "bad", "unknown"]
    why: list[str]
    runs: list[str]


class Bisection(Result, frozen=True, kw_only=True):
    """`suspects` are the models that may be the first bad one. There is only one unless some got no verdict."""

    format: int = 1
    result: Literal["found", "all-good", "inconclusive"]
    first_bad: str | None
    last_good: str
    suspects: list[str]
    models: list[str]
    probes: list[Probe]

    _main_table = "probes"
