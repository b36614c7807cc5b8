"""A project: its config, store, models and tasks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from slmgate.backends.base import Backend
from slmgate.config.spec import ModelSpec
from slmgate.config.values import is_written
from slmgate.errors import UsageError
from slmgate.records import Run
from slmgate.runs.episodes import scoring_for
from slmgate.runs.given import resolve
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.review import review
from slmgate.runs.running import run_task
from slmgate.runs.scoring import Scoring
from slmgate.runs.sources import find_model, open_backend, takes_option
from slmgate.runs.stored_model import StoredModel
from slmgate.runs.tasks import Task, find_suite, prepare_tasks
from slmgate.settings import Place
from slmgate.store.store import Store

if TYPE_CHECKING:
    from slmgate.results.decision import Decision
    from slmgate.results.plan import Plan
    from slmgate.results.runs import RunReport
    from slmgate.runs.cluster import Cluster

PACK_SUFFIX = ".slmpack"
_EXCLUDES = {"suite": ("task", "data"), "task": ("suite",), "data": ("suite",)}


class Project:
    """A config, a store and the work to run, from files or from Python values, for several calls.

    The config is read and rows are copied once, when the project is made. Each call looks at the models and the data
    files again, and unloads the models when it ends. So a model may change between calls, and nothing needs closing.

    Args:
        options: The options as one mapping.
        keywords: The options by name. See `RunOptions`. Each call may override them.

    Example:
        >>> project = slmgate.Project(data=rows, policy={"critical": ["lang:de"]})
        >>> project.run(old, new)
        <RunReport old on data=1.000, new on data=0.750>
        >>> project.gate(new, old).passed
        False
    """

    def __init__(self, options: RunOptions | None = None, /, **keywords: Unpack[RunOptions]) -> None:
        self.config, self.options = resolve({**(options or {}), **keywords})
        self.suite = find_suite(self.config, self.options)
        self._cleanup = ExitStack()
        self._models: dict[str, Model] = {}
        self._python_models: list[tuple[object, Model]] = []
        self._scorings: dict[Task, Scoring] = {}
        self._reviewed: set[Task] = set()

    def gate(self, model: ModelLike, baseline: ModelLike | None = None, **arguments: Any) -> "Decision":
        """Decides whether `model` may replace `baseline`. It takes the arguments of `slmgate.gate`."""
        from slmgate.release.gate import gate

        return gate(model, baseline, **self._overridden(arguments))

    def run(self, *models: ModelLike, **arguments: Any) -> "RunReport":
        """Runs and ranks models. It takes the arguments of `slmgate.run`."""
        from slmgate.release.run import run

        return run(*models, **self._overridden(arguments))

    def plan(self, **arguments: Any) -> "Plan":
        """Reports which drops the work can detect. It takes the arguments of `slmgate.plan`."""
        from slmgate.release.plan import plan

        return plan(**self._overridden(arguments))

    def with_options(self, **options: Unpack[RunOptions]) -> "Project":
        """A new project with this one's config and options, and these options in place of its own."""
        return Project(**self._overridden(options))

    def _overridden(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if "config" in arguments:
            raise UsageError("A project has one config. Make another project for another config.")
        replaced = {other for key in arguments for other in _EXCLUDES.get(key, ())}
        own = {key: value for key, value in self.options.items() if key not in replaced}
        return {**own, "config": self.config, **arguments}

    def __repr__(self) -> str:
        return f"<Project in {self.config.root}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def store(self) -> Store:
        return self._cleanup.enter_context(Store(self.config.store_folder))

    @cached_property
    def _dask(self) -> "Cluster":
        from slmgate.runs.cluster import Cluster

        return self._cleanup.enter_context(closing(Cluster(str(self.options.get("cluster")))))

    @cached_property
    def tasks(self) -> list[Task]:
        return prepare_tasks(self.config, self.options)

    def scoring(self, task: Task) -> Scoring:
        if task not in self._scorings:
            self._scorings[task] = scoring_for(task, self.model)
        return self._scorings[task]

    def model(self, reference: ModelLike) -> Model:
        """A name from the config, a source, a run id, a packed run, a function, outputs or a loaded model."""
        if not is_written(reference):
            known = (model for value, model in self._python_models if value is reference)
            return next(known, None) or self._python_model(reference)
        reference = str(reference)
        if reference not in self._models:
            runs = self._stored_runs(reference)
            self._models[reference] = self.stored_model(runs) if runs else self._live_model(reference)
        return self._models[reference]

    def stored_model(self, runs: Sequence[Run]) -> Model:
        """The model behind stored runs, given one run per task. Only their headers are needed."""
        model = StoredModel(runs, self.store, lambda: self._live_model(runs[0].model))
        return self._cleanup.enter_context(closing(model))

    def check(self, models: Sequence[Model]) -> None:
        """Raises any error in the models, prompts and scorers now, before any inference."""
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
            from slmgate.runs.cluster_models import generate_together

            generate_together(self._dask, models, self.tasks)

    def run_task(self, model: Model, task: Task) -> Run:
        """Runs a model on a task, and stores the run."""
        run = run_task(model, task, self.scoring(task))
        self.store.save_run(run)
        return run

    def _stored_runs(self, reference: str) -> list[Run]:
        if reference in self.config.models:
            return []
        if reference.endswith(PACK_SUFFIX):
            from slmgate.runs.packs import unpack

            return unpack(self.store, Path(reference))
        run_id = None if Path(reference).exists() else self.store.find_run(reference)
        return [run for run in self.store.headers() if run.id == run_id] if run_id else []

    def _live_model(self, reference: str) -> Model:
        if (spec := self.config.models.get(reference)) and spec.source in self.config.values:
            return self._python_model(self.config.values[spec.source], reference)
        return self.open_model(*find_model(self.config, reference))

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
        backend = open_backend(spec, place)
        if not self.options.get("cluster"):
            return backend
        from slmgate.runs.cluster_backend import on_cluster

        return on_cluster(self._dask, backend, spec, place)
