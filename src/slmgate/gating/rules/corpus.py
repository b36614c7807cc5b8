"""The rules that a corpus metric needs beside those of its rows."""

from collections.abc import Iterator

from msgspec.structs import replace

from slmgate.gating.pairs import Pair
from slmgate.gating.rules.registry import pair_rule, task_reason
from slmgate.results.decision import Reason
from slmgate.stats.paired import DECIMALS


@pair_rule("task")
def _uncounted(pair: Pair) -> Iterator[Reason]:
    for metric in filter(pair.is_gated, pair.metrics):
        if metric not in pair.columns and metric not in pair.corpus_values:
            message = f"{metric} cannot be compared. Both sides need counts for it, under the same formula."
            yield task_reason(pair, "inconclusive", "missing-scores", message, metric)


@pair_rule("task")
def _floors(pair: Pair) -> Iterator[Reason]:
    for metric in sorted(pair.floors.keys() & pair.corpus_values.keys()):
        floor, value, sign = pair.floors[metric], pair.corpus_values[metric], pair.policy.sign(metric)
        best = round(value.measured.candidate + sign * value.leeway, DECIMALS)
        if sign * (best - floor) < 0:
            bound = f"below its floor of {floor:.2%}" if sign > 0 else f"above its ceiling of {floor:.2%}"
            message = (
                f"{metric} is {'at best ' * bool(value.missing)}{best:.2%}, {bound}. "
                f"The baseline has {value.measured.baseline:.2%}."
            )
            yield replace(task_reason(pair, "block", "floor", message, metric), amount=abs(best - floor))
