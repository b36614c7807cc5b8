"""From evidence to a decision. Every decision is made here."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from dataclasses import replace as replace_fields
from functools import cached_property
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from slmgate.config.loading import policy_for
from slmgate.config.policy import Policy
from slmgate.gating.changes import changes, differences
from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import Comparison, is_cut_off
from slmgate.gating.evidence import Evidence
from slmgate.gating.explain import explain
from slmgate.gating.findings import Finding, unsettled
from slmgate.gating.past import Past, lifts, with_waiver
from slmgate.gating.scope import Release, Scope
from slmgate.gating.trial import Trial
from slmgate.records import Run
from slmgate.results.checklist import Key, Requirement, State
from slmgate.results.decision import Change, Decision, DeviceFigures, Explanation, Level, Reason, Row, Ruling, Side
from slmgate.results.device import Budget, Diagnosis
from slmgate.results.judging import Calibration
from slmgate.results.ledger import Failure
from slmgate.results.shadow import Shadow

_LEVELS = get_args(Level)
_STATES: dict[str, State] = {"block": "failed", "inconclusive": "open", "met": "met"}
_WAIVED_BY = " Waived by "
_STANDS = (
    "An earlier failure (decision {decision}) still stands, so `promote` will refuse this model. More or corrected "
    "examples, a bound that covers it or `slmgate waive` can lift it, and trying again cannot. It found: {message}"
)
_DODGED = (
    "Some of the examples that these weights once failed on (decision {decision}) are not asked any more, and the rest "
    "do not rule out the tolerated drop. That decision found: {message}"
)


class Assessed(NamedTuple):
    """One requirement as the evidence left it, and the reasons for that."""

    requirement: Requirement
    reasons: list[Reason]


class Judgement(NamedTuple):
    """A decision, with its requirements as they were `found`: before earlier failures and waivers."""

    decision: Decision
    found: list[Requirement]


@dataclass(frozen=True)
class Checklist:
    """The requirements of one release. Commands differ only in the evidence that they bring to it."""

    checks: Sequence[type[Check]]
    configured: Release
    past: Past = field(default_factory=Past)

    @cached_property
    def release(self) -> Release:
        """The release with what these weights once failed back in its policies."""
        return replace_fields(self.configured, scopes=[self._reinstated(scope) for scope in self.configured.scopes])

    def _reinstated(self, scope: Scope) -> Scope:
        policy = scope.policy
        for requirement in self.past.once_failed:
            if requirement.task == scope.task and requirement.check in self.by_name:
                policy = self.by_name[requirement.check].reinstate(policy, requirement)
        return scope._replace(policy=policy)

    @cached_property
    def by_name(self) -> dict[str, type[Check]]:
        return {check.name: check for check in self.checks}

    @cached_property
    def rules(self) -> dict[str, Rule]:
        return {name: rule for check in self.checks for name, rule in check.rules.items()}

    @cached_property
    def requirements(self) -> list[Requirement]:
        """What the config asks for, and what these weights have failed besides. All are open."""
        named = [requirement for check in self.checks for requirement in check.requirements(self.release)]
        earlier = [
            Requirement(task=r.task, check=r.check, metric=r.metric, slice=r.slice, bound=r.bound, discovered=True)
            for r in self.past.listed
        ]
        listed: dict[Key, Requirement] = {}
        for requirement in (*named, *self.release.also, *earlier):
            listed.setdefault(requirement.key, requirement)
        return list(listed.values())

    def gather(self, trial: Trial) -> Evidence:
        """Runs the `trial`'s tasks, and all that the checks gather. Neither model is loaded afterwards."""
        with closing(trial.baseline), closing(trial.candidate):
            trial.project.check([trial.baseline, trial.candidate])
            evidence = sum((check.prepare(trial) for check in self.checks), Evidence())
            evidence += trial.run(self.ruling_on)
            if evidence.stopped:
                return evidence
            return sum((check.gather(trial, evidence) for check in self.checks), evidence)

    def ruling_on(self, comparisons: list[Comparison]) -> Ruling:
        """How a decision on these `comparisons` alone would end, but for its remarks."""
        settled = (self._settled(one) for one in self._assessed(Evidence(comparisons)))
        return ruling(reason for one in settled for reason in one.reasons)

    def decide(self, evidence: Evidence) -> Decision:
        """Gives every requirement a state from the `evidence`, and rules by those that were tested."""
        return self.judge(evidence).decision

    def judge(self, evidence: Evidence) -> Judgement:
        """Like `decide`, with what the ledger keeps of the `evidence`."""
        assessed = list(self._assessed(evidence))
        settled = [self._settled(one) for one in assessed]
        reasons = [reason for one in settled for reason in one.reasons] + list(self._remarks(evidence))
        reasons = sorted(dict.fromkeys(reasons), key=lambda reason: _LEVELS.index(reason.level))
        requirements = [one.requirement for one in settled if one.reasons or not one.requirement.discovered]
        decision = _decision(evidence, policy_for(self.release.config), reasons, by_state(requirements))
        return Judgement(decision, [one.requirement for one in assessed])

    def _assessed(self, evidence: Evidence) -> Iterator[Assessed]:
        for kind in self.checks:
            check = kind(evidence, self.release)
            named = {one.key: one for one in self.requirements if one.check == kind.name}
            for requirement in named.values():
                yield self._assess(check, requirement)
            for requirement in check.discoveries(list(named.values())):
                if requirement.key not in named:
                    assessed = self._assess(check, replace(requirement, discovered=True))
                    if assessed.reasons:
                        yield assessed

    def _assess(self, check: Check, requirement: Requirement) -> Assessed:
        findings = list(check.assess(requirement))
        comparisons = comparisons_for(requirement, check.evidence)
        findings += self._objections(requirement, findings, comparisons)
        reasons = [self._reason(check.name, requirement, one) for one in findings if one.level != "met"]
        level = next((level for level in _STATES if any(one.level == level for one in findings)), None)
        if level is None:
            return Assessed(replace(requirement, message=next((r.message for r in reasons), "")), reasons)
        deciding = [one for one in findings if one.level == level]
        told = (reason for reason in reasons if reason.level == level or level == "met")
        requirement = replace(
            requirement,
            state=_STATES[level],
            message=" ".join(reason.message for reason in told if reason.level != "note"),
            rules=tuple(dict.fromkeys(one.rule for one in deciding if one.rule)),
            amount=max((one.amount for one in deciding if one.amount is not None), default=None),
            examples=tuple(example for one in deciding for example in one.examples),
            tested=True,
            final=all(one.final for one in findings) and all(one.whole for one in comparisons),
            proved=level == "met" and all(one.proved for one in deciding),
        )
        earlier = self.past.failures_of(requirement.key) if level == "met" else []
        lifted = tuple(failure.id for failure in earlier if lifts(requirement, failure, comparisons))
        return Assessed(replace(requirement, lifts=lifted), reasons)

    def _objections(
        self, requirement: Requirement, findings: list[Finding], comparisons: list[Comparison]
    ) -> list[Finding]:
        """Dropping the examples that once failed must not be a way to pass."""
        states = [one for one in findings if one.level in _STATES]
        is_only_met = all(one.level == "met" for one in states) and not all(one.proved for one in states)
        is_whole = all(one.whole for one in comparisons)
        if not (is_only_met and is_whole and (failure := self.past.dodged(requirement.key, comparisons))):
            return []
        message = _DODGED.format(decision=failure.requirement.decision, message=failure.requirement.message)
        return [unsettled("failed-before", message, states[0].amount)]

    def _settled(self, assessed: Assessed) -> Assessed:
        """A requirement under today's waivers, and with the earlier failures that it does not lift."""
        requirement, reasons = self._waived(assessed)
        for failure in self.past.failures_of(requirement.key):
            if requirement.state == "failed" or failure.id in requirement.lifts:
                continue
            earlier, reminders = self._waived(self._standing(failure, requirement.tested))
            if earlier.state == "failed":
                return Assessed(replace(earlier, tested=requirement.tested), reminders + reasons)
            if requirement.state == "met":
                requirement, reasons = earlier, reminders + reasons
        return Assessed(requirement, reasons)

    def _standing(self, failure: Failure, tested: bool) -> Assessed:
        """A command that did not test the requirement only warns of it."""
        earlier = failure.requirement
        reason = Reason(
            level="block" if tested else "warn",
            rule=earlier.rules[0],
            task=earlier.task,
            metric=earlier.metric,
            slice=earlier.slice,
            message=_STANDS.format(decision=earlier.decision, message=earlier.message),
            examples=earlier.examples,
            amount=earlier.amount,
            standing=earlier.decision,
            check=earlier.check,
        )
        return Assessed(earlier, [reason])

    def _waived(self, assessed: Assessed) -> Assessed:
        requirement = with_waiver(assessed.requirement, self.past.waivers)
        if (waiver := requirement.waiver) is None:
            return assessed
        said = f"{_WAIVED_BY}{waiver.by}: {waiver.reason}"
        reasons = [
            replace(reason, level="warn", message=reason.message + said, waiver=waiver)
            if reason.level in ("block", "inconclusive") or reason.standing
            else reason
            for reason in assessed.reasons
        ]
        return Assessed(requirement, reasons)

    def _remarks(self, evidence: Evidence) -> Iterator[Reason]:
        for kind in self.checks:
            nowhere = kind.requirement(None)
            yield from (self._reason(kind.name, nowhere, one) for one in kind(evidence, self.release).remarks())

    def _reason(self, check: str, requirement: Requirement, finding: Finding) -> Reason:
        assert finding.level != "met"
        task, metric, slice = finding.about or (requirement.task, requirement.metric, requirement.slice)
        has_prefix = task is None or finding.message.startswith(f"{task}: ")
        return Reason(
            level=finding.level,
            rule=finding.rule,
            task=task,
            metric=metric,
            slice=slice,
            message=finding.message if has_prefix else f"{task}: {finding.message}",
            examples=finding.examples,
            amount=finding.amount if finding.level == "block" else None,
            check=check,
            advice=self.rules[finding.rule].advice if finding.rule in self.rules else None,
        )


