"""Blocks before a run ends, once a critical row has shown a drop beyond its tolerance."""

from collections.abc import Sequence
from math import isnan

from slmgate.config.policy import Policy
from slmgate.data.variants import counted_in
from slmgate.gating.wording import count, points, subject
from slmgate.records import OVERALL, Outcome, Run
from slmgate.results.decision import Reason
from slmgate.stats.sequential import Wager

EARLY_SHARE = 0.1


class EarlyStop:
    """Watches a candidate's outcomes on one task, and says when to stop.

    `share` is this task's part of what all tasks may spend. The `overall` rows get half of it, since a broad drop
    shows there first, and the critical slices the other half.
    """

    def __init__(self, baseline: Run, policy: Policy, metrics: Sequence[str], share: float = 1.0) -> None:
        self._task = baseline.task
        self._policy = policy
        self._baseline = {outcome.example.id: outcome for outcome in baseline.outcomes}
        self._seen = 0
        self.reason: Reason | None = None
        slices = sorted(filter(policy.is_critical, {name for o in baseline.outcomes for name in o.example.slices}))
        weights = {OVERALL: len(slices) or 1} | dict.fromkeys(slices, 1)
        alpha = policy.max_false_block * EARLY_SHARE * share / len(metrics) / sum(weights.values())
        self._wagers = {
            name: {metric: Wager(policy.bounds(name)[0], alpha * weight) for metric in metrics}
            for name, weight in weights.items()
        }

    def __call__(self, outcomes: Sequence[Outcome]) -> bool:
        for outcome in outcomes:
            self._seen += 1
            for name in counted_in(outcome.example):
                for metric, wager in self._wagers.get(name, {}).items():
                    wager.observe(self._best_case(metric, self._baseline[outcome.example.id], outcome))
                    if wager.won and not self.reason:
                        self.reason = self._reason(metric, name)
        return self.reason is not None

    def _best_case(self, metric: str, old: Outcome, new: Outcome) -> float:
        """The example's gain, with a missing score taken in the candidate's favour."""
        before, after = (self._policy.merit(metric, outcome.scores.get(metric)) for outcome in (old, new))
        if isnan(before) and isnan(after) and old.scores and new.scores:
            return 0.0  # The metric does not apply to this example.
        return (1.0 if isnan(after) else after) - (0.0 if isnan(before) else before)

    def _reason(self, metric: str, slice: str) -> Reason:
        message = (
            f"{subject(self._task, metric, slice)} is worse by more than {points(self._policy.bounds(slice)[0])}, "
            f"which a sequential test showed after {self._seen:,} of {count(len(self._baseline), 'example')}."
        )
        return Reason(
            level="block", rule="critical-regression", task=self._task, metric=metric, slice=slice, message=message
        )
