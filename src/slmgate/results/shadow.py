"""What a shadow found in unlabelled traffic, and what it needs next."""

from typing import Any, Literal

from msgspec import Struct

State = Literal["pass", "block", "labels", "outputs", "traffic"]
"""The verdict, or what it waits for: labels from a person, outputs from the models, or a longer log."""


class Differing(Struct, frozen=True, kw_only=True):
    """The two models' answers differ in `differ` of the `n` visited rows of a slice, or in a field of that many."""

    name: str
    n: int
    differ: int


class Transition(Struct, frozen=True, kw_only=True):
    """In `count` rows, one answer of the baseline turned into one answer of the candidate."""

    baseline: str
    candidate: str
    count: int


class Floor(Struct, frozen=True, kw_only=True):
    """Both sides' rates, over `n` rows, of a metric that needs no label."""

    metric: str
    floor: float
    n: int
    baseline: float
    candidate: float


class Setup(Struct, frozen=True, kw_only=True):
    """What a shadow was asked to do, with absolute paths, so that it can be opened again.

    `options` are its `RunOptions`, or None if they held Python values, which cannot be stored.
    """

    candidate: str
    baseline: str | None = None
    traffic: str
    options: dict[str, Any] | None = {}
    critical: tuple[str, ...] = ()
    columns: dict[str, Any] = {}
    reading: dict[str, Any] = {}
    judge_audit: float | None = None


class Shadow(Struct, frozen=True, kw_only=True):
    """`inputs`, `differ`, `labelled`, `skipped` and `judged` count distinct inputs that both models were asked.

    `rows` counts the rows of the log, and `visited` those that the tests have read, repeats included.
    `next` holds the ids to label now. `labels_left` and `traffic_needed` (in rows) are estimates.
    `group` describes untagged inputs in which the disagreements gather.
    """

    inputs: int
    differ: int
    labelled: int
    next: list[str]
    state: State
    rows: int
    visited: int
    skipped: int = 0
    judged: int = 0
    labels_left: int | None = None
    traffic_needed: int | None = None
    slices: list[Differing] = []
    fields: list[Differing] = []
    transitions: list[Transition] = []
    group: str | None = None
    floors: list[Floor] = []
    labels_file: str
    sheet: str | None = None
    setup: Setup
