"""What a check hands to `decide`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from slmgate.gating.pairs import Pair
from slmgate.results.decision import Change, Difference, Explanation, Reason, Row, Side
from slmgate.results.judging import Calibration


@dataclass(frozen=True)
class Evidence:
    """Checks add theirs together with `+`.

    Attributes:
        pairs: Runs to compare. `decide` tests their rows and applies the rules.
        findings: What the check found by itself.
        figures: Further fields of the `Decision`, such as `resources`.
        rows: Rows that the check has tested by a method of its own. They are shown, and no row rule sees them.
        changed: Changed examples that go with those rows.
        differences: The inputs in which the two sides differ, for a check that has no pairs.
        sides: The baseline and the candidate, for a check that has no pairs.
        stopped: Why the check did not run all of its work.
        spent: The share of `max_false_block` that tests during the run have used up.
    """

    pairs: list[Pair] = field(default_factory=list)
    findings: list[Reason] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    changed: list[Change] = field(default_factory=list)
    explanations: list[Explanation] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    calibrations: list[Calibration] = field(default_factory=list)
    sides: tuple[Side, Side] | None = None
    stopped: Literal["smoke", "early"] | None = None
    spent: float = 0.0

    @property
    def main_pairs(self) -> list[Pair]:
        """One pair for each task, without those that only add examples to it."""
        return [pair for pair in self.pairs if pair.role not in ("probe", "incidents")]

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(**{f.name: _joined(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)})


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return first | second
    return first + second if isinstance(first, list | float) else first or second
