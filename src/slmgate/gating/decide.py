"""From pairs of runs to a decision."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.gating.changes import changes, differences
from slmgate.gating.explain import explain
from slmgate.gating.pairs import Pair
from slmgate.gating.row_rules import row_reasons
from slmgate.gating.rows import findings
from slmgate.gating.task_rules import is_cut_off, task_reasons
from slmgate.records import Run
from slmgate.results.decision import Decision, Level, Reason, Ruling, Side

_PRECEDENCE = get_args(Level)
_EXPLAINED = ("critical-regression", "collapse", "regression", "floor", "smoke")


def decide(
    pairs: Sequence[Pair],
    policy: Policy,
    more: Iterable[Reason] = (),
    *,
    show_heldout: bool = False,
    final_share: float = 1.0,
    unfinished: Pair | None = None,
) -> Decision:
    """Applies every rule that needs only the runs; `more` are the reasons that the caller found.

    The `unfinished` pair was stopped for how it looked, so its rows are shown and no fixed-size test is made of them.
    """
    found = findings(pairs, final_share)
    reasons = [*more, *(reason for f in found if f.pair is not unfinished for reason in row_reasons(f))]
    reasons += [reason for pair in pairs if pair is not unfinished for reason in task_reasons(pair)]
    baseline, candidate = _side([pair.baseline for pair in pairs]), _side([pair.candidate for pair in pairs])
    reasons += [*_same_run(pairs), *_unverified("baseline", baseline), *_unverified("candidate", candidate)]
    changed = [changes(pair, show_heldout) for pair in sorted(pairs, key=lambda pair: pair.role != "task")]
    troubled = {reason.task for reason in reasons if reason.rule in _EXPLAINED}
    decision = Decision(
        decision="inconclusive",
        policy=_policy_in_force(policy, pairs),
        baseline=baseline,
        candidate=candidate,
        reasons=[],
        rows=[finding.row for finding in found],
        changed=[change for shown, _ in changed for change in shown],
        heldout_changed=sum(hidden for _, hidden in changed),
        explanations=[told for pair in pairs if pair.task in troubled for told in explain(pair, show_heldout)],
        differences=differences(pairs),
    )
    return with_reasons(decision, reasons)


def with_reasons(decision: Decision, more: Iterable[Reason]) -> Decision:
    """The decision with further reasons, the gravest first."""
    reasons = sorted([*decision.reasons, *more], key=lambda reason: _PRECEDENCE.index(reason.level))
    return replace(decision, decision=ruling(reasons), reasons=reasons)


def ruling(reasons: Iterable[Reason]) -> Ruling:
    gravest: Level = min((reason.level for reason in reasons), key=_PRECEDENCE.index, default="note")
    return "pass" if gravest == "note" else gravest


def fails_smoke(pair: Pair) -> bool:
    return any(reason.rule == "smoke" for finding in findings([pair]) for reason in row_reasons(finding))


def _side(runs: list[Run]) -> Side:
    identity = runs[0].manifest.model if runs[0].manifest else None
    return Side(
        model=runs[0].model,
        weights_sha256=identity.weights_sha256 if identity else None,
        pinned=identity.pinned if identity else None,
        runs=[run.id for run in runs if run.manifest],
        manifests={run.task: run.manifest for run in runs if run.manifest},
        cut_off=sum(is_cut_off(outcome) for run in runs for outcome in run.outcomes),
    )


def _same_run(pairs: Sequence[Pair]) -> Iterator[Reason]:
    if all(pair.baseline.id == pair.candidate.id for pair in pairs):
        message = "The baseline and the candidate are one and the same run, so nothing was compared."
        yield Reason(level="warn", rule="same-run", message=message)


def _unverified(name: str, side: Side) -> Iterator[Reason]:
    if side.pinned in ("declared", "unpinned"):
        message = f"The {name}'s weights are {side.pinned}: nothing shows which model gave these answers."
        yield Reason(level="note", rule="unverified", message=message)


def _policy_in_force(policy: Policy, pairs: Sequence[Pair]) -> dict[str, Any]:
    """The policy, with each task's departures from it under `tasks`."""
    general = msgspec.to_builtins(policy)
    own = {
        pair.task: {key: value for key, value in msgspec.to_builtins(pair.policy).items() if value != general[key]}
        for pair in pairs
    }
    return {**general, "tasks": {task: departures for task, departures in own.items() if departures}}
