"""What a trace runs and compares with: the user's inputs, and the fine-tune as it was prompted in training."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from slmgate.backends.checkpoint import Checkpoint, locate
from slmgate.backends.likelihoods import gives_likelihoods, likelihoods_of
from slmgate.checks.trace.frames import message
from slmgate.checks.trace.inspection import FineTune, files_of, frame_of, has_system
from slmgate.checks.trace.packaging import packaging_of
from slmgate.checks.trace.training import as_rows, read_training
from slmgate.data.loading import SMOKE, is_data_file
from slmgate.data.versions import is_labelled
from slmgate.errors import DataError, MissingExtraError, UsageError
from slmgate.gating.scope import training_data_of
from slmgate.records import Continuation, Example, Request, as_text
from slmgate.runs.doctor import probe_requests
from slmgate.runs.model import Model
from slmgate.runs.sources import takes_option
from slmgate.runs.tasks import Task, build_task, prepare_tasks
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place

Inputs = Literal["training", "own", "built-in"]

MOST_EXAMPLES = 500
_ROWS_THAT_SHOW_THE_FORM = 8


def with_base(project: Workspace, source: Model, base: str | Path | None) -> tuple[Model, Path | None]:
    """An adapter on the `base` that the user named. Or a full fine-tune, and that base's folder."""
    folder = None if base is None else locate(str(base), Place()).absolute()
    if not os.path.isfile(source.place.path(source.spec.source) / "adapter_config.json"):  # noqa: PTH113  It may be no path.
        return source, folder
    source = _with_options(project, source, base=str(folder)) if folder else source
    try:
        files_of(source)
    except UsageError as error:
        raise DataError(f"The base of {source.name} was not found. Name it with --base. {error}") from None
    return source, None


def _with_options(project: Workspace, model: Model, **options: Any) -> Model:
    spec = msgspec.structs.replace(model.spec, options=model.spec.options | options)
    return project.open_model(model.name, spec, model.place)


def data_file(project: Workspace) -> Path | None:
    """The file that --data names, unless a task says how to read it."""
    data = project.options.get("data")
    path = Path(data) if isinstance(data, str | Path) and not project.options.get("task") else None
    return path if path and is_data_file(path) else None


def find_fine_tune(
    project: Workspace, source: Model, base: Path | None, training: str | Path | None
) -> FineTune | None:
    """The first stage with its training file, which is --data unless another is named. None without its files."""
    if (files := files_of(source)) is None:
        return None
    tuned = FineTune(source, files, packaging_of(files), base)
    listed = (
        path for path in training_data_of(project.config, source.name, source.spec, source.place) if is_data_file(path)
    )
    if training is None and (path := next(listed, None)):
        with suppress(UsageError):  # What is listed for the search of overlaps may be any text.
            return replace(tuned, training=read_training(path, tuned.packaging, tuned.frame))
    if path := Path(training) if training else data_file(project):
        return replace(tuned, training=read_training(path, tuned.packaging, tuned.frame))
    return tuned


def inputs_of(project: Workspace, tuned: FineTune | None) -> Inputs:
    if all(task.spec.smoke for task in project.tasks):
        return "built-in"
    path, training = data_file(project), tuned.training if tuned else None
    has_answers = training and any(example.expected is not None for example in training.examples)
    return "training" if path and training and has_answers and path.samefile(training.path) else "own"


