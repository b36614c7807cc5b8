"""The baseline, and the lock that names it. A promoted one is the model as it was promoted, with its prompts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slmgate.config.loading import policy_for
from slmgate.config.spec import LOCK_NAME, ModelSpec
from slmgate.errors import ConfigError, SlmgateError, UsageError
from slmgate.ledger.files import read_json
from slmgate.ledger.fingerprints import files_fingerprint, fingerprint, plain, promoted_runs
from slmgate.ledger.migration import upgraded_lock
from slmgate.records import digest
from slmgate.results.decision import Level, Reason
from slmgate.results.ledger import Lock
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike
from slmgate.runs.packs import unpack
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place, convert

BASELINE_EDITED = "baseline-edited"
_UNVERIFIED = "nothing shows that its server still holds it. To run it on other examples, pass its name as --baseline"


def find_baseline(
    project: Workspace, reference: ModelLike | None, tasks: Sequence[Task] = (), candidate: Model | None = None
) -> tuple[Model, list[Reason]]:
    """The baseline, and notes on how a promoted one differs from what the config now says.

    Args:
        project: The project.
        reference: The baseline that the user named. Without one, slmgate.lock wins over the config.
        tasks: The tasks on which it will run.
        candidate: The model that it will be compared with.
    """
    if lock := read_lock(project):
        restore_runs(project, lock)
    if reference is not None:
        return project.model(reference), []
    if lock:
        model, notes = _promoted(project, lock, tasks)
        return model, notes + edited_baseline(project, lock, candidate)
    if (named := configured_baseline(project)) is None:
        raise UsageError("There is no baseline. Name one with --baseline, or as `gate.baseline` in slmgate.yaml.")
    return named, []


def has_baseline(project: Workspace) -> bool:
    """Whether the `project` has a baseline of its own, in its lock or its config."""
    return policy_for(project.config).baseline is not None or (project.config.root / LOCK_NAME).exists()


def restore_runs(project: Workspace, lock: Lock) -> None:
    """Brings the runs of a `lock` from its pack into the `project`'s store, if that lacks any."""
    lacks_runs = not all(
        project.store.find_run(run) for run in (*lock.runs, *(score.run for score in lock.scores[-1:]))
    )
    if lock.pack and lacks_runs and (path := project.config.root / Path(lock.pack).name).exists():
        unpack(project.store, path)


def configured_mark(project: Workspace) -> str:
    """Hashes of what `gate.baseline` names in the `project`, and of its weights if they are on this machine."""
    config, named = project.config, project.config.gate.baseline
    spec = config.models.get(named or "", ModelSpec(source=named or ""))
    written = digest(plain([named, spec.source, *map(spec.options.get, ("name", "weights", "revision", "adapter"))]))
    with suppress(SlmgateError, OSError):
        if named and config.place.path(spec.source).exists() and (model := configured_baseline(project)):
            return f"{written[:16]}:{digest(model.identity.merged_weights_sha256)[:16]}"
    return written[:16]


def edited_baseline(project: Workspace, lock: Lock, candidate: Model | None) -> list[Reason]:
    """An objection, if the `project`'s config has named another baseline since its `lock` was written.

    There is none if that is the promoted model, or the `candidate`, as when a prompt is edited and gated.
    """
    if (named := project.config.gate.baseline) is None or (candidate and candidate.name == named):
        return []
    if lock.configured_baseline is None:
        if named in (lock.model, lock.replaces, *(score.model for score in lock.scores)):
            return []
    elif all(
        then == today
        for then, today in zip(lock.configured_baseline.split(":"), configured_mark(project).split(":"), strict=False)
    ):
        return []
    with suppress(SlmgateError):
        model = configured_baseline(project)
        weights = model and model.identity.merged_weights_sha256
        if weights and weights in (lock.weights_sha256, candidate and candidate.identity.merged_weights_sha256):
            return []
    message = (
        f"`gate.baseline` now names another model ({named}) than it did when {lock.model} was promoted, and the gate "
        f"compares with {lock.model}, as {LOCK_NAME} says."
    )
    return [Reason(level="inconclusive", rule=BASELINE_EDITED, message=message)]


def configured_baseline(project: Workspace) -> Model | None:
    """The model that `gate.baseline` names."""
    if (named := policy_for(project.config).baseline) is None:
        return None
    beside_config = project.config.place.path(named)
    return project.model(beside_config if named not in project.config.models and beside_config.exists() else named)


def _promoted(project: Workspace, lock: Lock, tasks: Sequence[Task]) -> tuple[Model, list[Reason]]:
    model, level, source = _find_promoted(project, lock)
    promoted = model.as_promoted(lock.fingerprint, lock.promptings)
    notes = [_note(level, f"The baseline is {lock.model} as it was promoted, {source}.")] if source else []
    if edited := [task.name for task in tasks if _prompt_differs(model, promoted, task)]:
        message = f"The baseline {lock.model} is rerun with the prompt that it was promoted with on {', '.join(edited)}"
        notes.append(_note("note", f"{message}, because the prompt has changed since."))
    return promoted, notes


def _find_promoted(project: Workspace, lock: Lock) -> tuple[Model, Level, str | None]:
    """The source that still matches the promoted model, and where it was found if not by name."""
    path = project.config.root / LOCK_NAME
    verified = lock.pinned == "verified"
    if verified and (named := _by_name(project, lock)):
        return named, "note", None
    if verified and lock.settings and (kept := _by_settings(project, lock, path)):
        changed = f"rerun from {kept.spec.source}, because the config now gives that name to another model or settings"
        return kept, "note", changed if lock.model in project.config.models else None
    if runs := promoted_runs(lock, project.store):
        why = "it has changed or cannot be found" if verified else _UNVERIFIED
        return project.stored_model(runs), "note", f"from its stored outputs, because {why}"
    if lock.pinned == "declared" and (named := _by_name(project, lock)):
        return named, "warn", "if its server still holds it. The store lacks its outputs, so it was asked again"
    raise ConfigError(
        f"{path} promotes {lock.model} (weights {(lock.weights_sha256 or 'unpinned')[:12]}), but that model has "
        f"changed or cannot be found, and the store lacks its runs ({', '.join(lock.runs)}). Restore it or "
        f"{lock.pack or 'the store'}, or name a baseline with --baseline, which also accepts a packed run."
    )


def _by_name(project: Workspace, lock: Lock) -> Model | None:
    with suppress(SlmgateError):
        if lock.model in project.config.models and lock.fingerprint == fingerprint(project.model(lock.model)):
            return project.model(lock.model)
    return None


def _by_settings(project: Workspace, lock: Lock, path: Path) -> Model | None:
    spec = convert(lock.settings, ModelSpec, Place(path, ("settings",)))
    with suppress(SlmgateError):
        model = project.open_model(lock.model, spec, Place(path))
        if lock.files_fingerprint == files_fingerprint(model.identity) or lock.fingerprint == fingerprint(model):
            return model
    return None


def _prompt_differs(model: Model, promoted: Model, task: Task) -> bool:
    try:
        return model.prompting(task) != promoted.prompting(task)
    except SlmgateError:  # Its few-shot file may be gone.
        return True


def _note(level: Level, message: str) -> Reason:
    return Reason(level=level, rule="locked-baseline", message=message)


def read_lock(project: Workspace) -> Lock | None:
    """The `project`'s lock, if it has one."""
    path = project.config.root / LOCK_NAME
    return upgraded_lock(project, read_json(path, Lock, newest=3)) if path.exists() else None
