"""A chain of models, each compared with the one before it."""

from typing import Literal

from msgspec import Struct

from slmgate.results.base import Check
from slmgate.results.decision import Reason, Row
from slmgate.results.device import Agreement, Diagnosis, FindingKind, FirstDifference

Status = Literal["start", "sound", "changed", "harm", "inconclusive"]
CauseKind = Literal[
    FindingKind,
    "lost-adapter",
    "prompting",
    "cut-prompts",
    "context",
    "quantization",
    "precision",
    "runtime",
    "weights",
]


class Cause(Struct, frozen=True, kw_only=True):
    """Why a stage does harm. `before` and `after` show the place in the two stages, where there is one."""

    kind: CauseKind
    message: str
    before: str | None = None
    after: str | None = None


class Stage(Struct, frozen=True, kw_only=True):
    """One model of the chain. The fields after `runs` compare it with the stage before.

    Attributes:
        name: The name as it was given, or the path of a stage that was rebuilt.
        kind: What the stage is, such as `adapter` or `GGUF Q4_K_M`.
        status: `changed` says that more outputs differ than the runtime's noise explains, but no drop was shown.
        scores: The mean score of each task.
        rows: The overall row of each task, and each row that blocks.
        reasons: The reasons for which the gate would not pass this stage against the one before.
        agreement: The share of identical greedy outputs, over all tasks.
        noise_floor: The stage's agreement with itself. It is measured only if some outputs differ.
    """

    name: str
    kind: str
    status: Status
    scores: dict[str, float | None]
    runs: list[str]
    causes: list[Cause] = []
    rows: list[Row] = []
    reasons: list[Reason] = []
    agreement: Agreement | None = None
    noise_floor: Agreement | None = None
    first_differences: list[FirstDifference] = []
    doctor: Diagnosis | None = None


class Trace(Check, frozen=True, kw_only=True):
    """What `trace` found.

    Attributes:
        outcome: `cumulative` says that no single step does harm, but the last stage is worse than the first.
        first_bad: The name of the first stage that does harm.
        rows: The last stage against the first, as in a `Stage`.
        reasons: The reasons for which the gate would not pass the last stage against the first.
        notes: What is wrong with the first stage already.
    """

    format: int = 1
    outcome: Literal["sound", "harm", "cumulative", "inconclusive"]
    first_bad: str | None
    stages: list[Stage]
    rows: list[Row]
    reasons: list[Reason]
    notes: list[str] = []

    _main_table = "stages"

    def _faults(self) -> list[str]:
        if self.outcome == "sound":
            return []
        found = [f"{stage.name}: {one.message}" for stage in self.stages for one in stage.causes or stage.reasons]
        return found or [reason.message for reason in self.reasons]
