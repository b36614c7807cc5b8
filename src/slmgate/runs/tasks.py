"""Turns WORK (a suite, a task or a file) into tasks with their examples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.config.loading import policy_for
from slmgate.config.policy import Policy
from slmgate.config.spec import ColumnsSpec, Config, SuiteSpec, TaskSpec
from slmgate.config.values import scorer_specs
from slmgate.data.columns import Columns
from slmgate.data.images import IMAGE_KEYS
from slmgate.data.loading import is_data_file, load_dataset, ready_task
from slmgate.data.presentation import present
from slmgate.data.selection import select
from slmgate.data.values import dataset_of
from slmgate.data.variants import with_variants
from slmgate.errors import ConfigError, DataError, UsageError
from slmgate.files.rows import Reading, column_name
from slmgate.files.text import read_text
from slmgate.records import Dataset, Example, Split
from slmgate.runs.episodes.script import whole_conversations
from slmgate.runs.options import RunOptions
from slmgate.scorers.loading import type_of
from slmgate.settings import Place, convert, suggest


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    spec: TaskSpec
    place: Place
    dataset: Dataset
    examples: list[Example]
    split: Split
    limit: int | None
    schema: dict[str, Any] | None
    policy: Policy
    own_prompt: bool = True


def find_suite(config: Config, options: RunOptions) -> SuiteSpec | None:
    if (name := options.get("suite")) is None:
        return None
    if options.get("task") or options.get("data"):
        raise UsageError("--suite cannot be used with --task or --data.")
    if name not in config.suites:
        raise UsageError(f"Unknown suite {name!r}. {suggest(name, config.suites)}")
    return config.suites[name]


def prepare_tasks(config: Config, options: RunOptions) -> list[Task]:
    """Smoke tasks come first. With no WORK named, every task in the config."""
    _check_overrides(config)
    suite = find_suite(config, options)
    split = options.get("split") or (suite.split if suite else "dev")
    limit = options.get("limit") or (suite.limit if suite else None)
    tasks = []
    for name, spec in _specs(config, suite, options):
        spec = with_options(spec, options)
        tasks.append(_prepare(config, name, spec, *(("all", None) if spec.smoke else (split, limit))))
    return sorted(tasks, key=lambda task: not task.spec.smoke)


def with_options(spec: TaskSpec, options: RunOptions) -> TaskSpec:
    """The task with the scorer and the token limit that the options give it."""
    if scorer := options.get("scorer"):
        spec = replace(spec, scorers=scorer_specs(scorer, Place(keys=("scorer",))))
    if max_tokens := options.get("max_tokens"):
        spec = replace(spec, decoding=replace(spec.decoding, max_tokens=max_tokens))
    return spec


def _specs(config: Config, suite: SuiteSpec | None, options: RunOptions) -> list[tuple[str | None, TaskSpec]]:
    task, data = (str(options.get(key)) if options.get(key) is not None else None for key in ("task", "data"))
    if data is not None:
        locator = str(Path(data).absolute() if is_data_file(Path(data)) else data)
        if task is not None:
            return [(task, replace(_named(config, task, Place()), data=locator))]
        return [(None, convert({**(ready_task(locator, config.root) or {}), "data": locator}, TaskSpec, Place()))]
    place = config.place / "suites" / str(options.get("suite")) / "tasks" if suite else Place()
    names = suite.tasks if suite else config.tasks if task is None else [task]
    if not names:
        raise ConfigError(f"{place}: no task to run. Choose one with --suite, --task or --data.")
    return [(name, _named(config, name, place)) for name in dict.fromkeys(names)]


def _named(config: Config, name: str, place: Place) -> TaskSpec:
    if name in config.tasks:
        return config.tasks[name]
    if ready := ready_task(name, config.root):
        return convert({"data": name, **ready}, TaskSpec, place)
    raise ConfigError(f"{place}: unknown task {name!r}. {suggest(name, [*config.tasks, 'smoke'])}")


def _check_overrides(config: Config) -> None:
    for model, spec in config.models.items():
        for task in spec.tasks:
            _named(config, task, config.place / "models" / model / "tasks" / task)


def read_data(locator: str, root: Path, given: ColumnsSpec) -> Dataset:
    """A dataset or a file, read as a task's `columns` say."""
    separator = "\t" if given.separator == "tab" else given.separator
    reading = Reading(
        encoding=given.encoding, separator=separator, sheet=given.sheet, columns=given.header, rows=given.rows
    )
    return load_dataset(locator, root, _columns(given), reading)


def _columns(given: ColumnsSpec) -> Columns:
    images = not any(column_name(name) in IMAGE_KEYS for name in given.ignore)
    return Columns(id=given.id, input=given.input, expected=given.expected, slices=given.slices, images=images)


def with_shape(spec: TaskSpec, dataset: Dataset) -> tuple[TaskSpec, Dataset]:
    """The task with the prompt, scorer and cluster that its data brings, and the data as it is graded."""
    shown = present(dataset, keeps_its_golds(spec), [type_of(scorer) for scorer in spec.scorers])
    scorers = spec.scorers or ((shown.scorer,) if shown.scorer else ())
    cluster = spec.cluster or shown.cluster
    # The usual prompt asks for a letter, which does not fit a model that is scored on the options' texts.
    usual = "{{ full_input }}" if spec.choosing and spec.choosing.among == "options" else shown.prompt
    prompt = usual if spec.prompt is None else spec.prompt
    return replace(spec, prompt=prompt, scorers=scorers, cluster=cluster), shown.dataset


def keeps_its_golds(spec: TaskSpec) -> bool:
    """A task's own prompt may ask for a gold in any form. Options that are chosen by likelihood always have letters."""
    return spec.prompt is not None and not (spec.choosing and spec.choosing.uses_options)


def _prepare(config: Config, name: str | None, spec: TaskSpec, split: Split, limit: int | None) -> Task:
    if spec.data in config.values:
        dataset = dataset_of(config.values[spec.data], spec.data.strip("<>"), _columns(spec.columns))
    else:
        dataset = read_data(spec.data, config.root, spec.columns)
    return build_task(config, name, spec, dataset, split, limit)


def build_task(
    config: Config, name: str | None, spec: TaskSpec, dataset: Dataset, split: Split, limit: int | None
) -> Task:
    """A task on examples that are already read. Without a `name`, it takes the dataset's."""
    own_prompt = keeps_its_golds(spec)
    spec, dataset = with_shape(spec, dataset)
    if spec.episode:
        dataset = replace(dataset, examples=whole_conversations(dataset.examples))
    name = name or dataset.name
    place = config.place / "tasks" / name
    examples = select(dataset, split, limit)
    if not examples:
        raise DataError(f"{dataset.versioned_name} has no examples in the split {split!r}.")
    return Task(
        name=name,
        spec=spec,
        place=place,
        dataset=dataset,
        examples=with_variants(examples, spec.variants, spec.variant_seed),
        split=split,
        limit=limit,
        schema=_read_schema(place.path(spec.schema)) if spec.schema else None,
        policy=policy_for(config, name, spec),
        own_prompt=own_prompt,
    )


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_text(path), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"{path}: not a JSON Schema: {error}.") from None
