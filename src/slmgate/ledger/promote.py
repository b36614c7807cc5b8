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
from slmgate.ledger.fingerprints import files_fingerprint, fingerprint, fingerprints, own_options, terms_of
from slmgate.ledger.lock import LOCK_NAME, promoted_score, write_json
from slmgate.progress import log
from slmgate.records import OVERALL, SCORE, Prompting
from slmgate.results.ledger import Entry
from slmgate.results.lock import Lock, PromotedScore
from slmgate.results.waiver import Waiver
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.project import Project
from slmgate.runs.running import now

_PROVING_COMMANDS = ("gate", "shadow")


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
        lock = _lock(candidate, _passes(candidate))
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


def _passes(candidate: Candidate) -> dict[str, Entry]:
    """For each task, the latest entry that allows the promotion. Raises if a task that needs one has none."""
    passes: dict[str, Entry] = {}
    objections: dict[str, str] = {}
    for entry in candidate.entries:
        for name in entry.tasks if entry.command in _PROVING_COMMANDS else ():
            if objection := _objection(candidate, entry, name):
                objections[name] = objection
            else:
                passes[name] = entry
    model, configured = candidate.model.name, candidate.project.config.tasks
    if not (passes or objections):
        raise UsageError(f"{model}, as it is now, has not been gated. Run `slmgate gate` on it first.")
    promoted_on = (
        {one.task for one in candidate.lock.scores if one.run in candidate.lock.runs} if candidate.lock else ()
    )
    for name in promoted_on:
        objections.setdefault(name, "the baseline was promoted on this task, and this model has not been gated on it")
    for name, objection in objections.items():
        if name not in passes and (name in configured or not passes):
            raise UsageError(f"{model} cannot be promoted. On {name}, {objection}. Run `slmgate gate` on it again.")
    real = {name for name, spec in configured.items() if not spec.smoke}
    if real and real.isdisjoint(passes):
        raise UsageError(f"{model} has not been gated on any of the config's tasks. Run `slmgate gate` on it first.")
    if ungated := sorted(real - passes.keys()):
        log.warning("%s was not gated on %s.", model, ", ".join(ungated))
    return passes


def _objection(candidate: Candidate, entry: Entry, name: str) -> str | None:
    """Why this task of this entry does not show that the model, as it is now, may replace the baseline."""
    gated = entry.tasks[name]
    task = candidate.task_now(gated)
    if gated.overridden or (name in candidate.project.config.tasks and gated.work and "task" not in gated.work):
        return "it was gated with --data, --scorer or --max-tokens in place of the task's own"
    if not candidate.has_same_prompt(gated):
        return "its prompt, few-shot examples or decoding have changed since it was gated"
    if not candidate.is_against_baseline(entry, name):
        return f"it was gated against {entry.baseline}, which is not the current baseline"
    if gated.shortened and not entry.proven:
        return f"it was gated on only {gated.n:,} examples, which do not rule out a drop"
    if any(reason.level == "inconclusive" and reason.task in (None, name) for reason in entry.reasons):
        return f"its {entry.command} was inconclusive"
    if task and entry.command == "gate" and task.dataset.sha256 != gated.dataset_sha256:
        return "the dataset has changed since it was gated"
    configured = name in candidate.project.config.tasks
    if task and configured and gated.terms not in (None, terms_of(task)):
        return "the policy or the scorers have changed since it was gated"
    return None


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
