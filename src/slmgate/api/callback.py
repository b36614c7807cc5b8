"""A callback for transformers' `Trainer`, and so for TRL's trainers."""

import random
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, Unpack

import msgspec
from msgspec import Struct

from slmgate.api.tracking import figures, overall_score
from slmgate.api.training_set import check_training_set
from slmgate.backends.loaded import LoadedModel, unwrapped
from slmgate.checks.releases import gate_models
from slmgate.config.loading import policy_for
from slmgate.errors import MissingExtraError, UsageError
from slmgate.files.writing import replacing
from slmgate.gating.scope import checked_scopes
from slmgate.heldout import one_call
from slmgate.ledger.baseline import find_baseline, read_lock
from slmgate.progress import log
from slmgate.results.decision import Decision
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.workspace import Workspace

try:
    import numpy as np
    import torch
    from transformers import Trainer, TrainerCallback
except ImportError:
    raise MissingExtraError.naming("GateCallback", "transformers") from None

T = TypeVar("T")

_STATE_FILE = "slmgate.json"
_MOST_REASONS = 5


class GatedStep(Struct, frozen=True, kw_only=True):
    """The gate of one training step. `checkpoint` is the folder in which the callback saved that model, if it did."""

    step: int
    score: float | None
    decision: Decision
    checkpoint: str | None = None


class _State(Struct, frozen=True):
    """What a run needs when it resumes: the ids of the baseline's runs, and the best step so far."""

    baseline: list[str]
    best: GatedStep | None = None


