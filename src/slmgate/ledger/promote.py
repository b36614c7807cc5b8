"""`promote`: makes a model the baseline, if the ledger allows it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.errors import UsageError
from slmgate.ledger.candidate import Candidate
from slmgate.ledger.fingerprints import files_fingerprint, fingerprint, fingerprints, own_options
from slmgate.ledger.lock import LOCK_NAME, promoted_score, write_json
from slmgate.ledger.passes import passing_entries
from slmgate.records import OVERALL, SCORE, Prompting
from slmgate.results.ledger import Entry
from slmgate.results.lock import Lock, PromotedScore
from slmgate.results.waiver import Waiver
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.project import Project
from slmgate.runs.running import now


@verb
def promote(model: ModelLike, *, config: str | Path | None = None) -> Lock:
    """Makes a model the baseline, by writing slmgate.lock.

    The model must have been gated as it is now, against the baseline that it replaces, and no block may stand.

    Args:
        model: The model, as it was given to `gate`. A function needs a version.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.gate("fixed").require()
        >>> slmgate.promote("fixed").model
        'fixed'
    """
    options: RunOptions = {"config": config, "allow_unpinned": True, "resume": True}
    with Project(options) as project, editing(project):
        candidate = Candidate(project, project.model(model))
        if candidate.lock and _is_promoted_already(candidate, candidate.lock):
            return candidate.lock
        _refuse_standing(candidate)
        lock = _lock(candidate, passing_entries(candidate))
        write_json(project.config.root / LOCK_NAME, lock)
        return lock


def editing(project: Project) -> FileLock:
    """Keeps other processes from changing the lock or the waivers between our reading and our writing."""
    return FileLock(project.store.folder / "ledger.lock")


def _is_promoted_already(candidate: Candidate, lock: Lock) -> bool:
    return (
        lock.fingerprint in fingerprints(candidate.model)
        and all(entry.time <= lock.time for entry in candidate.entries)
        and all(lock.promptings.get(name, own) == own for name, own in _configured_promptings(candidate).items())
    )


def _refuse_standing(candidate: Candidate) -> None:
    for entry, reason in reversed(candidate.refusals):
        if reason.waiver is None:
            remedy = (
                "More or corrected examples, a changed policy or `slmgate waive` can lift a block. Trying again cannot."
                if reason.level == "block"
                else f"Run `slmgate {entry.command}` again, on at least as many examples."
            )
            raise UsageError(
                f"{candidate.model.name} cannot be promoted: its {entry.command} against {entry.baseline} ended in "
                f"{reason.level!r} (decision {entry.id}). {reason.message} {remedy}"
            )


def _lock(candidate: Candidate, passes: dict[str, Entry]) -> Lock:
    model, identity = candidate.model, candidate.model.identity
    waivers = list(dict.fromkeys(reason.waiver for _, reason in candidate.refusals if reason.waiver))
    warned = any(reason.task in (None, name) for name, entry in passes.items() for reason in entry.reasons)
    runs = [entry.tasks[name].run for name, entry in passes.items()]
    manifests = {run.id: run.manifest for run in candidate.project.store.headers() if run.manifest}
    gated = {name: manifests[run].prompting for name, run in zip(passes, runs, strict=True) if run in manifests}
    return Lock(
        model=model.name,
        weights_sha256=identity.merged_weights_sha256,
        pinned=identity.pinned,
        fingerprint=fingerprint(model),
        files_fingerprint=files_fingerprint(identity),
        settings=_portable_settings(model, candidate.project.config.root),
        runs=runs,
        decision="warn" if warned or waivers else "pass",
        replaces=max(passes.values(), key=lambda entry: entry.time).baseline,
        time=now(),
        promptings=gated | _configured_promptings(candidate),
        scores=list({score.run: score for score in _scores(candidate, passes, waivers)}.values()),
        decisions=list(dict.fromkeys(entry.id for entry in passes.values())),
        waivers=waivers,
    )


def _configured_promptings(candidate: Candidate) -> dict[str, Prompting]:
    tasks = (candidate.task_of({"task": name}) for name in candidate.project.config.tasks)
    return {task.name: candidate.model.prompting(task) for task in tasks if task}


def _scores(candidate: Candidate, passes: dict[str, Entry], waivers: list[Waiver]) -> Iterator[PromotedScore]:
    """Every baseline's scores, for `max_drift`. A waiver of a task's overall drop accepts the new level there."""
    store = candidate.project.store
    accepted = {waiver.task for waiver in waivers if waiver.slice == OVERALL and waiver.metric == SCORE}
    earlier = [score for score in (candidate.lock.scores if candidate.lock else ()) if score.task not in accepted]
    yield from earlier
    headers = {run.id: run for run in store.headers()}
    for name, entry in passes.items():
        gated = entry.tasks[name]
        is_first = name not in accepted and all(score.task != name for score in earlier)
        for model, run_id in [(entry.baseline, gated.baseline_run)] * is_first + [(candidate.model.name, gated.run)]:
            if run_id in headers and (score := promoted_score(store, replace(headers[run_id], model=model, task=name))):
                yield score


def _portable_settings(model: Model, root: Path) -> dict[str, Any] | None:
    """What opens the model again on any machine. A server's settings may hold a key, so they are left out."""
    spec = model.spec
    if model.traits.served or model.live is not model:
        return None
    source = Path(os.path.relpath(spec.source, root)).as_posix() if Path(spec.source).is_absolute() else spec.source
    return {"source": source, "backend": spec.backend, "tasks": spec.tasks, "options": own_options(model)}