def comparisons_for(requirement: Requirement, evidence: Evidence) -> list[Comparison]:
    """The part of the `evidence` that a `requirement` is about: its task's, or else that of all tasks."""
    if requirement.task is None:
        return [one for one in evidence.comparisons if one.role == "task" and requirement.slice]
    return [one for one in evidence.comparisons if one.task == requirement.task]


def by_state(requirements: Iterable[Requirement]) -> list[Requirement]:
    """The `requirements` with the failed ones first, then the open ones. Within a state they stay in order."""
    return sorted(requirements, key=lambda one: (get_args(State).index(one.state), not one.tested))


def ruling(reasons: Iterable[Reason]) -> Ruling:
    """The most serious level among the `reasons`. Notes alone make a pass."""
    worst: Level = min((reason.level for reason in reasons), key=_LEVELS.index, default="note")
    return "pass" if worst == "note" else worst


def _decision(evidence: Evidence, policy: Policy, reasons: list[Reason], requirements: list[Requirement]) -> Decision:
    main, device = evidence.main, evidence.one(DeviceFigures) or DeviceFigures()
    labelled = [one for one in evidence.comparisons if one.labelled]
    rows = [result.row for result in evidence.results]
    rows += [row for one in main if one.watch and not one.labelled for row in one.watch.rows()]
    changed = [changes(one) for one in sorted(labelled, key=lambda one: one.role != "task")]
    troubled = {reason.task for reason in reasons if reason.slice and reason.level != "note"}
    explanations = [found for one in main if one.task in troubled and one.labelled for found in explain(one)]
    open_drop, proven = _what_is_proven(rows, requirements)
    calibrations = evidence.found(Calibration)
    return Decision(
        decision=ruling(reasons),
        policy=_policy_in_force(policy, main),
        baseline=side_of([one.baseline for one in main]),
        candidate=side_of([one.candidate for one in main]),
        requirements=requirements,
        reasons=reasons,
        rows=rows,
        changed=[change for shown, _ in changed for change in shown] + evidence.found(Change),
        heldout_changed=sum(hidden for _, hidden in changed),
        stopped=evidence.stopped,
        explanations=explanations + evidence.found(Explanation),
        differences=differences(evidence.comparisons),
        calibrations=[one for place, one in enumerate(calibrations) if one not in calibrations[:place]],
        agreement=device.agreement,
        noise_floor=device.noise_floor,
        first_differences=device.first_differences,
        divergence=device.divergence,
        resources=device.resources,
        context=device.context,
        budgets=evidence.found(Budget),
        doctor=evidence.one(Diagnosis),
        shadow=evidence.one(Shadow),
        open_drop=open_drop,
        proven=proven,
        pooled=evidence.pooled.row if evidence.pooled else None,
        waivers=list(dict.fromkeys(one.waiver for one in requirements if one.waiver and one.tested)),
    )


