"""A model known only by its stored runs, so that a baseline needs no weights."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

from slmgate.backends.base import Answers, BackendSettings, traits_of
from slmgate.backends.likelihoods import answer_any
from slmgate.config.spec import ModelSpec
from slmgate.errors import SlmgateError, UsageError
from slmgate.records import Example, Generation, Identity, Manifest, Prompting, Request, Run
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task
from slmgate.settings import Place
from slmgate.store.store import Store


class _Remembered:
    """Generates missing outputs with the same weights, if they can still be found under the run's name."""

    Settings: ClassVar[type[BackendSettings]] = BackendSettings

    def __init__(self, identity: Identity, find_live: Callable[[], Model]) -> None:
        self._identity = identity
        self._find_live = find_live

    @cached_property
    def live(self) -> Model | None:
        if self._identity.pinned != "verified":
            return None
        try:
            model = self._find_live()
            return model if model.backend.identity() == self._identity else None
        except SlmgateError:
            return None

    def identity(self) -> Identity:
        return self._identity

    def generate(self, requests: Sequence[Request]) -> Answers:
        if self.live:
            yield from answer_any(self.live.backend, requests)
        else:
            lacking = Generation.failure("the stored run has no output for it, and its model is not available")
            yield from ((index, lacking) for index in range(len(requests)))

    likelihoods = generate

    def close(self) -> None:
        if live := self.__dict__.get("live"):
            live.close()


class StoredModel(Model):
    """Its stored outputs are scored against today's labels and scorers, under the prompts that it ran with."""

    def __init__(self, runs: Sequence[Run], store: Store, find_live: Callable[[], Model]) -> None:
        self._manifests = {run.task: run.manifest for run in runs if run.manifest}
        first = next(iter(self._manifests.values()))
        if len({run.model for run in runs}) > 1 or len(self._manifests) < len(runs):
            ids = ", ".join(f"{run.id} ({run.model} on {run.task})" for run in runs)
            raise UsageError(
                f"These runs must come from one model, with one run per task. Name one of them by id: {ids}."
            )
        backend = self._remembered = _Remembered(first.model, find_live)
        spec = ModelSpec(source=runs[0].id, backend=first.model.backend, unpinned=True)
        super().__init__(runs[0].model, spec, Place(), store, lambda *_: backend)

    @property
    def live(self) -> Model | None:
        """The same weights and settings, if they are available."""
        return self._remembered.live

    def other_questions(self, task: Task, examples: Sequence[Example]) -> dict[str, str]:
        live = traits_of(self.identity.backend).replays and self.live
        return live.other_questions(task, examples) if live else {}

    def prompting(self, task: Task) -> Prompting:
        manifest = self._manifests.get(task.name) or self._closest(task)
        return manifest.prompting if manifest else super().prompting(task)

    def _closest(self, task: Task) -> Manifest | None:
        """This model's newest run of the task, or else the named run, if it had this data under another name."""
        same_data = [m for m in self._manifests.values() if m.dataset_sha256 == task.dataset.sha256]
        siblings = [
            run.manifest
            for run in self._store.headers()
            if run.manifest and (run.model, run.task, run.manifest.model) == (self.name, task.name, self.identity)
        ]
        return next(iter([*reversed(siblings), *same_data]), None)
