"""Checks a trainer's training set for evaluation examples."""

import dataclasses
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.checks.contamination import Overlap, training_overlap
from slmgate.config.values import is_written
from slmgate.data.values import records
from slmgate.errors import DataError, UsageError
from slmgate.progress import log
from slmgate.runs.tasks import Task

_ROWS = "the training set"


def check_training_set(training: Any, tokenizer: Any, tasks: Sequence[Task]) -> None:
    """Raises if the training set holds more of the tasks' examples than `max_overlap` allows, and warns of fewer.

    Args:
        training: Files, or rows that hold text or `input_ids`.
        tokenizer: Decodes `input_ids`.
        tasks: The tasks. Only the examples that they run are searched for.
    """
    tasks = [dataclasses.replace(task, dataset=replace(task.dataset, examples=task.examples)) for task in tasks]
    files = [training] if is_written(training) else training
    if isinstance(files, list | tuple) and files and all(map(is_written, files)) and Path(files[0]).exists():
        found = list(training_overlap([Path(file) for file in files], tasks))
    else:
        found = _overlap_of_rows(training, tokenizer, tasks)
    for overlap in (one for one in found if one.matches):
        message = overlap.message.replace(f"{_ROWS}, line", f"{_ROWS}, row")
        if overlap.is_too_large:
            raise DataError(f"{message} Remove them from the training set, or raise the policy's max_overlap.")
        log.warning("%s", message)


def _overlap_of_rows(training: Any, tokenizer: Any, tasks: Sequence[Task]) -> list[Overlap]:
    if not hasattr(training, "__len__"):
        raise UsageError(
            "The training set is a stream, so reading it for overlap would use it up. Give the callback the files or "
            "rows that it comes from as `training_data`, or switch the check off with `training_data=()`."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "training.jsonl")
        with path.open("wb") as file:
            file.writelines(msgspec.json.encode(list(_texts(row, tokenizer))) + b"\n" for row in _rows(training))
        try:
            found = list(training_overlap([path], tasks))
        except DataError as error:
            raise DataError(str(error).replace(str(path), "The training set")) from None
    return [one._replace(matches=[replace(match, file=_ROWS) for match in one.matches]) for one in found]


def _rows(training: Any) -> Iterator[Any]:
    """A torch dataset need not say where it ends, other than by its length."""
    return islice(records(training, "The training set"), len(training))


def _texts(value: Any, tokenizer: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if key.endswith("input_ids"):
                yield from _decoded(inner, tokenizer)
            else:
                yield from _texts(inner, tokenizer)
    elif isinstance(value, list | tuple) and not (value and isinstance(value[0], int)):
        for inner in value:
            yield from _texts(inner, tokenizer)


def _decoded(tokens: Any, tokenizer: Any) -> Iterator[str]:
    """A short question counts only where it fills a field. So the text is cut at the template's tokens and lines."""
    marks = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
    for part in re.split("|".join(marks) or "$^", tokenizer.decode(tokens)):
        yield part
        if "\n" in part:
            yield from part.splitlines()
