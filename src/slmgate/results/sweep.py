"""A ladder of quantizations, each gated against full precision."""

from typing import Literal

from msgspec import Struct

from slmgate.results.decision import Reason, Row
from slmgate.results.device import Resources


class Rung(Struct, frozen=True, kw_only=True):
    """One build. `rows` are its critical rows; `proven` says that each rules out a drop beyond the tolerance."""

    quantization: str
    path: str
    decision: Literal["pass", "warn", "block", "inconclusive"]
    passes: bool
    proven: bool
    reasons: list[Reason]
    rows: list[Row]
    agreement: float | None
    resources: Resources


class Sweep(Struct, frozen=True, kw_only=True):
    """`rungs` go from the largest file to the smallest. `smallest` names the smallest that passes."""

    format: int = 1
    checkpoint: str
    reference: str
    reference_resources: Resources
    rungs: list[Rung]
    smallest: str | None
    proven: bool
