"""The ledger's entries: who was compared with whom, on what, and how it ended."""

from typing import Any

from msgspec import Struct

from slmgate.records import Split
from slmgate.results.base import Result
from slmgate.results.decision import Reason, Ruling


class GatedTask(Struct, frozen=True, kw_only=True):
    """One task of a decision. Hashes stand for the prompts, the scorers and all that judged it (`terms`).

    `work` holds the options that find the task again, or is None if nothing can.
    `n` leaves out variants. `policy` is a hash of the policy alone, with the budgets for a device's decision.
    `overridden` says that flags replaced a part of a configured task, such as its scorer.
    `whole` says that every example of the split was run, and `shortened` that --limit or an early stop left out
    examples that the suite has. `terms` is None for a decision of format 1, which did not record its policy.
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
    policy: str | None = None
    overridden: bool = False
    whole: bool = True
    shortened: bool = False
    smoke: bool = False
    heldout: bool = False
    score: float | None = None
    baseline_score: float | None = None


class Entry(Struct, frozen=True, kw_only=True):
    """One decision in the ledger. `slmgate show ID` prints all of it.

    `candidate` and `baseline` are names, and the fingerprints say which models they were.
    `reasons` are those above a note. `flags` is a hash of what the command line added to the policy.
    `address` is a hash of where the candidate was reached, if its weights were only declared.
    `stopped` says that the work ended at the smoke test, or early.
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
    open_drop: float | None = None
    proven: bool = False
    flags: str | None = None
    address: str | None = None
    stopped: bool = False
    shows_heldout: bool = False


class DecisionList(Result, frozen=True, kw_only=True):
    """The ledger's entries, oldest first."""

    format: int = 1
    decisions: list[Entry]

    _main_table = "decisions"
