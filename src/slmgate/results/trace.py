"""A chain of models, each compared with the one before it."""

from typing import Any, Literal

from msgspec import Struct

from slmgate.records import Message
from slmgate.results.base import PassOrFail
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Reason, Row
from slmgate.results.device import Agreement, Diagnosis, FindingKind, FirstDifference

Status = Literal["start", "sound", "changed", "harm", "inconclusive"]
Outcome = Literal["sound", "harm", "cumulative", "inconclusive"]
CauseKind = Literal[
    FindingKind,
    "lost-adapter",
    "other-weights",
    "training-prompt",
    "images",
    "rope",
    "prompting",
    "cut-prompts",
    "context",
    "quantization",
    "precision",
    "runtime",
    "weights",
]


class Cause(Struct, frozen=True, kw_only=True):
    """Why a stage does harm.

    Attributes:
        detail: Which fault of its kind it is, such as `scale` or `checkpoint` for `other-weights`.
        before: The place in the earlier stage, where there is one. `after` is the same place in this stage.
    """

    kind: CauseKind
    message: str
    detail: str | None = None
    before: str | None = None
    after: str | None = None


class Kept(Struct, frozen=True, kw_only=True):
    """The share of the fine-tune's update that a group of tensors kept, with its standard error."""

    group: str
    kept: float
    error: float


class WeightsFound(Struct, frozen=True, kw_only=True):
    """A stage's weights against those of the first stage.

    Attributes:
        kept: The share of the update that the matched tensors kept. It needs a known base.
        error: The standard error of `kept`.
        compared: The share of the update that lies in the matched tensors.
        noise: The rest of the difference, as a share of the weights' size.
        tensors: How many tensors were compared.
        unmatched: The tensors of the first stage that were not.
    """

    kept: float | None = None
    error: float | None = None
    groups: list[Kept] = []
    compared: float | None = None
    noise: float | None = None
    tensors: int = 0
    unmatched: list[str] = []


class Stage(Struct, frozen=True, kw_only=True):
    """One model of the chain. The fields after `runs` compare it with the stage before.

    Attributes:
        name: The name as it was given, or the path of a stage that was rebuilt.
        kind: What the stage is, such as `adapter` or `GGUF Q4_K_M`.
        status: `changed` says that more outputs differ than the runtime's noise explains, but no drop was shown.
        scores: The mean score of each task. It is empty if no answers were compared.
        task: The task that broke in this stage, or else the largest. Its score is the one to show.
        kept: The share of the fine-tune's update that this stage's weights kept, where that is known.
        rows: The overall row of each task that broke, or else of every task, and then each row that blocks.
        reasons: The reasons for which the gate would not pass this stage against the one before.
        agreement: The share of identical greedy outputs, in the tasks of `rows`.
        noise_floor: The stage's agreement with itself. It is measured only if some outputs differ.
    """

    name: str
    kind: str
    status: Status
    scores: dict[str, float | None] = {}
    runs: list[str] = []
    task: str | None = None
    kept: float | None = None
    weights: WeightsFound | None = None
    causes: list[Cause] = []
    rows: list[Row] = []
    reasons: list[Reason] = []
    agreement: Agreement | None = None
    noise_floor: Agreement | None = None
    first_differences: list[FirstDifference] = []
    doctor: Diagnosis | None = None


class ChangedAnswer(Struct, frozen=True, kw_only=True):
    """An input with its answers `before` and `after` the step that the trace is about."""

    task: str
    id: str
    input: str | list[Message]
    expected: Any = None
    before: str
    after: str


class Fixed(Struct, frozen=True, kw_only=True):
    """The mended copy, and what was done to it. The other fields are those of its own `Trace`."""

    path: str
    changes: list[str]
    outcome: Outcome
    summary: str
    evidence: list[str] = []
    notes: list[str] = []
    next: list[str] = []


class Trace(PassOrFail, frozen=True, kw_only=True):
    """What `trace` found. If it was asked to mend, it passes only if the mended copy is sound.

    Attributes:
        outcome: `cumulative` says that no single step does harm, but the last stage is worse than the first.
        first_bad: The name of the first stage that does harm.
        summary: What is wrong, or what is ruled out.
        evidence: What the files, the weights and the answers show, in a sentence each.
        changed: Two answers that changed, from the task that broke.
        next: What to do.
        warnings: What is wrong if the last stage is used in a way that the trace cannot see.
        notes: What was not compared, what a pass does not show, and what is wrong with the first stage already.
        inputs: Whether the answers were to rows of the `training` file, the user's `own` others, or `built-in` ones.
        task: The task that broke first, or else the largest.
        rows: The last stage against the first, as in a `Stage`. So are `reasons` and `agreement`.
        requirements: The checklist of the last stage against the first.
    """

    format: int = 1
    outcome: Outcome
    first_bad: str | None
    summary: str = ""
    evidence: list[str] = []
    changed: list[ChangedAnswer] = []
    next: list[str] = []
    warnings: list[Cause] = []
    notes: list[str] = []
    fix_asked: bool = False
    fixed: Fixed | None = None
    inputs: Literal["training", "own", "built-in"] = "own"
    task: str | None = None
    stages: list[Stage]
    rows: list[Row]
    reasons: list[Reason]
    agreement: Agreement | None = None
    requirements: list[Requirement] = []

    _main_table = "stages"

    @property
    def final_outcome(self) -> Outcome:
        """The outcome that the exit status goes by: that of the mended copy, if one was asked for."""
        if self.fixed:
            return self.fixed.outcome
        return "inconclusive" if self.fix_asked and self.outcome == "sound" else self.outcome

    def _faults(self) -> list[str]:
        told = self.fixed or self
        return [] if self.final_outcome == "sound" else [told.summary, *told.evidence, *told.next]
