"""`plan`: what the suite can detect, and how many labels it lacks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from slmgate.api.compare import Sides
from slmgate.config.arguments import verb
from slmgate.config.loading import policy_for
from slmgate.data.other_logs import Keys
from slmgate.errors import UsageError
from slmgate.gating.comparison import Comparison
from slmgate.gating.early import placeholder_run
from slmgate.gating.planning import Layout, make_plan
from slmgate.gating.rows import churn_of
from slmgate.gating.scope import checked_scopes
from slmgate.records import OVERALL, Example
from slmgate.results.plan import Plan
from slmgate.runs.options import RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.stats.paired import design_effect

ASSUMED_CHURN = 0.06


@verb
def plan(
    baseline: str | Path | None = None,
    candidate: str | Path | None = None,
    *,
    drop: float = 0.05,
    churn: float | None = None,
    sizes: Sequence[int] = (),
    id_key: str | None = None,
    score_key: str | None = None,
    slice_keys: Sequence[str] = (),
    cluster_key: str | None = None,
    **options: Unpack[RunOptions],
) -> Plan:
    """Reports which drops the gate can detect, and how many more labels each slice needs.

    The slices come from two results, from `sizes`, or else from the work that the options name.

    Args:
        baseline: A result in any form that `compare` takes. Give both results or neither.
        candidate: The other result.
        drop: The drop that should be detected, as a fraction.
        churn: The share of examples that change between two equal models. The default is as measured, or else 6%.
        sizes: The sizes of critical slices that do not exist yet.
        id_key: The key of a row's id in a file of scores. A dot descends, as in `a.b`.
        score_key: The key, or the log's metric, to take as the score.
        slice_keys: Keys whose values are slices.
        cluster_key: The key that ties the examples of one document together.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> [(one.slice, one.n) for one in slmgate.plan(data=rows, critical="lang:de").slices if one.critical]
        [('overall', 200), ('lang:de', 100)]
    """
    if not 0 < drop <= 1 or not 0 <= (churn or 0) <= 1 or min(sizes, default=1) < 1:
        raise UsageError("--drop and --churn are fractions, such as 0.05 for 5 points, and --size is at least 1.")
    if (baseline is None) != (candidate is None) or (baseline and sizes):
        raise UsageError("Give both a baseline and a candidate, or --size, or one of --suite, --task and --data.")
    with Workspace(options) as project:
        if baseline is not None and candidate is not None:
            keys = Keys(id=id_key, score=score_key, slices=tuple(slice_keys), cluster=cluster_key)
            comparisons = Sides(project, baseline, candidate, keys).evidence.comparisons
        else:
            comparisons = [_of_sizes(project, sizes)] if sizes else _of_tasks(project)
            churn = ASSUMED_CHURN if churn is None else churn
    layouts = [
        layout for comparison in comparisons if comparison.role == "task" for layout in _layouts(comparison, churn)
    ]
    if not layouts:
        raise UsageError(
            "There is nothing to plan for: a smoke task has no critical rows, and unscored runs have no rates."
        )
    return make_plan(layouts, drop, assumed_rates=churn is not None)


def _of_sizes(project: Workspace, sizes: Sequence[int]) -> Comparison:
    names = [OVERALL] if len(sizes) == 1 else [f"slice-{number}" for number in range(1, len(sizes) + 1)]
    examples = [Example(f"{name}/{i}", slices=(name,)) for name, n in zip(names, sizes, strict=True) for i in range(n)]
    run = placeholder_run("assumed", examples, [])
    return Comparison(run, run, policy_for(project.config).adding(critical=names))


def _of_tasks(project: Workspace) -> list[Comparison]:
    comparisons = []
    for task, scope in zip(project.tasks, checked_scopes(project), strict=True):
        # How much a corpus metric varies depends on the answers, so it cannot be planned for.
        run = placeholder_run(task.name, task.examples, scope.metrics - project.scoring(task).corpus_metrics)
        comparisons.append(Comparison(run, run, scope.policy, "smoke" if scope.smoke else "task", task.spec.cluster))
    return comparisons


def _layouts(comparison: Comparison, churn: float | None) -> Iterator[Layout]:
    for metric in filter(comparison.policy.gates, comparison.columns):
        column = comparison.columns[metric]
        if np.isnan(column.gains()).all():
            continue
        gains = np.nan_to_num(column.gains())
        slices = {
            name: inside for name, places in comparison.slices.items() if len(inside := places[column.applies[places]])
        }
        yield Layout(
            comparison.task,
            metric,
            comparison.policy,
            slices,
            {name: churn_of(gains[places]) if churn is None else churn for name, places in slices.items()},
            {name: design_effect(gains[places], comparison.clusters_at(places)) for name, places in slices.items()},
        )
