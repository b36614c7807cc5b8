"""Brings what earlier releases stored up to date, so that nothing else in the ledger has a case for it.

An old block becomes a failure. An old pass stays a record, but meets no requirement, because none was named then.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.config.spec import ModelSpec
from slmgate.errors import ConfigError, SlmgateError, StoreError
from slmgate.files.text import read_text
from slmgate.gating.comparison import Comparison
from slmgate.gating.past import dataset_of, failing_outputs
from slmgate.ledger.files import add_waiver, file_name, read_json
from slmgate.ledger.fingerprints import (
    address_of,
    files_fingerprint,
    fingerprint,
    identity_fingerprint,
    own_options,
    plain,
    promoted_runs,
    promoted_score,
    weights_of,
)
from slmgate.progress import log
from slmgate.records import OVERALL, SCORE, Manifest, digest
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Decision, Reason, Ruling, Side
from slmgate.results.ledger import LEDGER_FOLDER, Entry, Failure, Failures, GatedTask, Lock
from slmgate.results.waiver import Waiver
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place, convert
from slmgate.store.store import Store

RULE = "format-1"
_OLD_WAIVERS = "slmgate.waivers.json"
_CHECKS = {
    RULE: "drop",
    "critical-regression": "drop",
    "collapse": "drop",
    "pooled-regression": "pooled",
    "slice-regression": "collapse",
    "class-collapse": "drop",
    "incident": "incidents",
    "budget": "budgets",
    "agreement": "budgets",
}
_MEASURED_AGAIN = ("budgets", "context", "contamination")


class _OldWaivers(Struct):
    waivers: list[Waiver]


def migrate(root: Path, store: Store) -> None:
    """Migrates the `store` and the waivers of the project in the folder `root`, if that has not been done."""
    with store.migrating() as old:
        if old:
            _import_format_1(store)
            for entry in {entry.id: entry for entry in store.entries() if not entry.requirements}.values():
                _keep_blocks(store, entry)
    if (path := root / _OLD_WAIVERS).exists():
        for waiver in _old_waivers(path):
            check, metric, slice = _place(waiver)
            add_waiver(root, replace(waiver, check=check, metric=metric, slice=slice, rules=(waiver.rule,)))
        path.unlink()
        log.warning("The waivers of %s are now files in %s. Commit both changes.", path, LEDGER_FOLDER)


def _old_waivers(path: Path) -> list[Waiver]:
    """Keeping both sides of a merge conflict gives one object with each key twice, which would drop a waiver."""
    text = read_text(path)
    if "\n=======" in text or len(re.findall(r'^\s*"fingerprint":', text, re.MULTILINE)) > len(
        waivers := read_json(path, _OldWaivers).waivers
    ):
        raise ConfigError(
            f"{path} has two waivers run together by a merge. Put `}}, {{` between them, and remove git's marks."
        )
    return waivers


def _place(found: Reason | Waiver) -> tuple[str, str | None, str | None]:
    """The check, metric and slice of the requirement that an old finding was about."""
    if found.slice == "context:limit":
        return "context", SCORE, found.slice
    if found.rule == RULE:
        return "drop", SCORE, OVERALL
    return _CHECKS.get(found.rule, found.rule), found.metric, found.slice


def _keep_blocks(store: Store, entry: Entry) -> None:
    blocks = [one for one in entry.reasons if (one.level == "block" or one.waiver) and not one.standing]
    if blocks and (decision := store.find_decision(entry.id)) is not None:
        failures = Failures(failures=[_failure(store, entry, decision, reason) for reason in blocks])
        weights = weights_of(decision.candidate.weights_sha256, entry.candidate_fingerprint)
        store.add_failures(weights, file_name(entry.time, failures), failures)


def _failure(store: Store, entry: Entry, decision: Decision, reason: Reason) -> Failure:
    check, metric, slice = _place(reason)
    own = decision.policy | decision.policy.get("tasks", {}).get(reason.task, {})
    requirement = Requirement(
        task=reason.task,
        check=check,
        metric=metric,
        slice=slice,
        state="failed",
        message=reason.message.partition(" Waived by ")[0],
        rules=(reason.rule,),
        bound={"floor": own.get("floors", {}).get(metric), "collapse": own.get("block_any_slice")}.get(check),
        amount=reason.amount,
        examples=reason.examples,
        tested=True,
        decision=entry.id,
    )
    tasks = {name: gated for name, gated in entry.tasks.items() if reason.task in (None, name)}
    comparisons = [] if check in _MEASURED_AGAIN else list(_comparisons(store, entry, tasks))
    outputs = failing_outputs(requirement, comparisons)
    if entry.command == "shadow":  # Its runs have no scores, and its decision names the losses.
        lost = {change.id for change in decision.changed if change.worse}
        marks = (
            c.mark(place)
            for c in comparisons
            for place in c.places_in(slice)
            if c.outcomes[place][1].example.id in lost
        )
        outputs = " ".join(marks) or outputs
    failure = Failure(
        id="",
        requirement=requirement,
        model=entry.candidate,
        time=entry.time,
        fingerprint=entry.candidate_fingerprint,
        baseline_fingerprint=entry.baseline_fingerprint,
        any_baseline=entry.command in ("device", "sweep"),
        promptings={name: (gated.baseline_prompting, gated.prompting) for name, gated in tasks.items() if gated.work},
        dataset=dataset_of(comparisons),
        outputs=outputs,
    )
    return replace(failure, id=digest(failure)[:16])


def _comparisons(store: Store, entry: Entry, tasks: dict[str, GatedTask]) -> Iterator[Comparison]:
    for gated in tasks.values():
        if gated.baseline_run and store.find_run(gated.run) and store.find_run(gated.baseline_run):
            runs = store.load_run(gated.baseline_run), store.load_run(gated.run)
            yield Comparison(*runs, Policy(), labelled=entry.command != "shadow")


def format_1_fingerprint(model: Model) -> str:
    """The fingerprint that format 1 gave this `model`."""
    identity, spec = model.identity, model.spec
    weights = [identity.weights_sha256 or address_of(model), identity.adapter_sha256]
    text = [identity.tokenizer_sha256, identity.chat_template, identity.template_args, spec.tasks]
    options = None if model.traits.served else own_options(model)
    return digest(plain([identity.backend, weights, text, options]))[:32]


def upgraded_lock(project: Workspace, lock: Lock) -> Lock:
    """A `project`'s `lock` with what format 1 did not record, from its stored runs or else from the model itself."""
    if lock.format > 1:
        return lock
    runs = promoted_runs(lock, project.store)
    manifests = {run.task: run.manifest for run in runs if run.manifest}
    identity = next((manifest.model for manifest in manifests.values()), None)
    return replace(
        lock,
        fingerprint=identity_fingerprint(identity)
        if identity and identity.weights_sha256
        else _from_model(project, lock),
        files_fingerprint=identity and files_fingerprint(identity),
        promptings={task: manifest.prompting for task, manifest in manifests.items()},
        scores=[score for run in runs if (score := promoted_score(project.store, run))],
    )


def _from_model(project: Workspace, lock: Lock) -> str:
    place = Place(project.config.root / "slmgate.lock")
    for by_name in (True, False):
        with suppress(SlmgateError):
            model = (
                project.model(lock.model)
                if by_name
                else project.open_model(lock.model, convert(lock.settings, ModelSpec, place), place)
            )
            if format_1_fingerprint(model) == lock.fingerprint:
                return fingerprint(model)
    return lock.fingerprint


class _Gated(Struct, frozen=True):
    decision: Ruling
    baseline: str
    run: str
    n: int
    time: str


class _Record(Struct, frozen=True):
    tasks: dict[str, _Gated]


def _import_format_1(store: Store) -> None:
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
