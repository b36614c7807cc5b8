"""Small drops that add up over several promotions, and a baseline that is no longer the promoted model."""

from collections.abc import Iterator
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.checks.drop import READ_THE_LOSSES, blocks
from slmgate.data.variants import originals
from slmgate.gating.budget import alpha
from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import Finding, failed, met, unsettled
from slmgate.gating.rows import SIGNIFICANT, row_result
from slmgate.gating.scope import Release
from slmgate.gating.trial import Trial
from slmgate.ledger.fingerprints import examples_and_scorers, fingerprint, scorers_of
from slmgate.records import OVERALL, SCORE, Run
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Reason
from slmgate.results.ledger import BEST_FEW, Lock, PromotedScore
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace
from slmgate.stats.intervals import tango
from slmgate.stats.significance import normal_tail
from slmgate.wording import points


class _Gap(NamedTuple):
    """How far a run is below an earlier model's: the estimate, its p-value, and the most that it may be."""

    drop: float
    p: float
    at_most: float
    earlier: PromotedScore
    paired: bool = True


class Gaps(NamedTuple):
    """A task's run against those of the best models that were ever promoted. `best` may have no gap."""

    task: str
    best: PromotedScore | None
    gaps: list[_Gap]


class Drift(Check):
    name = "drift"
    met_when = (
        "Where a model was promoted with a score, the candidate is not `max_drift` or more below the best model that "
        "was ever the baseline. Promoting with a waiver of the overall score accepts the new level."
    )
    rules = {
        "drift": Rule(
            "Fails: a paired test shows such a drop. It is open if the drop may be that large, or if the best model's "
            "outputs are neither in the store nor in the pack that `promote` wrote.",
            READ_THE_LOSSES,
        )
    }

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        for scope in release.tasks:
            if scope.task in release.promoted and scope.policy.max_drift is not None:
                yield cls.requirement(scope.task, SCORE, OVERALL, bound=scope.policy.max_drift)

    @classmethod
    def gather(cls, trial: Trial, evidence: Evidence) -> Evidence:
        facts: list[object] = []
        for task in trial.project.tasks if trial.lock else ():
            assert trial.lock
            if comparison := evidence.comparison(task.name):
                sign = comparison.policy.sign(SCORE)
                best = trial.lock.best_scores(task.name, sign)[:BEST_FEW]
                # A task that has left the config may be this one under its old name. Shared examples show that.
                left = sorted(trial.release.promoted - {task.name, *trial.project.config.tasks})
                others = [score for name in left for score in trial.lock.best_scores(name, sign)[:BEST_FEW]]
                found = (_gap(trial.project, task, comparison, score, comparison.candidate) for score in best + others)
                if (gaps := list(filter(None, found))) or best:
                    facts.append(Gaps(task.name, best[0] if best else None, gaps))
                facts += _changed_baseline(trial, trial.lock, task, comparison)
        return Evidence(facts=facts)

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        for found in self.evidence.found(Gaps):
            if (scope := self.release.scope(found.task)) and scope.policy.max_drift is not None:
                yield self.requirement(found.task, SCORE, OVERALL, bound=scope.policy.max_drift)

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        found = next((one for one in self.evidence.found(Gaps) if one.task == requirement.task), None)
        own, limit = self.evidence.result(requirement.task, SCORE, OVERALL), requirement.bound
        if found is None or own is None or limit is None:
            return
        policy = own.comparison.policy
        if found.best and all(gap.earlier is not found.best for gap in found.gaps):
            yield unsettled(
                "drift",
                f"`max_drift` cannot be checked against {found.best.model}, because the store lacks its run "
                f"{found.best.run} on these examples. If the pack that `promote` wrote is missing, restore it. If the "
                "examples are all new, `slmgate waive --check drift` lets the next promotion set the level.",
            )
        for gap in found.gaps:
            # The drop from the baseline is a requirement of its own.
            if gap.drop < limit or (
                own.drop >= gap.drop and (blocks(own) or gap.earlier.run == own.comparison.baseline.id)
            ):
                yield met(max(gap.drop, 0.0), proved=gap.at_most <= limit)
                continue
            message = f"score is {points(gap.drop)} below that of {gap.earlier.model}, which was promoted before."
            if gap.p <= alpha(policy, "drift") and gap.p < SIGNIFICANT:
                yield failed("drift", f"{message} `max_drift` blocks a drop of {points(limit)}.", gap.drop)
            elif gap.p < SIGNIFICANT or not gap.paired or gap.at_most > policy.unproven_limit(OVERALL):
                yield unsettled("drift", f"{message} That is beyond `max_drift`, but it may be chance.", gap.drop)
            else:
                yield met(gap.drop)