def tasks_for(project: Workspace, tuned: FineTune | None) -> list[Task]:
    """The work that was named, or else the built-in prompts. A bare file gets limits that suit its answers."""
    options, config, path = project.options, project.config, data_file(project)
    if not (config.tasks or any(options.get(key) for key in ("suite", "task", "data"))):
        return prepare_tasks(config, options | {"task": SMOKE})
    if path is None:
        return prepare_tasks(config, options)
    training, limit = tuned.training if tuned else None, options.get("limit") or MOST_EXAMPLES
    if training and training.is_rendered and path.samefile(training.path):
        rows = project.with_options(data=None, task={"name": path.stem, "data": as_rows(training.examples)})
        config, options = rows.config, rows.options
    [task] = prepare_tasks(config, options)
    labelled = [*filter(is_labelled, task.dataset.examples)]
    dataset, decoding = task.dataset, task.spec.decoding
    if len(labelled) >= min(task.policy.min_slice, len(dataset.examples)):
        dataset = msgspec.structs.replace(dataset, examples=labelled)
    elif not task.spec.scorers:
        dataset = msgspec.structs.replace(dataset, examples=[*map(_without_gold, dataset.examples)])
    if not options.get("max_tokens") and (golds := [one.expected for one in labelled if one.expected is not None]):
        # A broken model writes on until the limit. No token is shorter than a byte.
        longest = max(len(as_text(gold).encode()) for gold in golds)
        thinks = tuned is not None and "<think>" in (tuned.template or "")
        decoding = decoding if thinks else msgspec.structs.replace(decoding, max_tokens=min(longest + 32, 512))
    if tuned and tuned.end is not None and not tuned.packaging.stops_at(tuned.end):
        decoding = msgspec.structs.replace(decoding, stop=(tuned.packaging.name(tuned.end),))
    task = build_task(
        config, task.name, msgspec.structs.replace(task.spec, decoding=decoding), dataset, task.split, limit
    )
    return [task]


def _without_gold(example: Example) -> Example:
    return msgspec.structs.replace(example, expected=None)


def with_form_settled(tuned: FineTune, artifact: Model, *, may_run: bool) -> tuple[FineTune, list[str]]:
    """Alpaca rows may have been trained in Alpaca's own form or through the chat template. The fine-tune knows which.

    It returns the fine-tune with the right reading of its training file, and a note if that is a guess.
    """
    if not (training := tuned.training) or not training.alternative:
        return tuned, []
    alpaca = replace(tuned, training=training.alternative)
    if may_run and gives_likelihoods(tuned.model.backend):
        with suppress(MissingExtraError), closing(tuned.model):
            return alpaca if _prefers(tuned, alpaca) else tuned, []
    files = files_of(artifact)
    frame = frame_of(packaging_of(files)) if files else None
    note = (
        "The rows do not say whether training used Alpaca's prompt or the chat template. Running the fine-tune would."
    )
    return alpaca if frame and "### Response:" in frame.closing else tuned, [note]


def _prefers(usual: FineTune, other: FineTune) -> bool:
    """Whether the golds are clearly likelier after the `other` reading's prompts."""

    def request(tuned: FineTune, row: Example) -> Request:
        turns = [message("user", row.input)] if isinstance(row.input, str) else row.input
        prompt = tuned.packaging.before_bos(tuned.render(Request(turns)))
        # A prompt's last spaces count as a part of the gold. Their own likelihood is asked for, to take it out again.
        texts = [row.expected, ""] if prompt[-1:].isspace() else [row.expected]
        return Request([], continuations=tuple(Continuation([], prompt, text) for text in texts), task="training")

    def surprise(tuned: FineTune) -> float:
        rows = [one for one in tuned.training.examples if isinstance(one.expected, str)] if tuned.training else []
        answers = usual.model.generate([request(tuned, row) for row in rows[:_ROWS_THAT_SHOW_THE_FORM]], quiet=True)
        found = [likelihoods_of(answer).log_likelihoods for answer in answers if not answer.failed]
        return sum(sum(spaces) - gold for gold, *spaces in found) / max(len(found), 1)

    return usual.frame is None or surprise(other) < 0.8 * surprise(usual)


def with_probes(tuned: FineTune, artifact: Model, tasks: list[Task]) -> FineTune:
    """The requests are the artifact's own, since the config may give it other prompts than the fine-tune."""
    own = [task for task in tasks if not task.spec.smoke]
    return replace(tuned, probes=[request for request in probe_requests(artifact, own) if request.messages])


def as_trained(project: Workspace, tuned: FineTune) -> Model:
    """The fine-tune with training's prompt, where its own template and the requests would give another."""
    model = tuned.model
    differs = tuned.has_own_frame or (tuned.system and not all(map(has_system, tuned.probes)))
    can_change = isinstance(tuned.files, Checkpoint) or takes_option(model.spec, model.place, "chat_template")
    if differs and can_change and "chat_template" not in model.spec.options and not model.traits.served:
        return _with_options(project, model, chat_template=tuned.template)
    return model