class GateCallback(TrainerCallback):  # type: ignore[misc]
    """Gates the model in memory at each evaluation and at the last step, and logs the slices through the trainer.

    It uses only the dev split. Its decisions are not stored in the ledger, so they neither block nor allow a promotion.

    Args:
        trainer: The trainer. Add the callback to it with `trainer.add_callback`.
        baseline: Any model that `gate` takes. It is run once. The default is the promoted model, else the config's
            `gate.baseline`, else the trainer's model as it is before the first step.
        every: Also gate every this many steps. This needs no `eval_dataset`.
        stop_after: Stop the training after this many blocks in a row. By default it never stops.
        save_best: Whether to save the best model with no failure, as `passing-STEP` in the output folder.
        training_data: The files or rows to check for overlap. The default is the trainer's training set, and an
            empty list switches the check off.
        settings: The `settings` of the `LoadedModel`.
        options: What to run, and how. See `RunOptions`.

    Attributes:
        history: A `GatedStep` for each gate so far.
        best: The step with the highest score and no failure, or None. Its evidence may have been too thin for a pass.

    Example:
        >>> callback = slmgate.GateCallback(trainer, data=rows, limit=4, max_tokens=2, every=2)
        >>> trainer.add_callback(callback)
        >>> _ = trainer.train()  # doctest: +ELLIPSIS
        {'eval_gate/passed': ...}
        >>> [gated.step for gated in callback.history]
        [2, 3]
    """

    def __init__(
        self,
        trainer: Any,
        baseline: ModelLike | None = None,
        *,
        every: int | None = None,
        stop_after: int | None = None,
        save_best: bool = True,
        training_data: Any = None,
        settings: dict[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        if not hasattr(trainer, "add_callback"):
            raise UsageError("GateCallback needs the trainer first: trainer.add_callback(GateCallback(trainer, ...)).")
        for name, value in (("every", every), ("stop_after", stop_after)):
            if value is not None and (type(value) is not int or value < 1):
                raise UsageError(f"`{name}` must be a whole number of at least 1, not {value!r}.")
        if options.get("split") not in (None, "dev"):
            raise UsageError("The callback uses only the dev split. Gate the finished model on the held-out split.")
        self.history: list[GatedStep] = []
        self.best: GatedStep | None = None
        self._trainer, self._baseline, self._every, self._stop_after = trainer, baseline, every, stop_after
        self._save_best, self._training_data, self._settings = save_best, training_data, settings or {}
        self._project = Workspace({**options, "split": "dev"})
        self._baseline_runs: list[str] = []
        self._last: tuple[int, dict[str, float]] | None = None
        self._blocks = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.history, self.best, self._last, self._blocks = [], None, None, 0
        self._baseline_runs = self._on_main_process(lambda: self._begin(state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = state.global_step >= state.max_steps or (self._every and state.global_step % self._every == 0)
        if is_due:
            self._gate_and_log(state.global_step, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if self._baseline_runs and state.global_step > 0:
            logged = self._gate_and_log(state.global_step, control)
            if metrics is not None:
                metrics.update(logged)  # So that `metric_for_best_model` can name one of them.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._baseline_runs = []  # The trainer may now load other weights under the same step.
        if self.best:
            where = f" It is saved in {self.best.checkpoint}." if self.best.checkpoint else ""
            log.warning("The best model with no failure is that of step %d.%s", self.best.step, where)
            for reason in [one for one in self.best.decision.reasons if one.level != "note"][:_MOST_REASONS]:
                log.warning("Look at this before you ship it. %s", reason.message)
        elif self.history:
            log.warning("Every step failed the gate.")

    def _on_main_process(self, work: Callable[[], T]) -> T:
        """The other processes wait for the result, because all must log the same and stop at the same step."""
        results: list[Any] = [None]
        if self._trainer.is_world_process_zero():
            with _same_random_state(), one_call():
                results = [work()]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(results)
        result: T = results[0]
        return result

    def _begin(self, step: int) -> list[str]:
        with self._open() as project:
            checked_scopes(project)
            if self._training_data is None or not hasattr(self._training_data, "__len__") or len(self._training_data):
                training = self._trainer.train_dataset if self._training_data is None else self._training_data
                check_training_set(training, self._tokenizer, project.tasks)
            resumed = self._read_state() if step else None
            self.best = resumed.best if resumed else None
            baseline = self._find_baseline(project, step, resumed)
            project.check([baseline])
            runs = [project.run_task(baseline, task).id for task in project.tasks]
        self._write_state(runs)
        return runs

    def _find_baseline(self, project: Workspace, step: int, resumed: _State | None) -> Model:
        if self._baseline is not None or policy_for(project.config).baseline or read_lock(project):
            return find_baseline(project, self._baseline, project.tasks)[0]
        if step == 0:
            return project.model(self._in_memory(step))
        if resumed is None:
            raise UsageError(f"The training resumes at step {step}, and its first model is unknown. Name a `baseline`.")
        return _stored(project, resumed.baseline)

    def _gate_and_log(self, step: int, control: Any) -> dict[str, float]:
        if self._last is None or self._last[0] != step:
            found, stop = self._on_main_process(lambda: self._gate(step))
            self._last = step, {f"eval_gate/{name}": value for name, value in found.items()}
            should_log = control.should_log  # Logging clears this, and the step's loss would be lost.
            Trainer.log(self._trainer, dict(self._last[1]))  # TRL's `log` would use up its own metrics too.
            control.should_log = should_log
            control.should_training_stop |= stop
        return self._last[1]

    def _gate(self, step: int) -> tuple[dict[str, float], bool]:
        """The figures to log, and whether to stop."""
        with self._open() as project:
            baseline, candidate = _stored(project, self._baseline_runs), project.model(self._in_memory(step))
            decision = gate_models(project, baseline, candidate)[0]
        gated = GatedStep(step=step, score=overall_score(decision), decision=decision)
        if decision.decision != "block" and (self.best is None or (gated.score or 0) >= (self.best.score or 0)):
            gated = self._keep(gated)
        self.history.append(gated)
        self._blocks = self._blocks + 1 if decision.decision == "block" else 0
        for reason in [one for one in decision.reasons if one.level in ("block", "inconclusive")][:_MOST_REASONS]:
            log.warning("Gate at step %d: %s. %s", step, reason.level, reason.message)
        if stop := self._stop_after is not None and self._blocks >= self._stop_after:
            log.warning("The gate stops the training at step %d, as `stop_after` is %d.", step, self._stop_after)
        return figures(decision), stop

    def _keep(self, gated: GatedStep) -> GatedStep:
        """The trainer's own checkpoints may be of other steps, and `save_total_limit` deletes them."""
        if self._save_best:
            folder = Path(self._trainer.args.output_dir, f"passing-{gated.step}")
            unwrapped(self._trainer.model).save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
            gated = msgspec.structs.replace(gated, checkpoint=str(folder))
        earlier, self.best = self.best, gated
        self._write_state(self._baseline_runs)
        if earlier and earlier.checkpoint not in (None, gated.checkpoint):
            shutil.rmtree(Path(self._trainer.args.output_dir, f"passing-{earlier.step}"), ignore_errors=True)
        self.history = [msgspec.structs.replace(one, checkpoint=None) for one in self.history]
        return gated

    def _open(self) -> Workspace:
        project = self._project.with_options()
        if project.suite:  # A canary needs the baseline's weights, which training has changed.
            project.suite = msgspec.structs.replace(project.suite, canary=None)
        for task in project.tasks:
            if any(example.split == "heldout" for example in task.examples):
                raise UsageError(f"The smoke task {task.name} has held-out examples, which the callback must not run.")
        return project

    def _in_memory(self, step: int) -> LoadedModel:
        return LoadedModel(self._trainer.model, self._tokenizer, name=f"step {step}", settings=self._settings)

    @property
    def _tokenizer(self) -> Any:
        if self._trainer.processing_class is None:
            raise UsageError("The callback needs the tokenizer. Give it to the trainer as `processing_class`.")
        return self._trainer.processing_class

    def _read_state(self) -> _State | None:
        path = Path(self._trainer.args.output_dir, _STATE_FILE)
        try:
            return msgspec.json.decode(path.read_bytes(), type=_State) if path.exists() else None
        except msgspec.DecodeError as error:
            raise UsageError(f"{path} cannot be read: {error}. Delete it, and name a `baseline`.") from None

    def _write_state(self, baseline_runs: list[str]) -> None:
        (folder := Path(self._trainer.args.output_dir)).mkdir(parents=True, exist_ok=True)
        with replacing(folder / _STATE_FILE) as draft:
            draft.write_bytes(msgspec.json.encode(_State(baseline_runs, self.best)))


def _stored(project: Workspace, run_ids: list[str]) -> Model:
    runs = list({run.id: run for run in project.store.headers() if run.id in run_ids}.values())
    if not runs:
        raise UsageError(f"The store in {project.config.store_folder} lacks the baseline's runs. Name a `baseline`.")
    return project.stored_model(runs)


@contextmanager
def _same_random_state() -> Iterator[None]:
    """A dataset, a scorer or a baseline may draw random numbers, which would change the rest of the training."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
