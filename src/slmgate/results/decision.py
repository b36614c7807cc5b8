"""A gate's decision and the evidence for it. What was not measured is None."""

from typing import Any, Literal

from msgspec import Struct

from slmgate.records import Manifest, Message, Pinned
from slmgate.results.base import PassOrFail
from slmgate.results.checklist import Requirement
from slmgate.results.device import Agreement, Budget, ContextCheck, Diagnosis, Divergence, FirstDifference, Resources
from slmgate.results.judging import Calibration
from slmgate.results.shadow import Shadow
from slmgate.results.waiver import Waiver

Level = Literal["block", "inconclusive", "warn", "note"]
Ruling = Literal["pass", "warn", "block", "inconclusive"]
Verdict = Literal[
    "underpowered", "improved", "regressed", "minor-regression", "possible-regression", "no-significant-change"
]
HELDOUT_CAUSE = "heldout-cause"
"""The rule of the only reason that may quote a held-out example."""


class Side(Struct, frozen=True, kw_only=True):
    """The baseline or the candidate, with a manifest for each task. `cut_off` outputs hit the token limit."""

    model: str
    weights_sha256: str | None = None
    pinned: Pinned | None = None
    runs: list[str] = []
    manifests: dict[str, Manifest] = {}
    cut_off: int = 0


class Reason(Struct, frozen=True, kw_only=True):
    """One finding of a rule. `examples` holds every id of which the message names the first few.

    `amount` is how far a block went beyond what is allowed or, for a drop, its size.
    `waiver` has turned it into a warning. `standing` is the earlier decision that it was carried over from.
    """

    level: Level
    rule: str
    task: str | None = None
    metric: str | None = None
    slice: str | None = None
    message: str
    examples: tuple[str, ...] = ()
    amount: float | None = None
    waiver: Waiver | None = None
    standing: str | None = None
    check: str | None = None
    advice: str | None = None


class Row(Struct, frozen=True, kw_only=True):
    """One task, metric and slice. `delta` is candidate minus baseline.

    `p` is the one-sided p-value of a drop, used in Holm's correction. `mcnemar_p` is exact and two-sided.
    `n` includes the `missing` pairs. The means leave them out, and the interval covers any scores they could have.
    """

    task: str
    metric: str
    slice: str
    n: int
    baseline: float | None
    candidate: float | None
    delta: float | None
    lo: float | None
    hi: float | None
    p: float | None
    worse: int
    better: int
    verdict: Verdict
    critical: bool
    marginal: bool
    mcnemar_p: float | None = None
    max_drop: float = 0.02
    missing: int = 0
    lower_is_better: bool = False
    canary: bool = False
    of_class: str | None = None  # Set for the metric of one class, such as `recall.spam`.

    @property
    def open_drop(self) -> float:
        """The largest drop that the interval leaves possible."""
        # A plain bootstrap of a few equal scores has no width, which proves nothing.
        if self.lo is None or self.hi is None or (self.verdict == "underpowered" and self.lo == self.hi):
            return 1.0
        return max(0.0, self.hi if self.lower_is_better else -self.lo)


class SideAnswer(Struct, frozen=True, kw_only=True):
    """One side of a changed example."""

    output: str | None
    score: float | None
    reason: str | None = None
    finish_reason: str | None = None


class Change(Struct, frozen=True, kw_only=True):
    """An example that the two sides score differently. `metrics` maps each metric that moved to its change.

    `classes` are those whose counts it moved, or else its gold if that is a label.
    """

    task: str
    id: str
    baseline: SideAnswer
    candidate: SideAnswer
    worse: bool
    input: str | list[Message] | None = None
    expected: Any = None
    slices: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    heldout: bool = False
    classes: tuple[str, ...] = ()


class Difference(Struct, frozen=True, kw_only=True):
    """An input in which the two manifests differ, such as `model.settings.dtype`. No `task` means every task."""

    key: str
    baseline: Any
    candidate: Any
    task: str | None = None


