"""What a gate checks before any inference."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.errors import ConfigError
from slmgate.gating.pairs import cluster_of
from slmgate.gating.reach import Scope, Target, require, targets
from slmgate.gating.wording import count, some
from slmgate.records import INCIDENT, OVERALL, SCORE
from slmgate.results.decision import Level, Reason
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.tasks import Task, prepare_tasks
from slmgate.settings import Place, convert, suggest


def policy_of(project: Project, task: Task, critical: Sequence[str] = ()) -> Policy:
    """A task's policy, with the slices named on the command line and what its scorers say of their metrics."""
    return with_critical(with_faults(task.policy, sorted(project.scoring(task).lower_is_better)), critical)


def with_faults(policy: Policy, metrics: Sequence[str]) -> Policy:
    return replace(policy, lower_is_better=tuple(dict.fromkeys([*policy.lower_is_better, *metrics])))


def with_critical(policy: Policy, critical: Sequence[str]) -> Policy:
    return replace(policy, critical=tuple(dict.fromkeys([*policy.critical, *_listed(critical)])))


def _listed(critical: Sequence[str]) -> Sequence[str]:
    """One slice may be given by itself."""
    return [critical] if isinstance(critical, str) else critical


def check_policy(project: Project, critical: Sequence[str]) -> None:
    scopes = {task: _scope(project, task) for task in project.tasks}
    for task, scope in scopes.items():
        if task.name in project.config.tasks:
            check_task_policy(project, task.name, [scope])
        _check_cluster(task)
    check_general_policy(project, critical, [scope for task, scope in scopes.items() if not task.spec.smoke])


def check_task_policy(project: Project, name: str, scopes: list[Scope]) -> None:
    """A task's own `gate` must match the selected examples or, failing that, its whole dataset."""
    place = project.config.place / "tasks" / name / "gate"
    own = convert(project.config.tasks[name].gate, Policy, place)
    if own.baseline:
        raise ConfigError(f"{place / 'baseline'}: a gate has one baseline for all its tasks. Name it in `gate`.")
    require(targets(own), chain(scopes, _whole_scopes(project, [name])), place)


def check_general_policy(project: Project, critical: Sequence[str], scopes: list[Scope]) -> None:
    """A flag must match the selected tasks. The config's `gate` must match those or any other task in the config."""
    config = project.config
    require((Target("critical", pattern) for pattern in _listed(critical)), scopes, Place())
    others = _whole_scopes(project, [name for name, spec in config.tasks.items() if not spec.smoke])
    require(targets(config.gate), chain(scopes, others), config.place / "gate")


def whole_task(project: Project, name: str) -> Task:
    return prepare_tasks(project.config, {"task": name, "split": "all"})[0]


def _whole_scopes(project: Project, names: list[str]) -> Iterator[Scope]:
    return (_scope(project, whole_task(project, name)) for name in names)


def _scope(project: Project, task: Task) -> Scope:
    slices = {name for example in (*task.dataset.examples, *task.examples) for name in example.slices}
    return Scope({OVERALL, *slices}, {SCORE, *project.scoring(task).metrics})


def _check_cluster(task: Task) -> None:
    key = task.spec.cluster
    if key and not any(cluster_of(example, key) for example in task.dataset.examples):
        known = (name for example in task.dataset.examples for name in example.extra)
        raise ConfigError(f"{task.place / 'cluster'}: no example has the key {key!r}. {suggest(key, known)}")


def unsampled_slices(task: Task, policy: Policy) -> Iterator[Reason]:
    """A critical slice that the split or limit leaves empty has no row, so nothing else would report it."""
    if task.spec.smoke:
        return
    held, run = ({name for e in examples for name in e.slices} for examples in (task.dataset.examples, task.examples))
    for name in sorted(filter(policy.is_critical, held - run)):
        message = f"{task.name}: the critical slice {name} has no example in this split and limit."
        yield from unmeasured(policy, message, task.name, name)


def unmeasured(policy: Policy, message: str, task: str | None = None, slice: str | None = None) -> Iterator[Reason]:
    """The reasons for a critical row that has no examples."""
    warning = Reason(level="warn", rule="underpowered", task=task, metric=slice and SCORE, slice=slice, message=message)
    yield warning
    if policy.strict:
        yield replace(warning, level="inconclusive", rule="unproven")


def contamination(candidate: Model, tasks: Sequence[Task]) -> Iterator[Reason]:
    return training_overlap([candidate.place.path(written) for written in candidate.spec.training_data], tasks)


def training_overlap(training: Sequence[Path], tasks: Sequence[Task]) -> Iterator[Reason]:
    tasks = [task for task in tasks if not task.spec.smoke]
    if not (training and tasks):
        return
    from slmgate.data.overlap import find_overlap

    datasets = {task.dataset.sha256: task.dataset for task in tasks}
    # Two files may share a name, so matches are identified by content.
    named = [replace(dataset, name=sha256, version=None) for sha256, dataset in datasets.items()]
    matches = {(match.dataset, match.id): match for match in find_overlap(training, named)}
    for task in tasks:
        # Incidents are allowed in training data, because training on one is how it gets fixed.
        evaluated = [example.id for example in task.examples if INCIDENT not in example.slices]
        found = [matches[key] for id in evaluated if (key := (task.dataset.sha256, id)) in matches]
        if found:
            ids, share = tuple(match.id for match in found), len(found) / len(evaluated)
            level: Level = "block" if share > task.policy.max_overlap else "warn"
            message = (
                f"{task.name}: {len(found):,} of {count(len(evaluated), 'example')} ({share:.1%}; up to "
                f"{task.policy.max_overlap:.1%} only warns) are in the candidate's training data: "
                f"{some(ids)}. The first is in {found[0].file}, line {found[0].line}."
            )
            yield Reason(level=level, rule="contamination", task=task.name, message=message, examples=ids)
