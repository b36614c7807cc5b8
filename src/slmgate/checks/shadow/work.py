"""Turns what a user names into the work of a shadow: a task on the traffic, its policy and its two models."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from slmgate.checks.registry import all_checks
from slmgate.checks.releases import release_of
from slmgate.checks.shadow.grading import Grader
from slmgate.checks.shadow.logged import LOGGED, logged_model
from slmgate.checks.shadow.traffic import LOGGED_KEYS, Traffic, read_log, with_slices, words_in
from slmgate.config.loading import policy_for
from slmgate.config.policy import Policy, matches
from slmgate.config.spec import TaskSpec
from slmgate.data.columns import Columns
from slmgate.data.hashing import content_hash
from slmgate.data.images import image_key
from slmgate.data.selection import question_key
from slmgate.errors import DataError, SlmgateError, UsageError
from slmgate.files.rows import Reading
from slmgate.gating.comparison import floors_of
from slmgate.gating.scope import Scope, scope_of, trained_on, whole_task
from slmgate.gating.sequential import Watched
from slmgate.ledger.baseline import find_baseline, has_baseline
from slmgate.ledger.history import ModelRecord
from slmgate.ledger.recording import Hearing
from slmgate.records import Dataset, Example, Prompting
from slmgate.results.decision import Reason
from slmgate.results.shadow import Setup
from slmgate.runs.model import Model
from slmgate.runs.review import refuse_blind
from slmgate.runs.tasks import Task, build_task, prepare_tasks, with_options
from slmgate.runs.workspace import Workspace
from slmgate.scorers.loading import default_type
from slmgate.settings import suggest
from slmgate.wording import count

_WITHOUT_TASK = "traffic"  # one name, so that labels and decisions carry over from one log to the next


@dataclass(frozen=True)
class Work:
    """`task.examples` are the traffic's distinct inputs. `configured` is the task as the config has it, or None."""

    task: Task
    configured: Task | None
    hearing: Hearing
    watched: Watched
    traffic: Traffic
    grader: Grader
    baseline: Model
    candidate: Model
    promptings: dict[Model, Prompting]
    notes: list[Reason]

    @property
    def policy(self) -> Policy:
        return self.watched.policy


def wants_logged(project: Workspace, baseline: object, traffic: Path) -> bool:
    """Whether the log's own answers are the baseline: by name, or because there is no other."""
    if baseline is None:
        return not has_baseline(project)
    if not isinstance(baseline, str | Path) or baseline in project.config.models:
        return False
    return baseline == LOGGED or Path(baseline).resolve() == traffic.resolve()


def prepare(project: Workspace, setup: Setup, candidate: Model, baseline: Model | None) -> Work:
    """Reads the traffic, and raises what is wrong with it, the prompts or the scorer before any inference.

    Without a `baseline`, it is the log's own answers if `setup` says so, and else the project's.
    """
    path, notes = Path(setup.traffic), list[Reason]()
    name, spec, labelled = _task(project, setup)
    if baseline is None and setup.baseline != LOGGED:
        baseline, notes = find_baseline(project, None, [labelled] if labelled else [], candidate)
    policy = policy_for(project.config, name, spec).adding(critical=setup.critical)
    guarded = [*policy.critical, *(one.requirement.slice or "" for one in ModelRecord(project, candidate).failures)]
    sliced = {*spec.columns.slices, *(pattern.partition(":")[0] for pattern in guarded if ":" in pattern)}
    rows = [with_slices(row, sliced) for row in _rows(path, setup, spec)]
    rows = _without_heldout(project, rows, name, labelled, notes)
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
    refuse_blind(task)
    grader = Grader(task, policy, labelled.dataset.examples if labelled else ())
    # Few-shot examples are checked against the labelled data. In traffic, they may well come up again.
    promptings = {m: m.prompting(labelled or task) for m in (baseline, candidate)}
    configured = (labelled or task) if name in project.config.tasks else None
    release = release_of(
        project, trained_on(project.config, candidate), [_scope(project, name, policy, traffic, grader, labelled)]
    )
    hearing = Hearing(project, all_checks(), release, baseline, candidate, [configured or task])
    policy, waivers = hearing.checklist.release.scopes[0].policy, hearing.checklist.past.waivers
    waived = {(one.metric, one.slice): one.drop or 0.0 for one in waivers if (one.task, one.state) == (name, "failed")}
    watched = Watched(
        policy, grader.metrics, floors_of(policy, grader.gold_free), traffic.slices, traffic.order, waived
    )
    return Work(task, configured, hearing, watched, traffic, grader, baseline, candidate, promptings, notes)


def _scope(
    project: Workspace, name: str, policy: Policy, traffic: Traffic, grader: Grader, labelled: Task | None
) -> Scope:
    """The task's requirements and the log's together. With no dataset to look at, all that the policy names is one."""
    seen = Scope(name, policy.adding(lower_is_better=sorted(grader.reversed)), set(traffic.slices), set(grader.metrics))
    with suppress(SlmgateError):
        if labelled:
            whole = scope_of(project, labelled)
            policy = seen.policy.adding(lower_is_better=whole.policy.lower_is_better)
            return whole._replace(
                policy=policy, slices=whole.slices | seen.slices, metrics=whole.metrics | seen.metrics
            )
    return seen.with_names_of_its_policy()


def _without_heldout(
    project: Workspace, rows: list[Example], name: str, labelled: Task | None, notes: list[Reason]
) -> list[Example]:
    """A sheet or a report would show the held-out questions that a log holds."""
    tasks = [labelled] if labelled else []
    for other in project.config.tasks.keys() - {name}:
        with suppress(SlmgateError):
            tasks.append(whole_task(project, other))
    heldout = {_known_by(one) for task in tasks for one in task.dataset.examples if one.split == "heldout"}
    kept = [row for row in rows if _known_by(row) not in heldout] if heldout else rows
    if not kept:
        raise DataError(
            "Every row of the log is a held-out question. Gate on those with `slmgate gate --split heldout`."
        )
    if len(kept) < len(rows):
        message = (
            f"{count(len(rows) - len(kept), 'row')} of the log were left out, because they are held-out questions."
        )
        notes.append(Reason(level="note", rule="left-out", task=name, message=message))
    return kept


def _known_by(example: Example) -> str:
    return image_key(example) or question_key(example)


def _task(project: Workspace, setup: Setup) -> tuple[str, TaskSpec, Task | None]:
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