class Explanation(Struct, frozen=True, kw_only=True):
    """What a regression's losses have in common, or the outputs in which two builds disagree."""

    task: str
    kind: Literal["field", "failure", "confusion", "group", "disagreement"]
    message: str


class Rank(Struct, frozen=True, kw_only=True):
    """A model's place on a task, with Wilson's interval for its score, and its paired row against the best model."""

    task: str
    rank: int
    model: str
    run: str
    score: float | None
    lo: float | None
    hi: float | None
    against_best: Row | None


class DeviceFigures(Struct, frozen=True, kw_only=True):
    """What the device lane measured. Its fields are those of a `Decision` too."""

    agreement: list[Agreement] | None = None
    noise_floor: Agreement | None = None
    first_differences: list[FirstDifference] | None = None
    divergence: list[Divergence] | None = None
    resources: Resources | None = None
    context: ContextCheck | None = None


class OnTarget(Struct, frozen=True, kw_only=True):
    """The candidate on one target, with its critical `rows`. If the target failed, `error` says how.

    `id` is its own decision in the ledger. `agreement` is the share of outputs that equal the reference's.
    """

    name: str
    address: str
    decision: Ruling
    id: str | None = None
    rows: list[Row] = []
    agreement: float | None = None
    resources: Resources | None = None
    budgets: list[Budget] = []
    error: str | None = None


class Decision(PassOrFail, frozen=True, kw_only=True):
    """Whether the candidate may replace the baseline, and why.

    `requirements` is the checklist, with what this command could not test as open and not `tested`.
    `open_drop` is the largest drop that the critical rows leave open, and `proven` says that each of them rules out
    a drop beyond its tolerance. `pooled` is the score over all of a suite's tasks together.
    With several `targets`, the reasons and requirements are those of all, and the rest is the worst one's.
    `id` and `command` are set on a decision that is in the ledger, and `status_command` lists what its candidate
    still needs. `heldout_tries` counts the other candidates that were tried on the held-out split before.
    """

    format: int = 1
    decision: Ruling
    policy: dict[str, Any]
    baseline: Side
    candidate: Side
    requirements: list[Requirement] = []
    reasons: list[Reason]
    rows: list[Row]
    changed: list[Change]
    heldout_changed: int = 0
    stopped: Literal["smoke", "early"] | None = None
    explanations: list[Explanation] = []
    differences: list[Difference] = []
    calibrations: list[Calibration] = []
    agreement: list[Agreement] | None = None
    noise_floor: Agreement | None = None
    first_differences: list[FirstDifference] | None = None
    divergence: list[Divergence] | None = None
    resources: Resources | None = None
    context: ContextCheck | None = None
    budgets: list[Budget] = []
    targets: list[OnTarget] = []
    doctor: Diagnosis | None = None
    shadow: Shadow | None = None
    open_drop: float | None = None
    proven: bool = False
    pooled: Row | None = None
    waivers: list[Waiver] = []
    heldout_tries: int | None = None
    id: str | None = None
    command: str | None = None
    status_command: str | None = None

    _main_table = "rows"

    @property
    def passed(self) -> bool:
        """True for `pass` and `warn`, and False for `block` and `inconclusive`. This is also the truth value."""
        return self.decision in ("pass", "warn")

    def _faults(self) -> list[str]:
        return [] if self.passed else [self._text()]

    def _facts(self) -> dict[str, str]:
        grave = [reason for reason in self.reasons if reason.level == self.decision]
        causes = list(dict.fromkeys(" in ".join(filter(None, [one.rule, one.slice])) for one in grave))
        facts = {"decision": self.decision, "candidate": self.candidate.model, "baseline": self.baseline.model}
        why = {"because": "; ".join([*causes[:3], "..."] if causes[3:] else causes)} if causes else {}
        return {name: repr(text) for name, text in (facts | why).items()}
