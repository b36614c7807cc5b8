"""How well a judge agrees with people. What was not measured is None."""

from typing import Any, Literal

from msgspec import Struct


class Rate(Struct, frozen=True, kw_only=True):
    """`count` of `n`, with Wilson's 95% interval."""

    count: int
    n: int
    rate: float
    lo: float
    hi: float


class Accord(Struct, frozen=True, kw_only=True):
    """One set of verdicts against people's labels. `confusion` counts by label, then by verdict."""

    n: int
    right: int
    agreement: float
    agreement_lo: float
    agreement_hi: float
    kappa: float | None
    kappa_lo: float | None
    kappa_hi: float | None
    confusion: dict[str, dict[str, int]]


class PassRate(Struct, frozen=True, kw_only=True):
    """A side's pass rate as the judge gives it, and corrected for the judge's measured errors."""

    side: Literal["baseline", "candidate"]
    raw: float
    corrected: float | None
    lo: float | None
    hi: float | None


class Calibration(Accord, frozen=True, kw_only=True):
    """The top-level figures are for the first order. `combined` counts a contradiction as a tie, as a gate does.

    `position_bias` is the share of picks that went to the answer shown first.
    `length_bias` is the share of the judge's errors that favour length. Both are 0.5 without bias.
    `key` identifies the exact judge and `pinned` describes it. Verdicts read from a file have neither.
    `refusal` says why the judge may not gate.
    """

    format: int = 1
    mode: Literal["rubric", "pairwise"] | None = None
    order_consistency: float | None = None
    consistent: Rate | None = None
    swapped: Accord | None = None
    combined: Accord | None = None
    position_bias: Rate | None = None
    length_bias: Rate | None = None
    unreadable: int = 0
    unlabelled: int = 0
    judge: str | None = None
    key: str | None = None
    pinned: dict[str, Any] | None = None
    labels_sha256: str | None = None
    file: str | None = None
    refusal: str | None = None
    task: str | None = None
    pass_rates: list[PassRate] = []


class JudgeSample(Struct, frozen=True, kw_only=True):
    """A sheet of outputs for people to label, with the model names hidden."""

    file: str
    mode: Literal["rubric", "pairwise"]
    n: int
