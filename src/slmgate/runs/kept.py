"""Keeps small measurements of a model beside the store, so that a later command need not load the model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from slmgate.files.writing import replacing
from slmgate.records import digest
from slmgate.runs.model import Model
from slmgate.runs.workspace import Workspace

T = TypeVar("T")


def kept(project: Workspace, model: Model, key: object, kind: Any, measure: Callable[[], T]) -> T:
    """What `measure` returns, or returned earlier. Nothing is kept of a model whose weights are not verified.

    Args:
        project: The project in whose store folder it is kept.
        model: The model that is measured.
        key: Everything else that the result depends on.
        kind: The result's type.
        measure: Measures it.
    """
    if model.identity.pinned != "verified" or model.traits.replays:
        return measure()
    file = project.config.store_folder / "measured" / f"{digest([model.identity.sha256, key])[:32]}.json"
    with suppress(OSError, msgspec.DecodeError):
        earlier: T = msgspec.json.decode(file.read_bytes(), type=kind)
        return earlier
    if value := measure():
        with replacing(file) as draft:
            draft.write_bytes(msgspec.json.encode(value))
    return value
