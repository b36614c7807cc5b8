"""Compares a gate's runs with those of the models that were promoted before."""

from collections.abc import Iterator
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.data.variants import originals
from slmgate.gating.pairs import Pair
from slmgate.gating.rows import row_result
from slmgate.gating.rules.registry import task_reason
from slmgate.gating.wording import points
from slmgate.ledger.fingerprints import examples_and_scorers, scorers_of
from slmgate.records import OVERALL, SCORE, Run
from slmgate.results.decision import Reason
from slmgate.results.lock import Lock, PromotedScore
from slmgate.runs.project import Project
from slmgate.runs.tasks import Task
from slmgate.stats.intervals import tango

# Earlier scores may be on other examples, so the few highest are all compared on today's.
_BEST_FEW = 3


class _Gap(NamedTuple):
    """How far a run is below an earlier model's, and whether a test shows that it is below."""

    drop: float
    shown: bool
    earlier: PromotedScore


def drift(project: Project, lock: Lock, task: Task, pair: Pair) -> Iterator[Reason]:
    """Blocks a shown drop of `max_drift` from the best model that was ever promoted."""
    limit, sign = pair.policy.max_drift, pair.policy.sign(SCORE)
    scores = sorted((score for score in lock.scores if score.task == task.name), key=lambda one: -sign * one.score)
    if limit is None or not scores:
        return
    gaps = [gap for score in scores[:_BEST_FEW] if (gap := _gap(project, task, pair, score, pair.candidate))]
    if not gaps or gaps[0].earlier is not scores[0]:
        message = (
            f"`max_drift` was not checked against {scores[0].model}: the store lacks its run {scores[0].run} on "
            "these examples. Unpack that run here."
        )
        yield task_reason(pair, "inconclusive" if pair.policy.strict else "warn", "drift", message)
    if shown := [gap for gap in gaps if gap.shown and gap.drop >= limit]:
        gap, own = max(shown, key=lambda gap: gap.drop), row_result(pair, SCORE, OVERALL)
        if not (own.regressed and own.drop >= gap.drop):  # The drop from the baseline has a rule of its own.
            message = (
                f"score is {points(gap.drop)} below that of {gap.earlier.model}, the best model promoted so far. "
                f"`max_drift` blocks a drop of {points(limit)}."
            )
            yield replace(task_reason(pair, "block", "drift", message, SCORE), amount=gap.drop)


def changed_baseline(project: Project, lock: Lock, task: Task, pair: Pair) -> Iterator[Reason]:
    """A baseline that passes for the promoted model, but scores worse than it did, has been redeployed."""
    promoted = next((score for score in lock.scores if score.task == task.name and score.run in lock.runs), None)
    gap = promoted and promoted.run != pair.baseline.id and _gap(project, task, pair, promoted, pair.baseline)
    if gap and gap.shown and gap.drop > pair.policy.bounds(OVERALL)[0]:
        message = (
            f"the baseline scores {points(gap.drop)} below what {lock.model} scored when it was promoted, so it is "
            f"no longer that model. Restore it, or use its run {gap.earlier.run} as --baseline."
        )
        yield task_reason(pair, "inconclusive", "baseline-changed", message)


def _gap(project: Project, task: Task, pair: Pair, earlier: PromotedScore, run: Run) -> _Gap | None:
    if not project.store.find_run(earlier.run):
        return _gap_from_scores(pair, earlier, run)
    old = _on_todays_examples(project, task, project.store.load_run(earlier.run), run)
    ids = {outcome.example.id for outcome in old.outcomes}
    new = replace(run, outcomes=[outcome for outcome in run.outcomes if outcome.example.id in ids])
    if not ids:
        return None
    result = row_result(replace_fields(pair, baseline=old, candidate=new), SCORE, OVERALL)
    return _Gap(result.drop, result.fell, earlier)


def _on_todays_examples(project: Project, task: Task, old: Run, run: Run) -> Run:
    """The old outputs for the questions that are still asked, under today's labels and scorers."""
    assert old.manifest and run.manifest
    today = {outcome.example.id: outcome.example for outcome in run.outcomes}
    kept = [o for o in old.outcomes if o.example.id in today and today[o.example.id].input == o.example.input]
    same_scorers = scorers_of(old.manifest.scorers) == scorers_of(run.manifest.scorers)
    if not (same_scorers and old.manifest.dataset_sha256 == run.manifest.dataset_sha256):
        kept = project.scoring(task).outcomes([today[o.example.id] for o in kept], [o.generations for o in kept])
    return replace(old, outcomes=[outcome for outcome in kept if SCORE in outcome.scores])


def _gap_from_scores(pair: Pair, earlier: PromotedScore, run: Run) -> _Gap | None:
    """With only the two means, it assumes that as many examples changed as could have."""
    scores = [outcome.scores[SCORE] for outcome in originals(run.outcomes) if SCORE in outcome.scores]
    if not (scores and run.manifest and examples_and_scorers(run.manifest) == earlier.test_sha256):
        return None
    n = len(scores)
    before, after = (pair.policy.merit(SCORE, mean) for mean in (earlier.score, sum(scores) / n))
    return _Gap(
        round(before - after, 9), tango(n * min(before, 1 - after), n * min(after, 1 - before), n)[1] < 0, earlier
    )
