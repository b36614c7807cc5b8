"""What makes a model the one that was gated, and a gate the same gate."""

from typing import Any

import msgspec

from slmgate.config.spec import Config
from slmgate.ledger.standing import DEVICE_COMMANDS
from slmgate.records import Identity, Manifest, digest
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task

# These differ from machine to machine, or only set the pace. Changing one does not make a new candidate.
_PACE = ("threads", "concurrency", "batch_tokens", "device", "slots")


def fingerprint(model: Model) -> str:
    """The model's weights, template and settings, on any machine. Its prompts are compared task by task."""
    return model.promoted_as or identity_fingerprint(model.identity, _address(model))


def declared_address(model: Model) -> str | None:
    """A hash of where a model with declared weights is reached. Nothing shows that another address holds them too."""
    return digest(_address(model))[:16] if model.identity.pinned == "declared" and model.live is model else None


def _address(model: Model) -> list[object]:
    return [model.spec.source, model.spec.options.get("name")]


def identity_fingerprint(identity: Identity, address: object = None) -> str:
    """Like `fingerprint`. The `address` stands in for weights that are unknown."""
    settings = {key: value for key, value in identity.settings.items() if key not in _PACE}
    return digest([files_fingerprint(identity), None if identity.weights_sha256 else address, settings])[:32]


def files_fingerprint(identity: Identity) -> str:
    """Only what the model's files decide. Settings such as the dtype may resolve differently on another machine."""
    weights = [identity.backend, identity.weights_sha256, identity.adapter_sha256]
    return digest([weights, identity.tokenizer_sha256, identity.chat_template, identity.template_args])[:32]


def fingerprints(model: Model) -> list[str]:
    """The model's fingerprint, and the one that format 1 gave it."""
    identity, spec = model.identity, model.spec
    weights = [identity.weights_sha256 or _address(model), identity.adapter_sha256]
    text = [identity.tokenizer_sha256, identity.chat_template, identity.template_args, spec.tasks]
    options = None if model.traits.served else own_options(model)
    return [fingerprint(model), digest(_plain([identity.backend, weights, text, options]))[:32]]


def own_options(model: Model) -> dict[str, Any]:
    return {key: value for key, value in model.spec.options.items() if key != "concurrency"}


def terms_of(task: Task, more: object = None) -> str:
    """A hash of how the config judges a task. Seeds are left out, because a new seed is only another try."""
    spec = task.spec
    judging = [_policy(task), spec.cluster, task.schema, spec.allow_wrapping, spec.scorers, *sorted(spec.variants)]
    return digest(_plain([judging, more]))[:16]


def policy_hash(config: Config, command: str, task: Task) -> str:
    """A hash of the limits that the config sets for this command on this task."""
    return digest([_policy(task), _plain(config.device.budgets) if command in DEVICE_COMMANDS else None])[:16]


def _policy(task: Task) -> dict[str, Any]:
    policy = {key: value for key, value in _plain(task.policy).items() if value is not None}
    return policy | {"seed": 0, "baseline": None}


def scorers_of(scorers: list[dict[str, Any]]) -> str:
    """A hash of a manifest's scorers. A judge's identity is left out, because an unpinned one is new in every run."""
    return digest([{key: value for key, value in one.items() if key != "model"} for one in scorers])[:16]


def examples_and_scorers(manifest: Manifest) -> str:
    """Equal for two runs whose scores can be compared directly."""
    return digest([manifest.dataset_sha256, manifest.selection.ids_sha256, scorers_of(manifest.scorers)])[:16]


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=lambda one: getattr(one, "__qualname__", type(one).__qualname__))
