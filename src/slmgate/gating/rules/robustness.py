"""Reports how often each side's right answers hold in the variants of their examples."""

from collections.abc import Iterator

from slmgate.data.robustness import holding
from slmgate.gating.pairs import Pair
from slmgate.gating.rules.registry import pair_rule, task_reason
from slmgate.records import SCORE
from slmgate.results.decision import Reason
from slmgate.results.runs import Holding


@pair_rule("task")
def _robustness(pair: Pair) -> Iterator[Reason]:
    """Only a note, since each kind of variant is a slice that the other rules judge."""
    if pair.policy.sign(SCORE) < 0:
        return
    old, new = ({found.kind: found for found in holding(run.outcomes)} for run in (pair.baseline, pair.candidate))
    if shares := [f"{kind} {_share(new[kind])} (baseline {_share(old[kind])})" for kind in new if kind in old]:
        message = f"the candidate's right answers that hold in a variant: {', '.join(shares)}."
        yield task_reason(pair, "note", "robustness", message)


def _share(found: Holding) -> str:
    return f"{found.held:,} of {found.n:,}"
