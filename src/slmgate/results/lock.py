"""The content of slmgate.lock."""

from typing import Any, Literal

from msgspec import Struct

from slmgate.records import Pinned, Prompting
from slmgate.results.base import Result
from slmgate.results.decision import Ruling
from slmgate.results.waiver import Waiver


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
    """

    format: Literal[1, 2] = 2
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
