"""Brings the decision files of store format 1 into the ledger. The files stay where they are."""

from pathlib import Path

import msgspec
from msgspec import Struct

from slmgate.errors import StoreError
from slmgate.ledger.fingerprints import identity_fingerprint
from slmgate.records import Manifest, digest
from slmgate.results.decision import Decision, Reason, Ruling, Side
from slmgate.results.ledger import Entry, GatedTask
from slmgate.store.store import Store

RULE = "format-1"


class _Gated(Struct, frozen=True):
    decision: Ruling
    baseline: str
    run: str
    n: int
    time: str


class _Record(Struct, frozen=True):
    tasks: dict[str, _Gated]


def import_decisions(store: Store) -> None:
    """Adds an entry for each task of each file, unless the ledger has it."""
    gated = [(path, *one) for path in sorted(store.folder.glob("decisions/*.json")) for one in _read(path).items()]
    named = {digest([path.stem, task, one])[:16]: (path, task, one) for path, task, one in gated}
    if not (new := [id for id in named if store.find_decision(id) is None]):
        return
    runs = {run.id: run for run in store.headers()}
    with store.transaction():
        for id in new:
            path, task, one = named[id]
            run = runs.get(one.run)
            store.add_decision(
                *_converted(id, path.stem, task, one, run.model if run else path.stem, run.manifest if run else None)
            )


def _read(path: Path) -> dict[str, _Gated]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Record).tasks
    except msgspec.DecodeError as error:
        raise StoreError(f"{path} cannot be read: {error}. Delete it, and gate the model again.") from None


def _converted(
    id: str, old_fingerprint: str, task: str, gated: _Gated, model: str, manifest: Manifest | None
) -> tuple[Entry, Decision]:
    identity = manifest.model if manifest else None
    message = (
        f"{task}: an earlier release of slmgate ruled {gated.decision!r} on {gated.n:,} examples, and kept no details."
    )
    reason = Reason(level="note" if gated.decision == "pass" else gated.decision, rule=RULE, task=task, message=message)
    own = GatedTask(
        run=gated.run,
        baseline_run=None,
        dataset_sha256=manifest.dataset_sha256 if manifest else "",
        split=manifest.selection.split if manifest else "dev",
        n=gated.n,
        prompting=manifest.prompting.sha256 if manifest else None,
        baseline_prompting=None,
        scorers=None,
        terms=None,
        work={"task": task},
        whole=bool(manifest and manifest.selection.limit is None),
        shortened=bool(manifest and manifest.selection.limit == gated.n),
    )
    entry = Entry(
        id=id,
        time=gated.time,
        command="gate",
        decision=gated.decision,
        candidate=model,
        baseline=gated.baseline,
        candidate_fingerprint=identity_fingerprint(identity)
        if identity and identity.weights_sha256
        else old_fingerprint,
        baseline_fingerprint=None,
        tasks={task: own},
        reasons=[reason] if gated.decision != "pass" else [],
    )
    candidate = Side(
        model=model,
        weights_sha256=identity.merged_weights_sha256 if identity else None,
        pinned=identity.pinned if identity else None,
        runs=[gated.run],
        manifests={task: manifest} if manifest else {},
    )
    return entry, Decision(
        decision=gated.decision,
        policy={},
        baseline=Side(model=gated.baseline),
        candidate=candidate,
        reasons=[reason],
        rows=[],
        changed=[],
        id=id,
        command="gate",
    )
