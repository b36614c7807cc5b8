"""From a Python value to the model that it is."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Protocol, cast

from msgspec.structs import replace

from slmgate.backends.base import Backend
from slmgate.backends.loaded import InMemory, LoadedModel, is_a, is_loaded_model
from slmgate.config.spec import Config, ModelSpec
from slmgate.config.values import PYTHON
from slmgate.errors import ConfigError, UsageError
from slmgate.runs.function import Function, FunctionModel
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.replay import Outputs
from slmgate.runs.tasks import Task
from slmgate.settings import Place
from slmgate.store.store import Store


class Surroundings(Protocol):
    """What a Python value needs of the call that it was passed to."""

    config: Config
    options: RunOptions

    @property
    def store(self) -> Store: ...

    @property
    def tasks(self) -> list[Task]: ...


def open_python_model(project: Surroundings, value: object, name: str | None, others: Sequence[Model]) -> Model:
    """The model that a Python value is.

    Args:
        project: The project that will run it.
        value: A function, outputs, or a loaded model.
        name: Its name in the config, if it has one.
        others: The Python models that are open already. No two get the same name.
    """
    given = project.config.models[name] if name else ModelSpec(source="")
    place = project.config.place / "models" / name if name else Place()
    backend = _backend(project, _with_settings(value, given.options, place))
    identity = backend.identity()
    for other in others:
        _check_apart(backend, other.backend)
    taken = {*project.config.models, *(other.name for other in others)}
    names = (f"{backend.name} ({number})" if number > 1 else backend.name for number in count(1))
    name = name or next(free for free in names if free not in taken)
    # Where weights are unknown, the source identifies the model. So it is never just a name, which others may share.
    spec = replace(given, source=f"{PYTHON}:{identity.sha256[:32]}", backend=PYTHON, unpinned=True, options={})
    return Model(name, spec, place, project.store, lambda *_: cast(Backend, backend))


def _check_apart(one: object, other: object) -> None:
    """Two models that are one in disguise would always pass."""
    if isinstance(one, Function) and isinstance(other, Function) and one.clashes(other):
        raise UsageError(f"Two functions have the name {one.name} and the same version. Give each its own.")
    if isinstance(one, InMemory) and isinstance(other, InMemory) and (one.wraps(other) or other.wraps(one)):
        raise UsageError(
            "PEFT has put the adapter into the base model itself, so both models would run with it. "
            "For the base, pass `slmgate.LoadedModel(peft_model, tokenizer, adapter=False)`."
        )


def _with_settings(value: object, settings: dict[str, Any], place: Place) -> object:
    """A model's other keys in the config are the settings of a loaded model, and of no other Python value."""
    if not settings:
        return value
    if loaded := _as_loaded(value):
        return dataclasses.replace(loaded, settings=settings | loaded.settings)
    raise ConfigError(f"{place / min(settings)}: unknown key. A function's settings go in `slmgate.FunctionModel`.")


def _backend(project: Surroundings, value: Any) -> Function | InMemory | Outputs:
    concurrency = project.options.get("concurrency")
    if project.options.get("cluster") and (_as_loaded(value) or isinstance(value, FunctionModel) or callable(value)):
        raise UsageError("A function or a loaded model runs in this process, so it cannot use `cluster`.")
    if loaded := _as_loaded(value):
        return InMemory(loaded, concurrency)
    if isinstance(value, FunctionModel) or callable(value):
        return Function(value if isinstance(value, FunctionModel) else FunctionModel(value), concurrency)
    if not isinstance(value, Iterable) or isinstance(value, bytes | set | frozenset):
        raise UsageError(
            "A model is a name, a path, a function, a list or mapping of outputs, or a loaded transformers model. "
            f"It cannot be {value!r:.60}."
        )
    if len(project.tasks) != 1:
        raise UsageError("A list or mapping of outputs belongs to one task. Name it with `task` or `data`.")
    return Outputs(_as_outputs(value), project.tasks[0].dataset.examples)


def _as_loaded(value: Any) -> LoadedModel | None:
    if isinstance(value, LoadedModel):
        return value
    if isinstance(value, tuple | list) and len(value) == 2 and is_loaded_model(value[0]):
        return LoadedModel(*value)
    if is_a(value, "TextGenerationPipeline"):
        return LoadedModel(value.model, value.tokenizer)
    return LoadedModel(value) if is_loaded_model(value) else None


def _as_outputs(value: Any) -> Mapping[Any, Any] | list[Any]:
    from slmgate.data.values import plain_rows

    if isinstance(value, Mapping):
        return value
    if is_a(value, "DataFrame", "Table", "Dataset"):
        rows = plain_rows(value, "the outputs")
        if "output" not in rows[0]:
            raise UsageError(f"A table of outputs needs the column `output`. It has: {', '.join(rows[0])}.")
        return rows
    return list(value.tolist() if hasattr(value, "tolist") else value)
