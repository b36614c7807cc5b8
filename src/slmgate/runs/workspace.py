"""A project: its config, store, models and tasks."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from msgspec.structs import replace

from slmgate.backends.base import Backend
from slmgate.config.spec import ModelSpec
from slmgate.config.values import is_written
from slmgate.errors import UsageError
from slmgate.heldout import protect
from slmgate.progress import log
from slmgate.records import Run
from slmgate.runs.given import amended, resolve
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.review import review
from slmgate.runs.running import run_task
from slmgate.runs.scoring import Scoring, scoring_for
from slmgate.runs.sources import can_move, find_model, moved, open_backend, takes_option, with_target_keys
from slmgate.runs.stored_model import StoredModel
from slmgate.runs.tasks import Task, find_suite, prepare_tasks
from slmgate.settings import Place
from slmgate.store.store import Store

if TYPE_CHECKING:
    from slmgate.runs.workers.client import Workers

PACK_SUFFIX = ".slmpack"
_WHAT_MOVES = "a target runs only a GGUF file or a `command`. `slmgate build` makes a GGUF of a checkpoint."


class Workspace:
    """The config, store, models and tasks of one call. Leaving its `with` block unloads the models.

    Args:
        options: The call's options. See `RunOptions`.
    """

    def __init__(self, options: RunOptions | None = None) -> None:
        self.config, self.options = resolve(options or {})
        self.suite = find_suite(self.config, self.options)
        self._cleanup = ExitStack()
        self._models: dict[str, Model] = {}
        self._on_targets: dict[tuple[Model, str], Model] = {}
        self._stay_here: list[Model] = []
        self._python_models: list[tuple[object, Model]] = []
        self._scorings: dict[Task, Scoring] = {}
        self._reviewed: set[Task] = set()

    def with_options(self, **changes: Unpack[RunOptions]) -> "Workspace":
        """Another workspace on this one's config, with `changes` in place of its own options."""
        return Workspace(amended(self.config, self.options, changes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def store(self) -> Store:
        return self._cleanup.enter_context(Store(self.config.store_folder))

    @cached_property
    def _dask(self) -> "Workers":
        from slmgate.runs.workers.client import Workers

        return self._cleanup.enter_context(closing(Workers(str(self.options.get("cluster")))))

    @cached_property
    def tasks(self) -> list[Task]:
        tasks = prepare_tasks(self.config, self.options)
        for task in tasks:
            protect(task.dataset.examples)
        return tasks

    def scoring(self, task: Task) -> Scoring:
        if task not in self._scorings:
            self._scorings[task] = scoring_for(task, self.model_here)
        return self._scorings[task]

    def model(self, locator: ModelLike) -> Model:
        """Like `model_here`, but on the target that the options name, if the model can run there."""
        model, target = self.model_here(locator), self.options.get("target")
        if target and can_move(model.spec):
            return self.on_target(model, target)
        if target and model not in self._stay_here:
            self._stay_here.append(model)
            log.warning("%s does not run on %s: %s", model.name, target, _WHAT_MOVES)
        return model

    def on_target(self, model: Model, target: str) -> Model:
        """The same `model` on a `target`, which is an address or a listed name."""
        if not can_move(model.spec):
            raise UsageError(f"{model.name} cannot run on {target}: {_WHAT_MOVES}")
        if (model, target) not in self._on_targets:
            spec = moved(self.config, model.spec, target)
            is_bare = model.place.keys[:1] == ("defaults",)
            place = self.config.place / "defaults" / str(spec.backend) if is_bare else model.place
            self._on_targets[model, target] = self.open_model(model.name, spec, place)
        return self._on_targets[model, target]

    def model_here(self, locator: ModelLike) -> Model:
        """A name from the config, a source, a run id, a packed run, a function, outputs or a loaded model."""
        if not is_written(locator):
            known = (model for value, model in self._python_models if value is locator)
            return next(known, None) or self._python_model(locator)
        locator = str(locator)
        if locator not in self._models:
            runs = self._stored_runs(locator)
            self._models[locator] = self.stored_model(runs) if runs else self._live_model(locator)
        return self._models[locator]

    def stored_model(self, runs: Sequence[Run]) -> Model:
        """The model behind stored runs, given one run per task. Only their headers are needed."""
        model = StoredModel(runs, self.store, lambda: self._live_model(runs[0].model))
        return self._cleanup.enter_context(closing(model))

    def check(self, models: Sequence[Model]) -> None:
        """Raises any error in the models, prompts and scorers now, before any inference."""
        if self._stay_here and not self._on_targets:
            raise UsageError(f"No model can run on {self.options.get('target')}: {_WHAT_MOVES}")
        for task in self.tasks:
            if task not in self._reviewed:
                review(task, show_first=self._is_first_run(task))
                self._reviewed.add(task)
            self.scoring(task)
            for model in models:
                model.check(task)
        for model in models:
            _ = model.identity

    def _is_first_run(self, task: Task) -> bool:
        """Whether the task's data is a plain file that no stored run has used. `data add` showed a released one."""
        if task.dataset.version is not None or task.spec.smoke:
            return False
        return not any(
            run.manifest and run.manifest.dataset_sha256 == task.dataset.sha256 for run in self.store.headers()
        )

    def generate_ahead(self, models: Sequence[Model]) -> None:
        """On a cluster, gives each model its share of the workers, so that `run` finds the outputs stored."""
        if self.options.get("cluster") and len(models) > 1:
            from slmgate.runs.workers.backend import generate_together

            generate_together(self._dask, models, self.tasks)

    def run_task(self, model: Model, task: Task) -> Run:
        """Runs a model on a task, and stores the run."""
        run = run_task(model, task, self.scoring(task))
        self.store.save_run(run)
        return run

    def _stored_runs(self, locator: str) -> list[Run]:
        if locator in self.config.models:
            return []
        if locator.endswith(PACK_SUFFIX):
            from slmgate.runs.packs import unpack

            return unpack(self.store, Path(locator))
        run_id = None if Path(locator).exists() else self.store.find_run(locator)
        return [run for run in self.store.headers() if run.id == run_id] if run_id else []

    def _live_model(self, locator: str) -> Model:
        if (spec := self.config.models.get(locator)) and spec.source in self.config.values:
            return self._python_model(self.config.values[spec.source], locator)
        return self.open_model(*find_model(self.config, locator))

    def _python_model(self, value: object, name: str | None = None) -> Model:
        from slmgate.runs.python_models import open_python_model

        model = open_python_model(self, value, name, [model for _, model in self._python_models])
        self._python_models.append((value, model))
        return model

    def open_model(self, name: str, spec: ModelSpec, place: Place) -> Model:
        """A model from settings that already hold its backend and that backend's defaults."""
        if (concurrency := self.options.get("concurrency")) and takes_option(spec, place, "concurrency"):
            spec = replace(spec, options=spec.options | {"concurrency": concurrency})
        if self.options.get("allow_unpinned"):
            spec = replace(spec, unpinned=True)
        model = Model(name, spec, place, self.store, self._open_backend, resume=self.options.get("resume", False))
        return self._cleanup.enter_context(closing(model))

    def _open_backend(self, spec: ModelSpec, place: Place) -> Backend:
        backend = open_backend(with_target_keys(self.config, spec), place)
        if not self.options.get("cluster"):
            return backend
        from slmgate.runs.workers.backend import on_cluster

        return on_cluster(self._dask, backend, spec, place)
