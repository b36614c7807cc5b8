"""A smoke task, which shows quickly that a model is broken at a basic level."""

from collections.abc import Iterator

from slmgate.gating.check import Check, Rule
from slmgate.gating.findings import Finding, failed, met
from slmgate.gating.scope import Release
from slmgate.records import OVERALL, SCORE
from slmgate.results.checklist import Requirement
from slmgate.wording import movement

SMOKE_DROP = 0.25
SMOKE_P = 0.05


class Smoke(Check):
    name = "smoke"
    met_when = (
        "A task with `smoke: true` runs first, and must not fall by 25 points. Only `fair` applies to it besides."
    )
    rules = {
        "smoke": Rule(
            "Fails: the score fell by 25 points or more, by a sign test with p < 0.05. Nothing else is run.",
            "Check the candidate's chat template and tokenizer against the baseline's.",
            "doctor {baseline} {model} {task}",
        )
    }

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        return (
            cls.requirement(scope.task, SCORE, OVERALL, bound=SMOKE_DROP) for scope in release.scopes if scope.smoke
        )

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        result = self.evidence.result(requirement.task, SCORE, OVERALL)
        if result is None or SCORE in result.comparison.uncalibrated:
            return
        if result.drop >= SMOKE_DROP and result.sign_p < SMOKE_P:
            advice = "The model is broken at a basic level: check its chat template, tokenizer and build."
            yield failed("smoke", f"{movement(result.row)}. {advice}", result.drop)
        else:
            yield met(max(result.drop, 0.0), proved=result.rules_out(SMOKE_DROP))
