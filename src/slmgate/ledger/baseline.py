"""Finds the baseline. A promoted one is the model as it was promoted, with the prompts that it had then."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slmgate.config.spec import ModelSpec
from slmgate.errors import ConfigError, SlmgateError, UsageError
from slmgate.ledger.fingerprints import files_fingerprint, fingerprints
from slmgate.ledger.lock import LOCK_NAME, promoted_runs, read_lock
from slmgate.results.decision import Level, Reason
from slmgate.results.lock import Lock
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike
from slmgate.runs.project import Project
from slmgate.runs.tasks import Task
from slmgate.settings import Place, convert

_UNVERIFIED = "nothing shows that its server still holds it. To run it on other examples, pass its name as --baseline"


def find_baseline(
    project: Project, reference: ModelLike | None, tasks: Sequence[Task] = ()
) -> tuple[Model, list[Reason]]:
    """The baseline, and notes on how a promoted one differs from what the config now says.

    Args:
        project: The project.
        reference: The baseline that the user named. Without one, slmgate.lock wins over the config.
        tasks: The tasks on which it will run.
    """
    if reference is not None:
        return project.model(reference), []
    if lock := read_lock(project):
        return _promoted(project, lock, tasks)
    if (named := configured_baseline(project)) is None:
        raise UsageError("There is no baseline. Name one with --baseline, or as `gate.baseline` in slmgate.yaml.")
    return named, []


def configured_baseline(project: Project) -> Model | None:
    """The model that `gate.baseline` names."""
    if (named := project.config.gate.baseline) is None:
        return None
    beside_config = project.config.place.path(named)
    return project.model(beside_config if named not in project.config.models and beside_config.exists() else named)


def _promoted(project: Project, lock: Lock, tasks: Sequence[Task]) -> tuple[Model, list[Reason]]:
    model, level, source = _find_promoted(project, lock)
    promoted = model.as_promoted(lock.fingerprint, lock.promptings)
    notes = [_note(level, f"The baseline is {lock.model} as it was promoted, {source}.")] if source else []
    if edited := [task.name for task in tasks if _prompt_differs(model, promoted, task)]:
        message = f"The baseline {lock.model} is rerun with the prompt that it was promoted with on {', '.join(edited)}"
        notes.append(_note("note", f"{message}, because the prompt has changed since."))
    return promoted, notes


def _find_promoted(project: Project, lock: Lock) -> tuple[Model, Level, str | None]:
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
        f"changed or cannot be found, and the store lacks its runs ({', '.join(lock.runs)}). Restore it, or name a "
        "baseline with --baseline, which also accepts a packed run."
    )


def _by_name(project: Project, lock: Lock) -> Model | None:
    with suppress(SlmgateError):
        if lock.model in project.config.models and lock.fingerprint in fingerprints(project.model(lock.model)):
            return project.model(lock.model)
    return None


def _by_settings(project: Project, lock: Lock, path: Path) -> Model | None:
    spec = convert(lock.settings, ModelSpec, Place(path, ("settings",)))
    with suppress(SlmgateError):
        model = project.open_model(lock.model, spec, Place(path))
        if lock.files_fingerprint == files_fingerprint(model.identity) or lock.fingerprint in fingerprints(model):
            return model
    return None


def _prompt_differs(model: Model, promoted: Model, task: Task) -> bool:
    try:
        return model.prompting(task) != promoted.prompting(task)
    except SlmgateError:  # Its few-shot file may be gone.
        return True


def _note(level: Level, message: str) -> Reason:
    return Reason(level=level, rule="locked-baseline", message=message)
