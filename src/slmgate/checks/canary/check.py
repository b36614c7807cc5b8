"""Public benchmarks that detect a loss of general ability."""

from collections.abc import Iterator

from slmgate.checks.drop import is_worrying
from slmgate.config.spec import CanarySpec
from slmgate.gating.check import Check, Rule
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import Finding, failed, met, unsettled, warning
from slmgate.gating.scope import Release
from slmgate.gating.trial import Trial
from slmgate.records import OVERALL, SCORE
from slmgate.results.checklist import Requirement
from slmgate.wording import movement, points


class Canary(Check):
    name = "canary"
    met_when = (
        "No benchmark of a [canary](gate.md#public-benchmarks) with `block: true` shows a drop beyond its `max_drop`."
    )
    rules = {
        "canary": Rule(
            "Fails: a benchmark shows such a drop. Without `block`, it only warns.",
            "Check whether the product needs the general skill that this benchmark measures.",
        )
    }
    command = "canary {model} --suite {canary}"

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        """Each benchmark, group or tag that a suite names is one. The harness says which tasks it stands for."""
        specs = (suite.canary for suite in release.config.suites.values() if isinstance(suite.canary, CanarySpec))
        return (requirement for spec in specs if spec.block for requirement in cls.of_spec(spec))

    @classmethod
    def of_spec(cls, spec: CanarySpec) -> list[Requirement]:
        """The requirements of a canary with this `spec`, if it is to block."""
        return [cls.requirement(None, name) for name in spec.tasks]

    @classmethod
    def prepare(cls, trial: Trial) -> Evidence:
        if not (trial.project.suite and trial.project.suite.canary):
            return Evidence()
        from slmgate.checks.canary.running import Benchmarks

        return Evidence(facts=[Benchmarks(trial.project, trial.baseline, trial.candidate, trial.project.suite.canary)])

    @classmethod
    def gather(cls, trial: Trial, evidence: Evidence) -> Evidence:
        if not (trial.project.suite and trial.project.suite.canary):
            return Evidence()
        from slmgate.checks.canary.running import Benchmarks

        trial.use(trial.baseline)
        return sum((benchmarks.run() for benchmarks in evidence.found(Benchmarks)), Evidence())

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        spec = self.evidence.one(CanarySpec)
        if spec and any(one.task is None and one.metric in spec.tasks for one in named):
            benchmarks = (one for one in self.evidence.comparisons if one.role == "canary")
            yield from (self.requirement(one.task, SCORE, OVERALL, bound=one.policy.max_drop) for one in benchmarks)

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        if requirement.task is None:
            benchmarks, spec = (
                [one for one in self.evidence.comparisons if one.role == "canary"],
                self.evidence.one(CanarySpec),
            )
            if spec and requirement.metric in spec.tasks:
                scored = all(old.scores and new.scores for one in benchmarks for old, new in one.outcomes)
                yield met(final=scored and all(one.whole for one in benchmarks))
        elif result := self.evidence.result(requirement.task, SCORE, OVERALL):
            row = result.row
            message = f"{movement(row)}, beyond the {points(row.max_drop)} that this canary allows."
            if not result.regressed:
                yield met(max(result.drop, 0.0), proved=result.rules_out(row.max_drop))
            elif row.marginal:
                yield unsettled("marginal-drop", f"{message} Among so many rows that may be chance.", result.drop)
            else:
                yield failed("canary", message, result.drop)

    def remarks(self) -> Iterator[Finding]:
        for result in self.evidence.results:
            row = result.row
            if row.canary and row.metric == SCORE and row.delta is not None and is_worrying(result):
                yield warning("canary", f"{movement(row)}.").on(row)
