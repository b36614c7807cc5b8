"""A regression that the team has accepted."""

from slmgate.results.base import Result


class Waiver(Result, frozen=True, kw_only=True):
    """Accepts one finding on one candidate, up to the size that was seen.

    `fingerprint`, `prompting` and `baseline_fingerprint` say which model, with which prompt, against which baseline.
    `drop` is the finding's size, and `examples` are the ids that it named. `decision` is where it was found.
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
    decision: str
    fingerprint: str
    prompting: str | None
    baseline_fingerprint: str | None
