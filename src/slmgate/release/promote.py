"""`promote`: makes a model that passed its gate the baseline."""

from pathlib import Path

import msgspec
from msgspec import Struct

from slmgate.errors import StoreError, UsageError
from slmgate.files.writing import replacing
from slmgate.gating.decide import ruling
from slmgate.ledger.lock import LOCK_NAME, fingerprint, portable_settings
from slmgate.results.decision import Decision, Ruling
from slmgate.results.lock import Lock
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.running import now

_PROMOTABLE = ("pass", "warn")


class _Gated(Struct, frozen=True):
    """How a model last fared on one task."""

    decision: Ruling
    baseline: str
    run: str
    n: int
    time: str


class _Record(Struct, frozen=True):
    tasks: dict[str, _Gated]
    format: int = 1


def promote(model: str | Path, *, config: str | Path | None = None) -> Lock:
    """Writes slmgate.lock. Every task on which the model was gated must last have passed, or only warned."""
    with Project({"config": config, "allow_unpinned": True, "resume": True}) as project:
        promoted = project.model(model)
        tasks = _read(record := _record_path(project, promoted))
        if not tasks:
            raise UsageError(f"{promoted.name}, as it is now, has not been gated. Run `slmgate gate` on it first.")
        for task, gated in tasks.items():
            if gated.decision not in _PROMOTABLE:
                raise UsageError(
                    f"{promoted.name} cannot be promoted: on {gated.n:,} examples of {task}, its gate against "
                    f"{gated.baseline} ended in {gated.decision!r}. A gate on at least as many can lift that. "
                    f"If that task no longer counts, delete {record}."
                )
        identity = promoted.identity
        lock = Lock(
            model=promoted.name,
            weights_sha256=identity.weights_sha256,
            pinned=identity.pinned,
            fingerprint=fingerprint(promoted),
            settings=portable_settings(promoted, project.config.root),
            runs=[gated.run for gated in tasks.values()],
            decision="warn" if any(gated.decision == "warn" for gated in tasks.values()) else "pass",
            replaces=max(tasks.values(), key=lambda gated: gated.time).baseline,
            time=now(),
        )
        _write(project.config.root / LOCK_NAME, lock)
        return lock


def remember(project: Project, candidate: Model, decision: Decision) -> None:
    """Keeps a decision for `promote`. Neither a smaller sample nor a gate against itself lifts a refusal."""
    path = _record_path(project, candidate)
    tasks = _read(path)
    against_itself = any(reason.rule == "same-run" for reason in decision.reasons)
    for task in project.tasks:
        if manifest := decision.candidate.manifests.get(task.name):
            earlier, n = tasks.get(task.name), len(task.examples)
            if earlier and earlier.decision not in _PROMOTABLE and (against_itself or n < earlier.n):
                continue
            ruled = ruling(reason for reason in decision.reasons if not task.spec.smoke or reason.task == task.name)
            tasks[task.name] = _Gated(ruled, decision.baseline.model, manifest.run_id, n, now())
    _write(path, _Record(tasks))


def _record_path(project: Project, model: Model) -> Path:
    return project.store.folder / "decisions" / f"{fingerprint(model)}.json"


def _read(path: Path) -> dict[str, _Gated]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Record).tasks if path.exists() else {}
    except msgspec.DecodeError as error:
        raise StoreError(f"{path} cannot be read: {error}. Delete it, and gate the model again.") from None


def _write(path: Path, value: Struct) -> None:
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
