"""What the ledger keeps: its entries, the failures that stand, and the content of slmgate.lock."""

from typing import Any, Literal

from msgspec import Struct

from slmgate.records import Pinned, Prompting, Split
from slmgate.results.base import Result
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Reason, Ruling
from slmgate.results.waiver import Waiver

LEDGER_FOLDER = "slmgate-ledger"


class GatedTask(Struct, frozen=True, kw_only=True):
    """One task of a decision, with hashes of all that a later edit could change.

    Attributes:
        n: The number of examples, without variants.
        terms: A hash of the task's policy and of the keys that say how it is scored.
        scorers_after: What `scorers` was when the scoring had ended. A function's hash follows a cache that it fills.
        work: The options that find the task again, or None if nothing can.
        overridden: Whether flags replaced a part of a configured task, such as its scorer.
        traffic: The log that was run in place of the task's examples.
        log_entry: If the task's data is a log that has no labels, a hash of the task's entry in the config.
    """

    run: str
    baseline_run: str | None
    dataset_sha256: str
    split: Split
    n: int
    prompting: str | None
    baseline_prompting: str | None
    scorers: str | None
    terms: str | None
    work: dict[str, Any] | None
    scorers_after: str | None = None
    overridden: bool = False
    log_entry: str | None = None
    traffic: str | None = None
    heldout: bool = False
    score: float | None = None
    baseline_score: float | None = None


class Entry(Struct, frozen=True, kw_only=True):
    """One decision in the ledger. `slmgate show ID` prints all of it.

    `candidate` and `baseline` are names, and the fingerprints say which models they were.
    `reasons` are those above a note. `requirements` are as they were found, before any waiver.
    `address` is a hash of where the candidate was reached, if its weights were only declared.
    `target` is a hash of the settings of the listed target that it ran on, and `training` one of its training data.
    """

    id: str
    time: str
    command: str
    decision: Ruling
    candidate: str
    baseline: str
    candidate_fingerprint: str
    baseline_fingerprint: str | None
    tasks: dict[str, GatedTask]
    reasons: list[Reason] = []
    requirements: list[Requirement] = []
    open_drop: float | None = None
    proven: bool = False
    address: str | None = None
    target: str | None = None
    training: str | None = None
    shows_heldout: bool = False


class DecisionList(Result, frozen=True, kw_only=True):
    """The ledger's entries, oldest first."""

    format: int = 1
    decisions: list[Entry]

    _main_table = "decisions"


class Failure(Struct, frozen=True, kw_only=True):
    """A requirement that some weights failed. It holds no example's text.

    Attributes:
        fingerprint: The candidate's weights, template and settings.
        baseline_fingerprint: The model that it was compared with, if that is known.
        any_baseline: Whether it stands whatever the baseline is, as after a comparison with a build's own reference.
        promptings: For each task that it is about, the hashes of the baseline's and the candidate's prompts.
        configured: Whether its task was one of the config's.
        dataset: The name of the labelled dataset that showed it. A log has none.
        outputs: For some of the examples that failed, a hash of the input and one of both outputs, as `INPUT:OUTPUTS`.
        target: A hash of the settings of the listed target that it ran on.
    """

    id: str
    requirement: Requirement
    model: str
    time: str
    fingerprint: str
    baseline_fingerprint: str | None
    any_baseline: bool = False
    promptings: dict[str, tuple[str | None, str | None]] = {}
    configured: bool = False
    dataset: str | None = None
    outputs: str = ""
    target: str | None = None


class Failures(Struct, frozen=True, kw_only=True):
    """What one decision adds to the record of some weights: new failures, and the ids of those that it lifted."""

    format: int = 1
    failures: list[Failure] = []
    lifted: list[str] = []


# Earlier scores may be on other examples, so the few highest are all compared on today's.
BEST_FEW = 3


class PromotedScore(Struct, frozen=True, kw_only=True):
    """What a model that was once the baseline scored on a task. `test_sha256` covers the examples and the scorers."""

    model: str
    task: str
    run: str
    score: float
    n: int
    test_sha256: str


class Lock(Result, frozen=True, kw_only=True):
    """The promoted baseline. `fingerprint` covers its weights, template and own settings, on any machine.

    `settings` can reopen it if the config no longer has it. A server has none here, since they may hold a key.
    `files_fingerprint` covers only the files, and shows that `settings` still lead to them.
    `promptings` are the prompts that it was promoted with, and `scores` those of every baseline so far, oldest first.
    `decisions` are the ids of the decisions that allowed the promotion, and `waivers` what they accepted.
    `pack` is the file that holds the runs, and `configured_baseline` a hash of what `gate.baseline` named then.
    """

    format: Literal[1, 2, 3] = 3
    model: str
    weights_sha256: str | None
    pinned: Pinned
    fingerprint: str
    settings: dict[str, Any] | None
    runs: list[str]
    decision: Ruling
    replaces: str
    time: str
    files_fingerprint: str | None = None
    promptings: dict[str, Prompting] = {}
    scores: list[PromotedScore] = []
    decisions: list[str] = []
    waivers: list[Waiver] = []
    pack: str | None = None
    configured_baseline: str | None = None

    def best_scores(self, task: str, sign: int = 1) -> list[PromotedScore]:
        """The scores on a `task`, the best first. A `sign` of -1 says that lower is better."""
        return sorted((score for score in self.scores if score.task == task), key=lambda one: -sign * one.score)
