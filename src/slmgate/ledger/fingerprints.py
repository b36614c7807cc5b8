"""What makes a model the one that was gated, and a gate the same gate."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.config.device import Budgets
from slmgate.config.loading import policy_for
from slmgate.config.spec import Config
from slmgate.files.digests import file_sha256, folder_sha256
from slmgate.hashing import hashed
from slmgate.records import Identity, Manifest, Run, digest
from slmgate.results.ledger import Lock, PromotedScore
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task
from slmgate.scorers.base import Context
from slmgate.scorers.loading import load_scorer, type_of
from slmgate.store import views
from slmgate.store.store import Store

LOGGED = "logged"
"""The name and the fingerprint of a baseline that is production's own answers in a log."""
# These differ from machine to machine, or only set the pace. Changing one does not make a new candidate.
_PACE = ("threads", "concurrency", "batch_tokens", "device", "slots")


def fingerprint(model: Model) -> str:
    """The model's weights, template, settings and target, if any. Its prompts are compared task by task."""
    return model.promoted_as or identity_fingerprint(model.identity, address_of(model))


def declared_address(model: Model) -> str | None:
    """A hash of where a model with declared weights is reached. Nothing shows that another address holds them too."""
    return digest(address_of(model))[:16] if model.identity.pinned == "declared" and model.live is model else None


def address_of(model: Model) -> list[object]:
    return [model.spec.source, model.spec.options.get("name")]


def identity_fingerprint(identity: Identity, address: object = None) -> str:
    """Like `fingerprint`. The `address` stands in for weights that are unknown."""
    settings = {key: value for key, value in identity.settings.items() if key not in _PACE}
    if identity.hardware:
        settings["hardware"] = hashed(identity.hardware)
    return digest([files_fingerprint(identity), None if identity.weights_sha256 else address, settings])[:32]


def target_marks(config: Config) -> dict[str, str]:
    """For each target in the `config`, a hash of how a model runs on it. A budget is no part of that."""
    shared = config.defaults.get("llama-server")
    return {
        name: digest(plain([name, replace(target, budgets=Budgets()), shared]))[:16]
        for name, target in config.device.targets.items()
    }


def files_fingerprint(identity: Identity) -> str:
    """Only what the model's files decide. Settings such as the dtype may resolve differently on another machine."""
    weights = [identity.backend, identity.weights_sha256, identity.adapter_sha256]
    return digest(
        [
            weights,
            identity.tokenizer_sha256,
            identity.chat_template,
            identity.template_args,
            *filter(None, [identity.tool_template]),
        ]
    )[:32]


def weights_of(sha256: str | None, fingerprint: str) -> str:
    """What failures are kept under: the `sha256` of the weights or, if they are unknown, the model's `fingerprint`."""
    return digest(sha256 or fingerprint)[:16]


def own_options(model: Model) -> dict[str, Any]:
    return {key: value for key, value in model.spec.options.items() if key != "concurrency"}


def terms_of(task: Task) -> str:
    """A hash of how the config judges a `task`.

    Seeds are left out, because a new seed is only another try. So are the lists that only name more requirements.
    """
    spec, policy = task.spec, replace(task.policy, seed=0, baseline=None, critical=(), metrics=())
    return digest(
        plain([policy, spec.cluster, task.schema, spec.allow_wrapping, spec.scorers, *sorted(spec.variants)])
    )[:16]


def log_entry_of(config: Config, name: str, model: Model) -> str:
    """A hash of all that the `config` says of the task with this `name` for a `model`, with the files that it names."""
    spec = config.tasks[name]
    paths = (config.place.path(written) for written in (spec.fewshot, spec.schema) if written)
    files = [hashlib.sha256(path.read_bytes().replace(b"\r", b"")).hexdigest() for path in paths if path.is_file()]
    own = [one for one in spec.scorers if type_of(one) == "python"]
    code = [load_scorer(one, Context(config.place / "tasks" / name / "scorers")).manifest() for one in own]
    return digest(plain([spec, policy_for(config, name, spec), model.spec.tasks.get(name), files, code]))[:16]


def training_mark(paths: Sequence[Path]) -> str | None:
    """A hash of the training data at these `paths`, or None if there is none or it is not on this machine."""
    if not (paths and all(path.exists() for path in paths)):
        return None
    return digest([folder_sha256(path, ["**/*"]) if path.is_dir() else file_sha256(path) for path in paths])[:16]


def scorers_of(scorers: list[dict[str, Any]]) -> str:
    """A hash of a manifest's scorers. A judge's identity is left out, because an unpinned one is new in every run."""
    return digest([{key: value for key, value in one.items() if key != "model"} for one in scorers])[:16]


def examples_and_scorers(manifest: Manifest) -> str:
    """Equal for two runs whose scores can be compared directly."""
    return digest([manifest.dataset_sha256, manifest.selection.ids_sha256, scorers_of(manifest.scorers)])[:16]


def plain(value: object) -> Any:
    """A `value` as JSON can hold it, with a function as its name."""
    return msgspec.to_builtins(value, enc_hook=lambda one: getattr(one, "__qualname__", type(one).__qualname__))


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
