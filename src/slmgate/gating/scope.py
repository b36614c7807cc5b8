"""What a release is about before any model has run, and the parts of a policy that match nothing in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from slmgate.config.policy import Policy, matches
from slmgate.config.spec import Config, ModelSpec
from slmgate.errors import ConfigError
from slmgate.gating.comparison import Comparison, cluster_of, floors_of, gold_classes
from slmgate.records import EACH_CLASS, OVERALL, SCORE
from slmgate.results.checklist import Requirement
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task, prepare_tasks
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place, convert, suggest

_SLICE_KEYS = ("critical", "slices")
_METRIC_KEYS = ("metrics", "floors", "lower_is_better", "ranges")


class Scope(NamedTuple):
    """One task's policy, with the names that a policy can refer to in its whole dataset."""

    task: str
    policy: Policy
    slices: set[str]
    metrics: set[str]
    smoke: bool = False
    has_classes: bool = False

    @property
    def critical_slices(self) -> list[str]:
        """`overall` comes first."""
        return [OVERALL, *sorted(filter(self.policy.is_critical, self.slices - {OVERALL}))]

    def with_names_of_its_policy(self) -> "Scope":
        """This scope with the critical slices and the gated metrics that it lacks, so that they are requirements."""
        absent = [name for name in names_in(self.policy) if not name.is_in(self)]
        slices = {name.pattern for name in absent if name.key == "critical"}
        metrics = {name.pattern for name in absent if name.key in ("metrics", "floors")}
        return self._replace(slices=self.slices | slices, metrics=self.metrics | metrics)

    def has_metric(self, pattern: str) -> bool:
        """Whether any metric matches the `pattern`."""
        return any(matches(metric, pattern) for metric in self.metrics)

    @property
    def floors(self) -> dict[str, float]:
        return floors_of(self.policy, sorted(self.metrics))


@dataclass(frozen=True)
class Release:
    """All that the checks name their requirements from.

    Attributes:
        config: The config.
        scopes: The tasks.
        training_data: The files that the candidate was trained on.
        promoted: The tasks on which an earlier model was promoted with a score.
        pools: Whether the tasks must also hold together. Separate gates may settle them if none fell beyond its bound.
        also: Requirements that a flag adds.
    """

    config: Config
    scopes: list[Scope]
    training_data: Sequence[Path] = ()
    promoted: frozenset[str] = frozenset()
    pools: bool = True
    also: list[Requirement] = field(default_factory=list)

    @property
    def tasks(self) -> list[Scope]:
        """The tasks other than smoke tasks."""
        return [scope for scope in self.scopes if not scope.smoke]

    def scope(self, task: str | None) -> Scope | None:
        return next((scope for scope in self.scopes if scope.task == task), None)


def scope_of(project: Workspace, task: Task) -> Scope:
    """The scope of one of the `project`'s tasks. The policy knows which of the `task`'s metrics count faults."""
    scoring, examples = project.scoring(task), task.dataset.examples
    slices = {name for example in chain(examples, task.examples) for name in example.slices}
    by_class = any(name.endswith(EACH_CLASS) for name in scoring.formulas)
    return Scope(
        task.name,
        task.policy.adding(lower_is_better=sorted(scoring.lower_is_better)),
        {OVERALL, *slices},
        {SCORE, *scoring.metrics},
        task.spec.smoke,
        by_class or bool(gold_classes(examples, scoring.metrics)),
    )


def scope_seen(comparison: Comparison) -> Scope:
    """The scope of a task that is known only by a `comparison`."""
    names = set(comparison.slices), set(comparison.metrics)
    return Scope(comparison.task, comparison.policy, *names, comparison.role == "smoke")


def whole_task(project: Workspace, name: str) -> Task:
    """The `project`'s task of this `name`, with all its examples."""
    return prepare_tasks(project.config, {"task": name, "split": "all"})[0]


