"""From evidence to a decision. Every decision is made here."""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

import msgspec

from slmgate.config.policy import Policy
from slmgate.gating.changes import changes, differences
from slmgate.gating.corrections import corrected
from slmgate.gating.evidence import Evidence
from slmgate.gating.explain import explain
from slmgate.gating.pairs import Pair
from slmgate.gating.pooling import pooled_pairs, pooled_result
from slmgate.gating.rows import row_results
from slmgate.gating.rules import apply_rules
from slmgate.gating.rules.registry import Case
from slmgate.gating.rules.tasks import is_cut_off
from slmgate.gating.waivers import finding_key, with_waiver
from slmgate.records import Run
from slmgate.results.decision import Decision, Level, Reason, Row, Ruling, Side
from slmgate.results.waiver import Waiver

_PRECEDENCE = get_args(Level)
_EXPLAINED = ("critical-regression", "collapse", "slice-regression", "regression", "floor", "smoke", "class-collapse")


def decide(
    evidence: Evidence, policy: Policy, *, waivers: Sequence[Waiver] = (), show_heldout: bool = False
) -> Decision:
    """Tests every row, applies every rule, and decides by the most serious finding.

    Args:
        evidence: What the checks have gathered.
        policy: The general policy, for the record. Each pair carries the policy that it is judged by.
        waivers: The waivers for this candidate. They do not apply to a run that stopped before its end.
        show_heldout: Whether the decision may quote held-out examples.
    """
    pairs, main, case = evidence.pairs, evidence.main_pairs, case_of(evidence)
    reasons = _without_repeats([*evidence.findings, *apply_rules(_unstopped(case))])
    reasons = [with_waiver(reason, () if evidence.stopped else waivers) for reason in reasons]
    reasons.sort(key=lambda reason: _PRECEDENCE.index(reason.level))
    rows = [result.row for result in case.results] + evidence.rows
    changed = [changes(pair, show_heldout) for pair in sorted(pairs, key=lambda pair: pair.role != "task")]
    troubled = {reason.task for reason in reasons if reason.rule in _EXPLAINED}
    explanations = [one for pair in main if pair.task in troubled for one in explain(pair, show_heldout)]
    open_drop, proven = _what_is_proven(rows, reasons)
    return Decision(
        decision=ruling(reasons),
        policy=_policy_in_force(policy, main),
        baseline=case.baseline,
        candidate=case.candidate,
        reasons=reasons,
        rows=rows,
        changed=[change for shown, _ in changed for change in shown] + evidence.changed,
        heldout_changed=sum(hidden for _, hidden in changed),
        stopped=evidence.stopped,
        explanations=explanations + evidence.explanations,
        differences=differences(pairs) + evidence.differences,
        calibrations=[one for at, one in enumerate(evidence.calibrations) if one not in evidence.calibrations[:at]],
        open_drop=open_drop,
        proven=proven,
        pooled=case.pooled.row if case.pooled else None,
        waivers=[reason.waiver for reason in reasons if reason.waiver],
        **evidence.figures,
    )


def case_of(evidence: Evidence) -> Case:
    """The evidence with every row tested and corrected, as the rules see it."""
    pooling = pooled_pairs(evidence.pairs)
    results = corrected(row_results(evidence.pairs) + ([pooled_result(pooling)] if pooling else []), evidence.spent)
    pooled = results.pop() if pooling else None
    return Case(*sides_of(evidence), evidence.pairs, results, pooled)


def _unstopped(case: Case) -> Case:
    """A pair that was stopped for how it looked is shown, but a test for a fixed size would be biased on it."""
    pairs = [pair for pair in case.pairs if not pair.stopped_early]
    return case._replace(pairs=pairs, results=[result for result in case.results if not result.pair.stopped_early])


def ruling(reasons: Iterable[Reason]) -> Ruling:
    """The most serious level among the reasons. Notes alone make a pass."""
    worst: Level = min((reason.level for reason in reasons), key=_PRECEDENCE.index, default="note")
    return "pass" if worst == "note" else worst


def _without_repeats(reasons: list[Reason]) -> list[Reason]:
    """An earlier decision's block is left out if this decision finds it again."""
    blocks = {finding_key(reason) for reason in reasons if reason.level == "block" and not reason.standing}
    return [reason for reason in reasons if not (reason.standing and finding_key(reason) in blocks)]


def _what_is_proven(rows: list[Row], reasons: list[Reason]) -> tuple[float | None, bool]:
    """The largest drop that the critical rows leave open, and whether each of them is within its tolerance."""
    if not (critical := [row for row in rows if row.critical]):
        return None, False
    measured = {(row.task, row.slice) for row in critical}
    if any(reason.rule == "underpowered" and (reason.task, reason.slice) not in measured for reason in reasons):
        return 1.0, False
    drops = [_open_drop(row) for row in critical]
    return max(drops), all(drop <= row.max_drop for drop, row in zip(drops, critical, strict=True))


def _open_drop(row: Row) -> float:
    # A plain bootstrap of a few equal scores has no width, which proves nothing.
    if row.lo is None or row.hi is None or (row.verdict == "underpowered" and row.lo == row.hi):
        return 1.0
    return max(0.0, row.hi if row.lower_is_better else -row.lo)


def sides_of(evidence: Evidence) -> tuple[Side, Side]:
    """The baseline and the candidate."""
    main = evidence.main_pairs
    return evidence.sides or (side_of([pair.baseline for pair in main]), side_of([pair.candidate for pair in main]))


def side_of(runs: Sequence[Run]) -> Side:
    """One model's runs, as a side of a decision."""
    identity = runs[0].manifest.model if runs[0].manifest else None
    return Side(
        model=runs[0].model,
        weights_sha256=identity.merged_weights_sha256 if identity else None,
        pinned=identity.pinned if identity else None,
        runs=[run.id for run in runs if run.manifest],
        manifests={run.task: run.manifest for run in runs if run.manifest},
        cut_off=sum(is_cut_off(outcome) for run in runs for outcome in run.outcomes),
    )


def _policy_in_force(policy: Policy, pairs: Sequence[Pair]) -> dict[str, Any]:
    """The policy, with each task's overrides under `tasks`."""
    general = msgspec.to_builtins(policy)
    own = {
        pair.task: {key: value for key, value in msgspec.to_builtins(pair.policy).items() if value != general[key]}
        for pair in pairs
    }
    return {**general, "tasks": {task: departures for task, departures in own.items() if departures}}