def _what_is_proven(rows: list[Row], requirements: list[Requirement]) -> tuple[float | None, bool]:
    """The largest drop that the critical rows leave open, and whether each of them is within its tolerance."""
    if not (critical := [row for row in rows if row.critical]):
        return None, False
    tasks = {row.task for row in critical}
    if any(one.check == "drop" and one.task in tasks and not (one.tested or one.discovered) for one in requirements):
        return 1.0, False
    drops = [row.open_drop for row in critical]
    return max(drops), all(drop <= row.max_drop for drop, row in zip(drops, critical, strict=True))


def side_of(runs: Sequence[Run]) -> Side:
    """One model's `runs`, as a side of a decision."""
    identity = runs[0].manifest.model if runs[0].manifest else None
    return Side(
        model=runs[0].model,
        weights_sha256=identity.merged_weights_sha256 if identity else None,
        pinned=identity.pinned if identity else None,
        runs=[run.id for run in runs if run.manifest],
        manifests={run.task: run.manifest for run in runs if run.manifest},
        cut_off=sum(is_cut_off(outcome) for run in runs for outcome in run.outcomes),
    )


def _policy_in_force(policy: Policy, comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """The policy, with each task's overrides under `tasks`."""
    general = msgspec.to_builtins(policy)
    own = {
        one.task: {key: value for key, value in msgspec.to_builtins(one.policy).items() if value != general[key]}
        for one in comparisons
    }
    return {**general, "tasks": {task: departures for task, departures in own.items() if departures}}
