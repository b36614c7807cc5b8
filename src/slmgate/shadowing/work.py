"""Turns what a user names into the work of a shadow: a task on the traffic, its policy and its two models."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from slmgate.config.policy import Policy, matches
from slmgate.config.spec import TaskSpec
from slmgate.data.columns import Columns
from slmgate.data.hashing import content_hash
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import Reading
from slmgate.ledger.baseline import find_baseline
from slmgate.ledger.lock import LOCK_NAME
from slmgate.records import Dataset, Example, Prompting
from slmgate.release.preflight import with_critical
from slmgate.results.decision import Reason
from slmgate.results.shadow import Setup
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.tasks import Task, build_task, prepare_tasks, task_policy, with_options
from slmgate.scorers.loading import default_type
from slmgate.settings import suggest
from slmgate.shadowing.grading import Grader
from slmgate.shadowing.logged import LOGGED, logged_model
from slmgate.shadowing.traffic import LOGGED_KEYS, Traffic, read_log, with_slices, words_in

_WITHOUT_TASK = "traffic"  # one name, so that labels and decisions carry over from one log to the next


@dataclass(frozen=True)
class Work:
    """`task.examples` are the traffic's distinct inputs. `configured` is the task as the config has it, or None."""

    task: Task
    configured: Task | None
    policy: Policy
    traffic: Traffic
    grader: Grader
    baseline: Model
    candidate: Model
    promptings: dict[Model, Prompting]
    notes: list[Reason]


def wants_logged(project: Project, baseline: object, traffic: Path) -> bool:
    """Whether the log's own answers are the baseline: by name, or because there is no other."""
    if baseline is None:
        return project.config.gate.baseline is None and not (project.config.root / LOCK_NAME).exists()
    if not isinstance(baseline, str | Path) or baseline in project.config.models:
        return False
    return baseline == LOGGED or Path(baseline).resolve() == traffic.resolve()


def prepare(project: Project, setup: Setup, candidate: Model, baseline: Model | None) -> Work:
    """Reads the traffic, and raises what is wrong with it, the prompts or the scorer before any inference.

    Without a `baseline`, it is the log's own answers if `setup` says so, and else the project's.
    """
    path, notes = Path(setup.traffic), list[Reason]()
    name, spec, labelled = _task(project, setup)
    if baseline is None and setup.baseline != LOGGED:
        baseline, notes = find_baseline(project, None, [labelled] if labelled else [])
    policy = with_critical(task_policy(project.config, name, spec), setup.critical)
    sliced = {*spec.columns.slices, *(pattern.partition(":")[0] for pattern in policy.critical if ":" in pattern)}
    rows = [with_slices(row, sliced) for row in _rows(path, setup, spec)]
    own_prompts = (model.spec.tasks.get(name, {}).get("prompt") for model in (baseline, candidate) if model)
    traffic = Traffic(rows, words_in([spec.prompt, *own_prompts]), policy.seed, spec.cluster)
    for pattern in setup.critical:
        if not any(matches(slice, pattern) for slice in traffic.slices):
            raise UsageError(f"--critical: {path.name} has no slice {pattern!r}. {suggest(pattern, traffic.slices)}")
    if baseline is None and all(answer is None for answer in traffic.logged):
        raise UsageError(
            f"There is no baseline, and {path.name} holds no answers to stand in for one. Name a model with "
            f"--baseline, or name the column of the answers with --expected if it is not `{LOGGED_KEYS[0]}`."
        )
    baseline = baseline or logged_model(project, traffic)
    dataset = Dataset(path.name, None, content_hash(traffic.examples), traffic.examples)
    task = build_task(project.config, name, spec, dataset, "all", None)
    grader = Grader(task, policy, labelled.dataset.examples if labelled else ())
    # Few-shot examples are checked against the labelled data. In traffic, they may well come up again.
    promptings = {m: m.prompting(labelled or task) for m in (baseline, candidate)}
    configured = (labelled or task) if name in project.config.tasks else None
    return Work(task, configured, policy, traffic, grader, baseline, candidate, promptings, notes)


def _task(project: Project, setup: Setup) -> tuple[str, TaskSpec, Task | None]:
    """The task's name and keys, and the task on its own data if that can be read."""
    config, options, labelled = project.config, project.options, None
    name = None if options.get("task") is None else str(options.get("task"))
    if name is None and options.get("scorer") is None:
        named = [task for task, spec in config.tasks.items() if not spec.smoke]
        if len(named) > 1:
            raise UsageError(f"Say which task this traffic is for with --task: {', '.join(named)}.")
        name = next(iter(named), None)
    if name is None:
        name, spec = _WITHOUT_TASK, TaskSpec(data=setup.traffic)
    elif name not in config.tasks:
        raise UsageError(f"Unknown task {name!r}. {suggest(name, config.tasks)}")
    else:
        spec = config.tasks[name]
        # A team with no labels may name its log as the task's data, and a log need not be a valid dataset.
        if config.place.path(spec.data).resolve() != Path(setup.traffic).resolve():
            labelled = prepare_tasks(config, {"task": name, "split": "all", "max_tokens": options.get("max_tokens")})[0]
            spec = replace(labelled.spec, scorers=labelled.spec.scorers or (default_type(labelled.examples),))
    if spec.episode:
        raise UsageError(f"The task {name} plays episodes. A shadow compares single answers, so use `slmgate gate`.")
    return name, replace(with_options(spec, options), variants=()), labelled


def _rows(path: Path, setup: Setup, spec: TaskSpec) -> list[Example]:
    columns, reading = msgspec.convert(setup.columns, Columns), msgspec.convert(setup.reading, Reading)
    if spec.columns.input and not columns.input:
        with suppress(DataError):  # The log may name its input as the task's data does, or in the usual way.
            return read_log(path, replace(columns, input=spec.columns.input), reading)
    return read_log(path, columns, reading)
