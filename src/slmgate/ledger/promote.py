"""Makes a model the baseline, if every requirement is settled."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.config.spec import LOCK_NAME, PACK_NAME
from slmgate.errors import DataError, UsageError
from slmgate.gating.past import UNTESTED
from slmgate.ledger.baseline import configured_mark, restore_runs
from slmgate.ledger.files import write_json
from slmgate.ledger.fingerprints import files_fingerprint, own_options, promoted_score
from slmgate.ledger.status import Candidate
from slmgate.progress import log
from slmgate.records import OVERALL, SCORE, Prompting
from slmgate.results.ledger import BEST_FEW, Entry, Lock, PromotedScore
from slmgate.results.waiver import Waiver
from slmgate.runs.model import Model
from slmgate.runs.packs import write_pack
from slmgate.runs.running import now


def promote_candidate(candidate: Candidate) -> Lock:
    """Writes the lock for a `candidate`, and the pack that stands in for its weights. It raises if it is not ready."""
    if candidate.lock and is_promoted_already(candidate):
        return candidate.lock
    status = candidate.status()
    if not status.ready:
        raise UsageError(
            "\n".join([f"{status.model} cannot be promoted, because of these requirements:", *status._faults()])
        )
    if candidate.lock:
        restore_runs(candidate.project, candidate.lock)
    lock = _lock(candidate)
    lock = replace(lock, pack=_pack(candidate, lock))
    write_json(candidate.project.config.root / LOCK_NAME, lock)
    return lock


def is_promoted_already(candidate: Candidate) -> bool:
    """Whether the lock names this `candidate` with its present prompts, and it has not been gated since."""
    lock = candidate.lock
    return (
        lock is not None
        and lock.fingerprint == candidate.history.fingerprint
        and all(entry.time <= lock.time for entry in candidate.entries)
        and all(lock.promptings.get(name, own) == own for name, own in _configured_promptings(candidate).items())
    )


def _lock(candidate: Candidate) -> Lock:
    model, identity, project = candidate.model, candidate.model.identity, candidate.project
    waivers = list(dict.fromkeys(item.requirement.waiver for item in candidate.items if item.requirement.waiver))
    entries = list({item.entry.id: item.entry for item in candidate.items if item.entry}.values())
    gates = {item.requirement.task or "": item.entry for item in candidate.items if item.entry and item.is_gated_task}
    runs = [entry.tasks[name].run for name, entry in gates.items()]
    manifests = {run.id: run.manifest for run in project.store.headers() if run.manifest}
    gated = {name: manifests[run].prompting for name, run in zip(gates, runs, strict=True) if run in manifests}
    return Lock(
        model=model.name,
        weights_sha256=identity.merged_weights_sha256,
        pinned=identity.pinned,
        fingerprint=candidate.history.fingerprint,
        files_fingerprint=files_fingerprint(identity),
        settings=_portable_settings(model, project.config.root),
        runs=runs,
        decision="warn" if waivers or any(entry.reasons for entry in gates.values()) else "pass",
        replaces=max(gates.values(), key=lambda entry: entry.time).baseline,
        time=now(),
        promptings=gated | _configured_promptings(candidate),
        scores=list({score.run: score for score in _scores(candidate, gates, waivers)}.values()),
        decisions=[entry.id for entry in entries],
        waivers=waivers,
        configured_baseline=configured_mark(project),
    )


def _pack(candidate: Candidate, lock: Lock) -> str | None:
    """The promoted runs, and the best earlier ones. A shadow's runs hold users' inputs, so they stay out."""
    store, scopes = candidate.project.store, {scope.task: scope for scope in candidate.checklist.release.scopes}
    gated = [one for item in candidate.items if item.entry for one in item.entry.tasks.values()]
    wanted = {one.run for one in gated if not one.traffic}
    for task in {score.task for score in lock.scores}:
        sign = scopes[task].policy.sign(SCORE) if task in scopes else 1
        wanted.update(score.run for score in lock.best_scores(task, sign)[:BEST_FEW])
    if not (runs := [store.load_run(run) for run in sorted(wanted) if store.find_run(run)]):
        return None
    try:
        write_pack(runs, candidate.project.config.root / PACK_NAME)
    except DataError as error:
        log.warning("%s Keep the store or the model's weights, since the next gate needs one of them.", error)
        return None
    return PACK_NAME


def _configured_promptings(candidate: Candidate) -> dict[str, Prompting]:
    tasks = (candidate.task_of({"task": name}) for name in candidate.project.config.tasks)
    return {task.name: candidate.model.prompting(task) for task in tasks if task}


def _scores(candidate: Candidate, gates: dict[str, Entry], waivers: list[Waiver]) -> Iterator[PromotedScore]:
    """Every baseline's scores, for `max_drift`. A waiver of a task's overall drop accepts the new level there."""
    store = candidate.project.store
    accepted = {one.task for one in waivers if _accepts_level(one)}
    # Once a level is accepted, a task that has left the config no longer counts as an old name of that task.
    known = {*gates, *candidate.project.config.tasks} - accepted
    scores = candidate.lock.scores if candidate.lock else []
    earlier = [score for score in scores if score.task in known or not accepted]
    yield from earlier
    headers = {run.id: run for run in store.headers()}
    for name, entry in gates.items():
        gated, runs = entry.tasks[name], []
        if name not in accepted and all(score.task != name for score in earlier):
            runs.append((entry.baseline, gated.baseline_run))
        for model, run_id in (*runs, (candidate.model.name, gated.run)):
            if run_id in headers and (score := promoted_score(store, replace(headers[run_id], model=model, task=name))):
                yield score


def _accepts_level(waiver: Waiver) -> bool:
    """Whether it is for a drop of the overall score that was shown, or one that there was no way to measure."""
    is_unknown = waiver.drop is None and waiver.rule != UNTESTED
    return (waiver.metric, waiver.slice) == (SCORE, OVERALL) and (waiver.state == "failed" or is_unknown)


def _portable_settings(model: Model, root: Path) -> dict[str, Any] | None:
    """What opens the model again on any machine. A server's settings may hold a key, so they are left out."""
    spec = model.spec
    if model.traits.served or model.live is not model:
        return None
    source = Path(os.path.relpath(spec.source, root)).as_posix() if Path(spec.source).is_absolute() else spec.source
    return {"source": source, "backend": spec.backend, "tasks": spec.tasks, "options": own_options(model)}