def training_data_of(config: Config, name: str, spec: ModelSpec, place: Place) -> list[Path]:
    """What the `config` says that a model was trained on, also if the model was named by its path or by a run.

    Args:
        config: The config.
        name: The model's name.
        spec: Its settings.
        place: Where they were written.
    """

    def located(spec: ModelSpec, place: Place) -> Path:
        return place.path(str(spec.options.get("adapter") or spec.source)).resolve()

    files = [place.path(written) for written in spec.training_data]
    for other, entry in config.models.items():
        if entry.training_data and (other == name or located(entry, config.place) == located(spec, place)):
            files += [config.place.path(written) for written in entry.training_data]
    return list(dict.fromkeys(files))


def trained_on(config: Config, model: Model) -> list[Path]:
    """The `training_data_of` an open `model`, by this `config`."""
    return training_data_of(config, model.name, model.spec, model.place)


class PolicyName(NamedTuple):
    """A name or pattern under one of the policy's keys."""

    key: str
    pattern: str

    def names_in(self, scope: Scope) -> set[str]:
        return scope.slices if self.key in _SLICE_KEYS else scope.metrics

    def is_in(self, scope: Scope) -> bool:
        if self.key == "ranges":
            return self.pattern in scope.metrics
        return any(matches(name, self.pattern) for name in self.names_in(scope))


def names_in(policy: Policy) -> Iterator[PolicyName]:
    """Every slice and metric that the `policy` refers to."""
    return (PolicyName(key, pattern) for key in _SLICE_KEYS + _METRIC_KEYS for pattern in getattr(policy, key))


def checked_scopes(project: Workspace) -> list[Scope]:
    """The scopes of the `project`'s work. It raises if a part of the policy would never apply."""
    for task in project.tasks:
        key = task.spec.cluster
        if key and not any(cluster_of(example, key) for example in task.dataset.examples):
            known = (name for example in task.dataset.examples for name in example.extra)
            raise ConfigError(f"{task.place / 'cluster'}: no example has the key {key!r}. {suggest(key, known)}")
    scopes = [scope_of(project, task) for task in project.tasks]
    check_names(project, scopes)
    return scopes


def check_names(project: Workspace, scopes: list[Scope]) -> None:
    """A flag must match the `scopes` that were selected. The rest may also match any other task of the `project`."""
    config, selected = project.config, [scope for scope in scopes if not scope.smoke]

    def whole(names: Iterable[str]) -> Iterator[Scope]:
        return (scope_of(project, whole_task(project, name)) for name in names)

    for scope in scopes:
        if scope.task in config.tasks:
            place = config.place / "tasks" / scope.task / "gate"
            own = convert(config.tasks[scope.task].gate, Policy, place)
            if own.baseline:
                raise ConfigError(
                    f"{place / 'baseline'}: a gate has one baseline for all its tasks. Name it in `gate`."
                )
            _require(names_in(own), chain([scope], whole([scope.task])), place)
    others = [name for name, spec in config.tasks.items() if not spec.smoke]
    flags = (PolicyName("critical", pattern) for pattern in project.options.get("critical") or ())
    _require(flags, selected, Place())
    _require(names_in(config.gate), chain(selected, whole(others)), config.place / "gate")
    given = Place(keys=("policy",))
    _require(names_in(convert(config.overrides, Policy, given)), chain(selected, whole(others)), given)


def _require(wanted: Iterable[PolicyName], scopes: Iterable[Scope], place: Place) -> None:
    """Reads only as many scopes as needed, because later ones may have to be loaded."""
    unmet, seen = list(wanted), []
    remaining = iter(scopes)
    while unmet and (scope := next(remaining, None)):
        seen.append(scope)
        unmet = [name for name in unmet if not name.is_in(scope)]
    for name in unmet:
        where = place / name.key if place.keys else f"--{name.key}"
        noun = "slice" if name.key in _SLICE_KEYS else "metric"
        hint = suggest(name.pattern, (known for scope in seen for known in name.names_in(scope)))
        raise ConfigError(f"{where}: no task has the {noun} {name.pattern!r}, so this would never apply. {hint}")