def _changed_baseline(trial: Trial, lock: Lock, task: Task, comparison: Comparison) -> list[Reason]:
    """A server that passes for the promoted model, but scores worse than that did, has been redeployed."""
    promoted = next((score for score in lock.scores if score.task == task.name and score.run in lock.runs), None)
    baseline = trial.baseline
    is_asked_again = baseline.identity.pinned != "verified" and baseline.live is baseline
    if not (promoted and is_asked_again and lock.fingerprint == fingerprint(baseline)):
        return []
    gap = _gap(trial.project, task, comparison, promoted, comparison.baseline)
    if gap is None:
        message = (
            f"nothing shows that the baseline is still {lock.model}, because the store lacks its run {promoted.run}."
        )
    elif gap.drop > comparison.policy.bounds(OVERALL)[0] and (gap.p < SIGNIFICANT or not gap.paired):
        message = (
            f"the baseline scores {points(gap.drop)} below what {lock.model} scored when it was promoted, so it is "
            f"no longer that model. Restore it, or use its run {gap.earlier.run} as --baseline."
        )
    else:
        return []
    return [Reason(level="inconclusive", rule="baseline-changed", task=task.name, message=message)]


def _gap(project: Workspace, task: Task, comparison: Comparison, earlier: PromotedScore, run: Run) -> _Gap | None:
    if not project.store.find_run(earlier.run):
        return _gap_from_scores(comparison, earlier, run)
    old = _on_todays_examples(project, task, project.store.load_run(earlier.run), run)
    ids = {outcome.example.id for outcome in old.outcomes}
    new = replace(run, outcomes=[outcome for outcome in run.outcomes if outcome.example.id in ids])
    if not ids:
        return None
    result = row_result(replace_fields(comparison, baseline=old, candidate=new), SCORE, OVERALL)
    return _Gap(result.drop, result.p_drop, -result.worst, earlier)


def _on_todays_examples(project: Workspace, task: Task, old: Run, run: Run) -> Run:
    """The old outputs for the questions that are still asked, under today's labels and scorers."""
    assert old.manifest and run.manifest
    today = {outcome.example.id: outcome.example for outcome in run.outcomes}
    kept = [o for o in old.outcomes if o.example.id in today and today[o.example.id].input == o.example.input]
    same_scorers = scorers_of(old.manifest.scorers) == scorers_of(run.manifest.scorers)
    if not (same_scorers and old.manifest.dataset_sha256 == run.manifest.dataset_sha256):
        kept = project.scoring(task).outcomes([today[o.example.id] for o in kept], [o.generations for o in kept])
    return replace(old, outcomes=[outcome for outcome in kept if SCORE in outcome.scores])


def _gap_from_scores(comparison: Comparison, earlier: PromotedScore, run: Run) -> _Gap | None:
    """With only the two means, it assumes that as many examples changed as could have."""
    scores = [outcome.scores[SCORE] for outcome in originals(run.outcomes) if SCORE in outcome.scores]
    if not (scores and run.manifest and examples_and_scorers(run.manifest) == earlier.test_sha256):
        return None
    n = len(scores)
    before, after = (comparison.policy.merit(SCORE, mean) for mean in (earlier.score, sum(scores) / n))
    worse, better = n * min(before, 1 - after), n * min(after, 1 - before)
    p = normal_tail((worse - better) / (worse + better) ** 0.5) if worse + better else 1.0
    return _Gap(round(before - after, 9), p, -tango(worse, better, n)[0], earlier, paired=False)
