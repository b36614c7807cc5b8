"""A ladder of quantizations, each gated against full precision."""

from typing import Literal

from msgspec import Struct

from slmgate.results.base import PassOrFail
from slmgate.results.decision import OnTarget, Reason, Row
from slmgate.results.device import Resources


class Confirmation(Struct, frozen=True, kw_only=True):
    """A build's decision on the held-out split, with its critical rows."""

    decision: Literal["pass", "warn", "block", "inconclusive"]
    reasons: list[Reason]
    rows: list[Row]


class Rung(Struct, frozen=True, kw_only=True):
    """One build. `rows` are its critical rows; `proven` says that each rules out a drop beyond the tolerance.

    `remedy_for` names the blocked build that this one tries to fix. If `heldout` does not pass, it sets `decision`.
    """

    quantization: str
    path: str
    decision: Literal["pass", "warn", "block", "inconclusive"]
    passes: bool
    proven: bool
    reasons: list[Reason]
    rows: list[Row]
    agreement: float | None
    resources: Resources
    targets: list[OnTarget] = []
    remedy_for: str | None = None
    heldout: Confirmation | None = None

    @property
    def deciding_reasons(self) -> list[Reason]:
        """The reasons behind `decision`."""
        return self.heldout.reasons if self.heldout and not self.passes else self.reasons


class Sweep(PassOrFail, frozen=True, kw_only=True):
    """`rungs` go from the largest file to the smallest. `smallest` names the smallest that passes."""

    format: int = 1
    checkpoint: str
    reference: str
    reference_resources: Resources
    rungs: list[Rung]
    smallest: str | None
    proven: bool

    _main_table = "rungs"

    def _faults(self) -> list[str]:
        rungs = [
            f"{rung.quantization}: {reason.message}" for rung in self.rungs for reason in rung.deciding_reasons[:1]
        ]
        return [] if self.smallest else [f"No quantization of {self.checkpoint} passes.", *rungs]
