"""`compare`: decides between two sets of results that exist already."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.checks.registry import all_checks
from slmgate.checks.releases import release_of
from slmgate.config.arguments import by_keyword, verb
from slmgate.config.loading import policy_for
from slmgate.config.spec import ModelSpec, TaskSpec
from slmgate.data.loading import ready_task
from slmgate.data.other_logs import NO_SCORE, UNNAMED_TASK, Keys, Log, read_log
from slmgate.errors import DataError, SlmgateError, UsageError
from slmgate.gating.comparison import Comparison, Role, cluster_of
from slmgate.gating.decide import Checklist
from slmgate.gating.evidence import Evidence
from slmgate.gating.judging import judged
from slmgate.gating.scope import Scope, check_names, scope_seen, training_data_of, whole_task
from slmgate.heldout import protect
from slmgate.ledger.baseline import read_lock
from slmgate.records import SCORE, Example, Run
from slmgate.results.decision import Decision, Reason
from slmgate.runs.options import RunOptions
from slmgate.runs.workspace import PACK_SUFFIX, Workspace
from slmgate.settings import Place, suggest
from slmgate.wording import some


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
    swapped: bool = False,
    show_heldout: bool = False,
    config: str | Path | None = None,
) -> Decision:
    """Decides from results that exist already, and runs no model.

    Args:
        baseline: A run id, a packed run, rows of `{id, score, slices}`, an export, or a log of another tool.
        candidate: The other side, in any of the same forms.
        critical: Slices that may block, beside those of the policy.
        task: Picks one task of several, or names the task of a plain file.
        policy: Keys of the config's `gate` section. They win over the config, and their lists add to its lists.
        id_key: The key of a row's id in a file of scores. A dot descends, as in `a.b`.
        score_key: The key, or the log's metric, to take as the score.
        slice_keys: Keys whose values are slices.
        cluster_key: The key that ties the examples of one document together.
        swapped: Whether the project's baseline may stand as the candidate. Naming both sides by keyword says so too.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> before, after = (run.id for run in slmgate.run("prod", "next").runs)
        >>> slmgate.compare(before, after, critical=["lang:de"]).decision
        'block'
    """
    keys = Keys(id=id_key, score=score_key, slices=tuple(slice_keys), cluster=cluster_key)
    options: RunOptions = {"config": config, "task": task, "policy": policy, "critical": critical}
    with Workspace(options) as project:
        sides = Sides(project, baseline, candidate, keys)
        if not (swapped or by_keyword("candidate")):
            sides.refuse_wrong_order(candidate)
        return Checklist(all_checks(), release_of(project, sides.training_data, sides.scopes)).decide(sides.evidence)


class Sides:
    """Two results as comparisons, each with its task's settings if the config has that task.

    Args:
        project: The project.
        baseline: The baseline's result.
        candidate: The candidate's result.
        keys: Where a file holds its ids, scores and slices.
    """

    def __init__(self, project: Workspace, baseline: str | Path, candidate: str | Path, keys: Keys) -> None:
        general, task = policy_for(project.config), project.options.get("task")
        self.project, self.keys = project, replace(keys, metrics=(*general.metrics, *general.floors))
        logs = [read_side(project, reference, self.keys) for reference in (baseline, candidate)]
        runs, unpaired = match_tasks(logs[0], logs[1], str(task) if task else None)
        self.evidence = Evidence(facts=[*unpaired, *(reason for log in logs for reason in log.reasons)])
        for old, new in runs:
            protect([outcome.example for outcome in new.outcomes])
            self.evidence += self._compared(old, new, [metric for log in logs for metric in log.lower_is_better])
        check_names(project, list(map(scope_seen, self.evidence.comparisons)))
        self.training_data = training_data_of(
            project.config, runs[0][1].model, ModelSpec(source=runs[0][1].model), Place()
        )
        self.scopes = list(map(self._scope, self.evidence.comparisons))

    def refuse_wrong_order(self, candidate: str | Path) -> None:
        """`gate` takes the candidate first, so a habit from there would turn every drop into a gain."""
        config, lock = self.project.config, read_lock(self.project)
        old, new = self.evidence.comparisons[0].baseline, self.evidence.comparisons[0].candidate

        def is_baseline(run: Run) -> bool:
            if lock:
                weights = run.manifest.model.merged_weights_sha256 if run.manifest else None
                return run.id in lock.runs or (lock.pinned == "verified" and weights == lock.weights_sha256)
            named = config.gate.baseline
            sources = [named, config.models[named].source if named in config.models else named] if named else []
            return any(
                run.model == one or config.place.path(one).resolve() == Path(run.model).resolve() for one in sources
            )

        if is_baseline(new) and not is_baseline(old):
            raise UsageError(
                f"{candidate} is the project's baseline, but stands in the candidate's place. `compare` takes the "
                "baseline first. If you mean this order, add --swapped, or in Python name both sides by keyword."
            )

    def _compared(self, old: Run, new: Run, lower_is_better: list[str]) -> Evidence:
        check_comparable(old, new)
        spec = self._spec(new)
        policy = policy_for(self.project.config, new.task, spec)
        role: Role = "smoke" if spec.smoke else "task"
        evidence = self._judged(Comparison(old, new, policy, role, self._cluster(new, spec), whole=True))
        (scored,) = evidence.comparisons
        main = main_metric(scored.baseline, scored.candidate, self.keys.score)
        lower = [*lower_is_better, *_metrics(old, new, lambda scorer: scorer.get("lower_is_better", ()))]
        comparison = replace_fields(
            scored,
            baseline=with_score(scored.baseline, main),
            candidate=with_score(scored.candidate, main),
            policy=policy.adding(lower_is_better=[SCORE if metric == main else metric for metric in lower]),
            uncalibrated={SCORE if metric == main else metric: why for metric, why in scored.uncalibrated.items()},
        )
        facts = list(evidence.facts)
        if main != SCORE and not self.keys.score and len(comparison.metrics) > 1:
            message = f"{new.task}: score is {main}; --score-key picks another."
            facts.append(Reason(level="note", rule="main-metric", task=new.task, message=message))
        return Evidence([comparison], facts)

    def _scope(self, comparison: Comparison) -> Scope:
        """The slices and metrics that the config gates on are requirements, also if the results lack them."""
        scope = scope_seen(comparison)
        if comparison.baseline.manifest or comparison.candidate.manifest:
            with suppress(SlmgateError):
                if comparison.task in self.project.config.tasks:
                    examples = whole_task(self.project, comparison.task).dataset.examples
                    return scope._replace(slices=scope.slices | {name for one in examples for name in one.slices})
            return scope
        return scope.with_names_of_its_policy()

    def _spec(self, run: Run) -> TaskSpec:
        config = self.project.config
        if run.task in config.tasks:
            return config.tasks[run.task]
        ready = ready_task(run.task, config.root) if run.manifest else None
        return TaskSpec(data=run.task, smoke=bool(ready and ready.get("smoke")))

    def _judged(self, comparison: Comparison) -> Evidence:
        """Only the config shows whether a stored run's judge is calibrated."""
        old, new = comparison.baseline, comparison.candidate
        metrics = _metrics(old, new, lambda scorer: [SCORE] if scorer["type"] == "judge" else [])
        if metrics and new.task in self.project.config.tasks:
            task = whole_task(self.project, new.task)
            if self.project.scoring(task).manifest() == _scorers(old, new):
                return judged(self.project, task, comparison)
        why = "the config has no task with this judge, so its calibration is unknown"
        return Evidence([replace_fields(comparison, uncalibrated=dict.fromkeys(metrics, why))])

    def _cluster(self, run: Run, spec: TaskSpec) -> str | None:
        key = self.keys.cluster or spec.cluster
        if key and not any(cluster_of(outcome.example, key) for outcome in run.outcomes):
            raise DataError(f"{run.model}: no example has the cluster key {key!r}.")
        return key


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


