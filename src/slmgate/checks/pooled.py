"""A drop that is too small to show in any one task, but shows in all of them together."""

from collections.abc import Iterator
from statistics import fmean

from slmgate.checks.drop import READ_THE_LOSSES, blocks
from slmgate.gating.check import Check, Rule
from slmgate.gating.evidence import corrected
from slmgate.gating.findings import Finding, failed, met, unsettled
from slmgate.gating.rows import pooled_comparisons, pooled_result
from slmgate.gating.scope import Release
from slmgate.records import OVERALL, SCORE
from slmgate.results.checklist import Requirement
from slmgate.wording import movement, points


class Pooled(Check):
    name = "pooled"
    met_when = (
        "Tasks that are gated together must not show a drop beyond `max_drop` together, either over all their examples "
        "or on average. A task that fails by itself is left out of this test. A promotion needs it once any task's "
        "score has fallen by more than `max_drop`."
    )
    rules = {"pooled-regression": Rule("Fails: the tasks together show such a drop.", READ_THE_LOSSES)}
    command = "gate {model} --split all"

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        if release.pools and len(release.tasks) > 1:
            yield cls.requirement(None, SCORE, OVERALL, bound=fmean(scope.policy.max_drop for scope in release.tasks))

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        found = (
            self.evidence.result(one.task, SCORE, OVERALL) for one in pooled_comparisons(self.evidence.comparisons)
        )
        if not (every := [result for result in found if result]):
            return
        # A task that fails is a requirement of its own, which a waiver may settle.
        rest = [result for result in every if not blocks(result)]
        pooled = self.evidence.pooled
        if len(rest) < len(every):
            pooled = corrected([pooled_result([result.comparison for result in rest])])[0] if rest[1:] else None
        if pooled is None:
            yield met(0.0)
            return
        # One large task that did not change must not hide a drop in all the others.
        drop, allowed = max(pooled.drop, fmean(result.drop for result in rest)), pooled.row.max_drop
        if not pooled.fell or drop <= allowed:
            yield met(max(drop, 0.0), proved=pooled.rules_out(allowed))
            return
        message = f"{movement(pooled.row)}. Over {len(rest)} tasks that is beyond the {points(allowed)} allowed."
        if pooled.row.marginal:
            yield unsettled("marginal-drop", f"{message} Among so many rows that may be chance.", drop)
        else:
            yield failed("pooled-regression", message, drop)
