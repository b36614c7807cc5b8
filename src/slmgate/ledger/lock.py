"""Finds the baseline, and keeps a promoted one from turning into another model."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.config.spec import ModelSpec
from slmgate.errors import ConfigError, SlmgateError, UsageError
from slmgate.files.text import read_text
from slmgate.records import digest
from slmgate.results.decision import Reason
from slmgate.results.lock import Lock
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.runs.stored_model import StoredModel
from slmgate.settings import Place, convert

LOCK_NAME = "slmgate.lock"
_EMBEDDED = ("transformers", "llamacpp", "vllm", "recorded")


def find_baseline(project: Project, reference: str | Path | None) -> tuple[Model, list[Reason]]:
    """The flag wins, then slmgate.lock, then the config. The reasons tell of a lock that the config has left behind."""
    if reference is not None:
        return project.model(reference), []
    if (path := project.config.root / LOCK_NAME).exists():
        return _locked(project, _read(path), path)
    if (named := project.config.gate.baseline) is None:
        raise UsageError("There is no baseline. Name one with --baseline, or as `gate.baseline` in slmgate.yaml.")
    beside_config = project.config.place.path(named)
    return project.model(beside_config if named not in project.config.models and beside_config.exists() else named), []


def fingerprint(model: Model) -> str:
    """What makes this model the one that was gated, leaving out what differs from machine to machine."""
    pinned, spec = model.identity, model.spec
    weights = [pinned.weights_sha256 or [spec.source, spec.options.get("name")], pinned.adapter_sha256]
    text = [pinned.tokenizer_sha256, pinned.chat_template, pinned.template_args, spec.tasks]
    return digest([pinned.backend, weights, text, _own_options(spec) if spec.backend in _EMBEDDED else None])[:32]


def portable_settings(model: Model, root: Path) -> dict[str, Any] | None:
    spec = model.spec
    if spec.backend not in _EMBEDDED or isinstance(model, StoredModel):
        return None
    source = Path(os.path.relpath(spec.source, root)).as_posix() if Path(spec.source).is_absolute() else spec.source
    return {"source": source, "backend": spec.backend, "tasks": spec.tasks, "options": _own_options(spec)}


def _own_options(spec: ModelSpec) -> dict[str, Any]:
    return {key: value for key, value in spec.options.items() if key != "concurrency"}


def _read(path: Path) -> Lock:
    try:
        return msgspec.json.decode(read_text(path), type=Lock)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} cannot be read: {error}. Restore it, or write it anew with `promote`.") from None


def _locked(project: Project, lock: Lock, path: Path) -> tuple[Model, list[Reason]]:
    found, whence = next(_ways_back(project, lock, path), (None, None))
    if found is None:
        raise ConfigError(
            f"{path} promotes {lock.model} (weights {(lock.weights_sha256 or 'unpinned')[:12]}), but that model has "
            f"changed or cannot be found, and the store lacks its runs ({', '.join(lock.runs)}). Restore it, or name a "
            "baseline with --baseline: a packed run will do."
        )
    message = f"The baseline is {lock.model} as it was promoted, {whence}: the name alone no longer vouches for it."
    return found, [Reason(level="note", rule="locked-baseline", message=message)] if whence else []


def _ways_back(project: Project, lock: Lock, path: Path) -> Iterator[tuple[Model, str | None]]:
    """Whatever is still the promoted model, and where it came from if not from its name."""
    # Nothing shows that an unpinned server still holds the same model, so only its stored outputs stand for it.
    if lock.weights_sha256 and lock.model in project.config.models:
        with suppress(SlmgateError):
            if fingerprint(named := project.model(lock.model)) == lock.fingerprint:
                yield named, None
    if lock.settings:
        spec = convert(lock.settings, ModelSpec, Place(path, ("settings",)))
        with suppress(SlmgateError):
            if fingerprint(kept := project.open_model(lock.model, spec, Place(path))) == lock.fingerprint:
                yield kept, f"from {spec.source}" if lock.model in project.config.models else None
    if runs := [replace(run, model=lock.model) for run in project.store.headers() if run.id in lock.runs]:
        yield project.stored_model(runs), "from its stored outputs"