_GATE_INSTEAD = "`slmgate gate CANDIDATE --baseline BASELINE` scores both sides again, and reuses stored outputs."


def read_side(project: Workspace, reference: str | Path, keys: Keys) -> Log:
    """A run id, a packed run, or a file of results."""
    path = Path(reference)
    if path.suffix == PACK_SUFFIX:
        from slmgate.runs.packs import unpack

        return Log([project.store.load_run(run.id) for run in unpack(project.store, path)])
    if path.exists():
        return read_log(path, keys)
    if project.config.store_folder.exists() and project.store.find_run(str(reference)):
        return Log([project.store.load_run(str(reference))])
    hint = " For a model, use `slmgate gate`." if reference in project.config.models else ""
    raise UsageError(f"{reference} is neither a file nor the id of a stored run.{hint}")


def match_tasks(baseline: Log, candidate: Log, only: str | None) -> tuple[list[tuple[Run, Run]], list[Reason]]:
    """Two single runs are paired whatever their task names; several are paired by task.

    `only` picks or names one task.
    """
    if only:
        baseline, candidate = _only(baseline, only), _only(candidate, only)
    if len(baseline.runs) == len(candidate.runs) == 1:
        old, new = baseline.runs[0], candidate.runs[0]
        task = old.task if new.task == UNNAMED_TASK or (old.manifest and not new.manifest) else new.task
        return [(replace(old, task=task), replace(new, task=task))], []
    olds, news = _by_task(baseline), _by_task(candidate)
    if olds.keys().isdisjoint(news):
        raise DataError(f"The two sides have no task in common: {some(list(olds))} against {some(list(news))}.")
    unpaired = [
        Reason(level="inconclusive", rule="missing-scores", task=task, message=f"{task}: the {side} has no run of it.")
        for side, tasks in (("candidate", olds.keys() - news.keys()), ("baseline", news.keys() - olds.keys()))
        for task in sorted(tasks)
    ]
    return [(olds[task], news[task]) for task in olds if task in news], unpaired


