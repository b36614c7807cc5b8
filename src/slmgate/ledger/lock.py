"""slmgate.lock, the file that names the promoted baseline."""

from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slmgate.errors import ConfigError
from slmgate.files.text import read_text
from slmgate.files.writing import replacing
from slmgate.ledger.fingerprints import examples_and_scorers, files_fingerprint, identity_fingerprint
from slmgate.records import Run
from slmgate.results.lock import Lock, PromotedScore
from slmgate.runs.project import Project
from slmgate.store import views
from slmgate.store.store import Store

LOCK_NAME = "slmgate.lock"


def read_lock(project: Project) -> Lock | None:
    """The project's lock, if it has one. What format 1 did not record is taken from the lock's stored runs."""
    path = project.config.root / LOCK_NAME
    if not path.exists():
        return None
    try:
        lock = msgspec.json.decode(read_text(path), type=Lock)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} cannot be read: {error}. Restore it, or write it again with `promote`.") from None
    return lock if lock.format > 1 else _completed(lock, project.store)


def promoted_runs(lock: Lock, store: Store) -> list[Run]:
    """The headers of those of the lock's runs that the store has."""
    return [replace(run, model=lock.model) for run in store.headers() if run.id in lock.runs]


def promoted_score(store: Store, run: Run) -> PromotedScore | None:
    """A stored run's score, for the lock. A run that only a pairwise judge scores has none."""
    n, _, score = views.totals(store, run.id)
    if score is None or run.manifest is None:
        return None
    test = examples_and_scorers(run.manifest)
    return PromotedScore(model=run.model, task=run.task, run=run.id, score=score, n=n, test_sha256=test)


def write_json(path: Path, value: Struct) -> None:
    """Replaces a file that people commit and review."""
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _completed(lock: Lock, store: Store) -> Lock:
    runs = promoted_runs(lock, store)
    manifests = {run.task: run.manifest for run in runs if run.manifest}
    identity = next((manifest.model for manifest in manifests.values()), None)
    return replace(
        lock,
        fingerprint=identity_fingerprint(identity) if identity and identity.weights_sha256 else lock.fingerprint,
        files_fingerprint=identity and files_fingerprint(identity),
        promptings={task: manifest.prompting for task, manifest in manifests.items()},
        scores=[score for run in runs if (score := promoted_score(store, run))],
    )
