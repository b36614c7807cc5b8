"""`plan`: what the suite can detect, and how many labels it lacks."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from slmgate.config.arguments import verb
from slmgate.errors import UsageError
from slmgate.gating.pairs import Pair
from slmgate.gating.planning import Layout, make_plan
from slmgate.gating.rows import churn_of
from slmgate.interop.logs import Keys
from slmgate.records import OVERALL, SCORE, Example, Outcome, Run
from slmgate.release.compare import Comparison
from slmgate.release.preflight import check_policy, policy_of, with_critical
from slmgate.results.plan import Plan
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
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
    critical: Sequence[str] = (),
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
        critical: Slices that may block, beside those of the policy.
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
    with Project(options) as project:
        if baseline is not None and candidate is not None:
            keys = Keys(id=id_key, score=score_key, slices=tuple(slice_keys), cluster=cluster_key)
            pairs = Comparison(project, baseline, candidate, critical, keys=keys).pairs
        else:
            pairs = [_of_sizes(project, sizes)] if sizes else _of_tasks(project, critical)
            churn = ASSUMED_CHURN if churn is None else churn
    layouts = [layout for pair in pairs if pair.role == "task" for layout in _layouts(pair, churn)]
    if not layouts:
        raise UsageError(
            "There is nothing to plan for: a smoke task has no critical rows, and unscored runs have no rates."
        )
    return make_plan(layouts, drop, assumed_rates=churn is not None)


def _of_sizes(project: Project, sizes: Sequence[int]) -> Pair:
    names = [OVERALL] if len(sizes) == 1 else [f"slice-{number}" for number in range(1, len(sizes) + 1)]
    examples = [Example(f"{name}/{i}", slices=(name,)) for name, n in zip(names, sizes, strict=True) for i in range(n)]
    run = _unchanged("assumed", examples, [SCORE])
    return Pair(run, run, with_critical(project.config.gate, names))


def _of_tasks(project: Project, critical: Sequence[str]) -> list[Pair]:
    check_policy(project, critical)
    # How much a corpus metric varies depends on the answers, so it cannot be planned for.
    means = {task: project.scoring(task).metrics - project.scoring(task).corpus_metrics for task in project.tasks}
    runs = {task: _unchanged(task.name, task.examples, {SCORE, *means[task]}) for task in project.tasks}
    return [
        Pair(run, run, policy_of(project, task, critical), cluster=task.spec.cluster)
        for task, run in runs.items()
        if not task.spec.smoke
    ]


def _unchanged(task: str, examples: list[Example], metrics: Iterable[str]) -> Run:
    """A placeholder run, for planning before any real run exists."""
    scores = dict.fromkeys(metrics, 1.0)
    return Run(id="", model="", task=task, outcomes=[Outcome(example, scores=scores) for example in examples])


def _layouts(pair: Pair, churn: float | None) -> Iterator[Layout]:
    for metric in filter(pair.policy.gates, pair.columns):
        column = pair.columns[metric]
        if np.isnan(column.gains()).all():
            continue
        gains = np.nan_to_num(column.gains())
        slices = {name: inside for name, places in pair.slices.items() if len(inside := places[column.applies[places]])}
        yield Layout(
            pair.task,
            metric,
            pair.policy,
            slices,
            {name: churn_of(gains[places]) if churn is None else churn for name, places in slices.items()},
            {name: design_effect(gains[places], pair.clusters_at(places)) for name, places in slices.items()},
        )