def _only(log: Log, task: str) -> Log:
    runs = [replace(run, task=task) for run in log.runs if run.task == task or len(log.runs) == 1]
    if not runs:
        raise UsageError(f"--task: {log.runs[0].model} has no run of {task!r}. {suggest(task, _by_task(log))}")
    return replace(log, runs=runs)


def _by_task(log: Log) -> dict[str, Run]:
    runs = {run.task: run for run in log.runs}
    if (
        len(runs) < len(log.runs)
        or len({run.manifest.model.merged_weights_sha256 for run in log.runs if run.manifest}) > 1
    ):
        listed = some([f"{run.id} ({run.model} on {run.task})" for run in log.runs])
        raise UsageError(
            f"These runs must come from one model, with one run per task. Name one of them by id: {listed}."
        )
    return runs


def check_comparable(old: Run, new: Run) -> None:
    both = f"{old.model} and {new.model}"
    if old.manifest and new.manifest:
        if old.manifest.dataset_sha256 != new.manifest.dataset_sha256:
            versions = " and ".join(
                f"{run.dataset} ({run.manifest.dataset_sha256[:8]})" for run in (old, new) if run.manifest
            )
            raise DataError(f"{both} ran on different dataset versions: {versions}. {_GATE_INSTEAD}")
        if old.manifest.scorers != new.manifest.scorers:
            raise DataError(f"{both} were scored by different scorers or scorer versions. {_GATE_INSTEAD}")
        return
    examples = {outcome.example.id: outcome.example for outcome in old.outcomes}
    shared = [(examples[o.example.id], o.example) for o in new.outcomes if o.example.id in examples]
    if not shared:
        firsts = " and ".join(repr(run.outcomes[0].example.id) for run in (old, new))
        raise DataError(f"{both} have no id in common: they start with {firsts}.")
    if unlike := [first.id for first, second in shared if first != second and any(_disagreements(first, second))]:
        parts = " and ".join(_disagreements(*next(pair for pair in shared if pair[0].id == unlike[0])))
        raise DataError(f"{both} use the same id for different examples, with another {parts}: {some(unlike)}.")


def _disagreements(first: Example, second: Example) -> Iterator[str]:
    """Only values that both sides have can conflict."""
    parts = {
        "input": (first.input, second.input),
        "expected answer": (first.expected, second.expected),
        "doc_hash": (first.extra.get("doc_hash"), second.extra.get("doc_hash")),
    }
    for name, (one, other) in parts.items():
        comparable = type(one) is type(other) and one is not None and "" not in (one, other)
        if comparable and _unspaced(one) != _unspaced(other):
            yield name


def _unspaced(value: object) -> object:
    """A table changes a text's line ends, and guards it against formulas with a leading quote."""
    return value.lstrip("'").split() if isinstance(value, str) else value


def main_metric(old: Run, new: Run, asked: str | None) -> str:
    """The metric to use as `score`: the requested one, else `score`, else the baseline's first with a 0 to 1 range."""
    olds, news = (dict.fromkeys(name for o in run.outcomes for name in o.scores) for run in (old, new))
    for run, names in ((old, olds), (new, news)):
        if not names and not run.manifest and all(o.error == NO_SCORE for o in run.outcomes):
            raise DataError(f"{run.model}: no row has a {asked or SCORE!r}. --score-key names another key.")
    if asked and asked not in olds | news:
        raise UsageError(f"--score-key: {new.task} has no metric {asked!r}. {suggest(asked, olds | news)}")
    if asked or old.manifest or new.manifest or SCORE in olds | news:
        return asked or SCORE
    unscaled = {name for o in old.outcomes for name, value in o.scores.items() if not 0 <= value <= 1}
    return min(olds | news, key=lambda name: (name in unscaled, name not in news), default=SCORE)


def with_score(run: Run, metric: str) -> Run:
    """The run with `metric` as its `score`. A stored run keeps its own score if only the file uses that name."""
    if metric == SCORE or (run.manifest and not any(metric in outcome.scores for outcome in run.outcomes)):
        return run
    renamed = (
        {SCORE if name == metric else name: value for name, value in outcome.scores.items() if name != SCORE}
        for outcome in run.outcomes
    )
    return replace(run, outcomes=[replace(o, scores=scores) for o, scores in zip(run.outcomes, renamed, strict=True)])
