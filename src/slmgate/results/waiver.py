"""A requirement that the team has settled by accepting what was found."""

from typing import Literal

from slmgate.results.base import Result


class Waiver(Result, frozen=True, kw_only=True):
    """Settles one requirement of one candidate: a failed one up to the size that was seen, or an open one by name.

    `fingerprint`, `prompting` and `baseline_fingerprint` say which model, with which prompt, against which baseline.
    `drop` is the failure's size, and `examples` are the ids that it named. `decision` is where it was found.
    For an open requirement, `rules` are the findings that kept it open. Any other finding opens it again.
    """

    model: str
    rule: str
    task: str | None
    metric: str | None
    slice: str | None
    drop: float | None
    examples: tuple[str, ...] = ()
    reason: str
    by: str
    time: str
    decision: str | None
    fingerprint: str
    prompting: str | None
    baseline_fingerprint: str | None
    check: str = ""
    state: Literal["failed", "open"] = "failed"
    rules: tuple[str, ...] = ()
