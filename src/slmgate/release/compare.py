"""`compare`: decides between two sets of results that exist already."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.loading import overridden
from slmgate.config.policy import Policy
from slmgate.config.spec import TaskSpec
from slmgate.data.loading import ready_task
from slmgate.errors import DataError
from slmgate.gating.decide import decide
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair, cluster_of
from slmgate.gating.reach import Scope, require, targets
from slmgate.gating.rules.registry import task_reason
from slmgate.interop.logs import Keys
from slmgate.judges.gate import JudgedPair, judge_pair
from slmgate.records import SCORE, Run
from slmgate.release.preflight import (
    check_general_policy,
    check_task_policy,
    unmeasured,
    whole_task,
    with_critical,
    with_faults,
)
from slmgate.release.sides import check_comparable, main_metric, match_tasks, read_side, with_score
from slmgate.results.decision import Decision, Reason
from slmgate.results.judging import Calibration
from slmgate.runs.project import Project
from slmgate.runs.tasks import task_policy
from slmgate.settings import Place, convert


@verb
def compare(
    baseline: str | Path,
    candidate: str | Path,
    *,
    critical: Sequence[str] = (),
    task: str | None = None,
    policy: dict[str, Any] | None = None,
    id_key: str | None = None,
    score_key: str | None = None,
    slice_keys: Sequence[str] = (),
    cluster_key: str | None = None,
    show_heldout: bool = False,
    config: str | Path | None = None,
) -> Decision:
    """Decides from results that exist already, and runs no model.

    Args:
        baseline: A run id, a packed run, rows of `{id, score, slices}`, an export, or a log of another tool.
        candidate: The other side, in any of the same forms.
        critical: Slices that may block, beside those of the policy.
        task: Picks one task of several, or names the task of a plain file.
        policy: Keys of the config's `gate` section. They win over the config.
        id_key: The key of a row's id in a file of scores. A dot descends, as in `a.b`.
        score_key: The key, or the log's metric, to take as the score.
        slice_keys: Keys whose values are slices.
        cluster_key: The key that ties the examples of one document together.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> before, after = (run.id for run in slmgate.run("prod", "next").runs)
        >>> slmgate.compare(before, after, critical=["lang:de"]).decision
        'block'
    """
    keys = Keys(id=id_key, score=score_key, slices=tuple(slice_keys), cluster=cluster_key)
    with Project({"config": config, "task": task}) as project:
        found = Comparison(project, baseline, candidate, critical, policy, keys)
        evidence = Evidence(found.pairs, found.reasons, calibrations=found.calibrations)
        return decide(evidence, found.flagged(project.config.gate), show_heldout=show_heldout)


class Comparison:
    """Two sides as pairs of runs, each with its task's settings if the config has that task."""

    def __init__(
        self,
        project: Project,
        baseline: str | Path,
        candidate: str | Path,
        critical: Sequence[str],
        flags: dict[str, Any] | None = None,
        keys: Keys | None = None,
    ) -> None:
        self.project, self.critical, self.flags = project, critical, flags or {}
        general, task = self.flagged(project.config.gate), project.options.get("task")
        self.keys = replace(keys or Keys(), metrics=(*general.metrics, *general.floors))
        logs = [read_side(project, reference, self.keys) for reference in (baseline, candidate)]
        runs, unpaired = match_tasks(logs[0], logs[1], str(task) if task else None)
        self.reasons: list[Reason] = [*unpaired, *(reason for log in logs for reason in log.reasons)]
        self.pairs: list[Pair] = []
        self.calibrations: list[Calibration] = []
        for old, new in runs:
            self._add(old, new, [metric for log in logs for metric in log.lower_is_better])
        self._check_reach()

    def flagged(self, policy: Policy) -> Policy:
        """Flags add to the config's lists, and replace its other values."""
        lists = {
            key: [*getattr(policy, key), *v] for key, v in self.flags.items() if key in ("metrics", "lower_is_better")
        }
        return with_critical(overridden(policy, self.flags | lists, Place()), self.critical)

    def _add(self, old: Run, new: Run, lower_is_better: list[str]) -> None:
        check_comparable(old, new)
        spec = self._spec(new)
        judged = self._judged(old, new)
        main = main_metric(judged.baseline, judged.candidate, self.keys.score)
        lower = [*lower_is_better, *_metrics(old, new, lambda scorer: scorer.get("lower_is_better", ()))]
        policy = task_policy(self.project.config, new.task, spec)
        policy = with_faults(policy, [SCORE if metric == main else metric for metric in lower])
        pair = Pair(
            with_score(judged.baseline, main),
            with_score(judged.candidate, main),
            self.flagged(policy),
            "smoke" if spec.smoke else "task",
            self._cluster(new, spec),
            {SCORE if metric == main else metric: why for metric, why in judged.uncalibrated.items()},
        )
        self.pairs.append(pair)
        self.calibrations += judged.calibrations
        self.reasons += judged.reasons
        if main != SCORE and not self.keys.score and len(pair.metrics) > 1:
            self.reasons.append(
                task_reason(pair, "note", "main-metric", f"score is {main}; --score-key picks another.")
            )

    def _spec(self, run: Run) -> TaskSpec:
        config = self.project.config
        if run.task in config.tasks:
            return config.tasks[run.task]
        ready = ready_task(run.task, config.root) if run.manifest else None
        return TaskSpec(data=run.task, smoke=bool(ready and ready.get("smoke")))

    def _judged(self, old: Run, new: Run) -> JudgedPair:
        """Only the config shows whether a stored run's judge is calibrated."""
        metrics = _metrics(old, new, lambda scorer: [SCORE] if scorer["type"] == "judge" else [])
        if metrics and new.task in self.project.config.tasks:
            task = whole_task(self.project, new.task)
            if self.project.scoring(task).manifest() == _scorers(old, new):
                return judge_pair(self.project, task, old, new)
        why = "the config has no task with this judge, so its calibration is unknown"
        return JudgedPair(old, new, uncalibrated=dict.fromkeys(metrics, why))

    def _cluster(self, run: Run, spec: TaskSpec) -> str | None:
        key = self.keys.cluster or spec.cluster
        if key and not any(cluster_of(outcome.example, key) for outcome in run.outcomes):
            raise DataError(f"{run.model}: no example has the cluster key {key!r}.")
        return key

    def _check_reach(self) -> None:
        scopes = [Scope(set(pair.slices), set(pair.metrics)) for pair in self.pairs if pair.role == "task"]
        require(targets(convert(self.flags, Policy, Place())), scopes, Place())
        for pair in self.pairs:
            if pair.task in self.project.config.tasks:
                check_task_policy(self.project, pair.task, [Scope(set(pair.slices), set(pair.metrics))])
        check_general_policy(self.project, self.critical, scopes)
        self.reasons += self._unguarded(scopes)

    def _unguarded(self, scopes: list[Scope]) -> Iterator[Reason]:
        """A file may lack the slices or metrics that the config gates its task on."""
        pair = self.pairs[0]
        if pair.baseline.manifest or pair.candidate.manifest:
            return
        for target in targets(pair.policy):
            if target.key in ("critical", "metrics", "floors") and not any(map(target.is_in, scopes)):
                message = f"The config guards the {target.noun} {target.pattern}, which these results do not have."
                yield from unmeasured(pair.policy, message)


def _scorers(old: Run, new: Run) -> list[dict[str, Any]]:
    manifest = new.manifest or old.manifest
    return manifest.scorers if manifest else []


def _metrics(old: Run, new: Run, pick: Callable[[dict[str, Any]], Iterable[str]]) -> list[str]:
    """The metrics under which the runs hold what `pick` takes of each scorer: details, or `score` for its value."""
    return [
        metric
        for place, scorer in enumerate(_scorers(old, new))
        for own in pick(scorer)
        for metric in ([scorer.get("name"), place == 0 and SCORE] if own == SCORE else [own])
        if metric
    ]
