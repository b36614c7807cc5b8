"""A plan in the terminal."""

from itertools import groupby

from slmgate.records import SCORE
from slmgate.report.console import console, heading, plain, table
from slmgate.report.wording import percent
from slmgate.results.plan import Plan, SlicePlan

_HEADERS = ("slice", "n", "churn", "detects", "misses", "to detect", "to rule out", "shadow")


def show_plan(plan: Plan) -> None:
    drop = f"{percent(plan.drop)} points"
    console.print(
        plain(f"An equally good model is blocked {percent(plan.chance_of_false_block)}% of the time.", "bold")
    )
    console.print(
        plain(f"One that is {drop} worse everywhere is missed {percent(plan.chance_of_missing)}% of the time.", "bold")
    )
    for (task, metric), rows in groupby(plan.slices, lambda row: (row.task, row.metric)):
        heading(task, "" if metric == SCORE else metric)
        shown = table(*_HEADERS, right=_HEADERS[1:])
        for row in rows:
            shown.add_row(*map(plain, _cells(row)))
        console.print(shown)
    legend = (
        f"churn        % of examples that change either way, {'assumed' if plan.assumed_rates else 'as measured'}",
        "detects      the smallest drop, in points, that is found 80% of the time",
        f"misses       % of the time that a drop of {drop} in this slice alone is missed",
        "to detect    more labels needed to detect that drop 80% of the time",
        "to rule out  more labels needed for an equally good model to rule out max_drop.  * critical",
        "shadow       labels with which `slmgate shadow` does that on unlabelled traffic",
    )
    console.print(plain("\n" + "\n".join(legend), "dim"))


def _cells(row: SlicePlan) -> tuple[str, ...]:
    counts = (row.labels_to_detect, row.labels_to_rule_out, row.shadow_labels)
    labels = ("never" if more is None else f"{more:,}" for more in counts)
    shares = map(percent, (row.churn, row.smallest_detectable_drop, row.chance_of_missing))
    return row.slice + "*" * row.critical, f"{row.n:,}", *shares, *labels
