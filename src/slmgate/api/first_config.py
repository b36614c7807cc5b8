"""Drafts a slmgate.yaml for a user's own file of examples."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import yaml

from slmgate.config.policy import Policy
from slmgate.config.spec import ColumnsSpec, Config, TaskSpec
from slmgate.data.columns import EXPECTED_KEYS, LOGGED_KEYS, asking, gold_candidates
from slmgate.data.loading import is_data_file
from slmgate.data.options import option_columns
from slmgate.data.versions import is_labelled
from slmgate.errors import DataError
from slmgate.files.rows import FORMATS, column_name
from slmgate.files.text import format_of
from slmgate.progress import log
from slmgate.records import Example
from slmgate.runs.review import preview, refuse_unclear_gold, review
from slmgate.runs.tasks import Task, build_task, read_data
from slmgate.scorers.confusion import recurring_labels
from slmgate.settings import Place, convert

_MOST_SLICES = 30  # Of one column.
_FEWEST_EXAMPLES = 5  # That a slice has on average.
_LONGEST_NAME = 60


def names_data(path: Path) -> bool:
    """Whether `init` was given a file, if perhaps a misspelt one, and not a folder such as `gate-v1.2`."""
    return is_data_file(path) or (not path.exists() and format_of(path) in FORMATS)


def first_config(data: Path, folder: Path, columns: dict[str, Any], baseline: str | None) -> str:
    """The text of a config with one task. It logs the first example, and raises where a run on the file would.

    Args:
        data: The file of examples.
        folder: The folder that the config will be in.
        columns: The keys of the task's `columns` that the user gave.
        baseline: The source of the model in production, if it is known.
    """
    task = _task(data, columns)
    _require_golds(data, task.examples)
    if "slices" not in columns and (likely := _likely_slices(task.examples)):
        columns = {**columns, "slices": likely}
        task = _task(data, columns)
    first = preview(task)
    assert first  # A plain file has no held-out split.
    is_classification = first.scorers == ["exact"] and _are_labels(task.examples)
    if is_classification:
        task = _task(data, columns, scorers=("label",))
    review(task, show_first=True)
    sizes = Counter(name for example in task.examples for name in example.slices)
    critical = _large_slices(sizes)
    log.info("%s examples. %s", f"{len(task.examples):,}", _slices_sentence(sizes, critical))

    source = _from(folder, baseline) if baseline and Path(baseline).exists() else baseline
    template = files(__package__).joinpath("starter_files", "own.yaml").read_text(encoding="utf-8")
    return Template(template).substitute(
        task=_yaml(task.name),
        data=_yaml(_from(folder, data)),
        columns=_yaml(columns),
        scorers="scorers: [label]" if is_classification else f"# scorers: {_yaml(first.scorers)}  # from the data",
        prod=f"prod: {_yaml({'source': source})}" if source else "# prod: {source: checkpoints/v6}",
        baseline="baseline: prod" if source else "# baseline: prod",
        critical=_yaml(critical),
    )


def _task(data: Path, columns: dict[str, Any], scorers: tuple[str, ...] = ()) -> Task:
    spec = TaskSpec(data=str(data), columns=convert(columns, ColumnsSpec, Place(keys=("columns",))), scorers=scorers)
    return build_task(Config(), None, spec, read_data(str(data.absolute()), Path(), spec.columns), "all", None)


def _require_golds(data: Path, examples: Sequence[Example]) -> None:
    refuse_unclear_gold(str(data), examples)
    if not any(map(is_labelled, examples)):
        first = examples[0]
        others = {**dict(name.partition(":")[::2] for name in first.slices), **first.extra}
        cause = f"{data}: no column is known to hold the right answers. If none does, see `slmgate shadow`."
        raise DataError(asking(cause, {"input": first.input, **others}, "expected", list(others)))


def _likely_slices(examples: Sequence[Example]) -> list[str]:
    """Columns, also nested ones, that sort most examples into a few groups with short names."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for column, value in _names_in(example):
            groups[column][value] += 1
    most = min(_MOST_SLICES, len(examples) // _FEWEST_EXAMPLES)
    return [column for column, sizes in groups.items() if 2 <= len(sizes) <= most and 2 * sizes.total() > len(examples)]


def _names_in(example: Example) -> Iterator[tuple[str, str]]:
    """The short texts of an example, with their columns. Parts of its question or its answer are left out."""
    keys = tuple(example.extra)
    parts = {*EXPECTED_KEYS, *LOGGED_KEYS, "system", "check", "state", "expected_state"}
    parts |= set(map(column_name, [*option_columns(keys), *gold_candidates(keys)]))
    for key, value in example.extra.items():
        nested = {f"{key}.{inner}": text for inner, text in value.items()} if isinstance(value, dict) else {key: value}
        for column, text in nested.items() if column_name(key) not in parts else ():
            if _is_name(text) and text != example.expected and not column.startswith("original_"):
                yield column, text


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_NAME and "\n" not in value


def _are_labels(examples: Sequence[Example]) -> bool:
    """Whether the golds are a few recurring words. Numbers that recur, such as the answers to sums, are not."""
    labels = recurring_labels([example.expected for example in examples])
    return labels is not None and all(re.search(r"[^\W\d]", label) for label in labels)


def _large_slices(sizes: Counter[str]) -> list[str]:
    """A pattern for each column whose slices are all large enough for a verdict."""
    small = {_family(name) for name, size in sizes.items() if size < Policy().min_slice}
    return sorted(set(map(_family, sizes)) - small)


def _family(slice: str) -> str:
    return f"{slice.partition(':')[0]}:*" if ":" in slice else slice


def _slices_sentence(sizes: Counter[str], critical: list[str]) -> str:
    families = Counter(map(_family, sizes))
    listed = (f"{name} ({n}, critical)" if name in critical else f"{name} ({n})" for name, n in families.items())
    return f"Slices: {', '.join(listed)}." if sizes else "No column looks like a slice. `--slice COL` names one."


def _from(folder: Path, path: str | Path) -> str:
    """A path that the user typed, as a config in `folder` must write it."""
    return str(path) if Path(path).is_absolute() else os.path.relpath(path, folder)


def _yaml(value: object) -> str:
    """A value on one line. Inside a list, YAML quotes whatever a key or an item of a list could not hold."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=2**31)[1:-2]
