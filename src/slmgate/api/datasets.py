"""Publishes and inspects datasets."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.data.examples import Columns
from slmgate.data.images import refuse_unread_images
from slmgate.data.loading import examples_in, is_data_file, load_dataset, load_examples, load_traffic, ready_task
from slmgate.data.public import PUBLIC_SETS, draw_public
from slmgate.data.registry import Registry
from slmgate.data.sheets import labelled_rows, write_sheet
from slmgate.data.traffic import TrafficSample, sheet_row
from slmgate.data.versions import Draft, compare, is_labelled
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import Reading, column_name
from slmgate.records import OVERALL, Dataset
from slmgate.results.datasets import (
    Catalog,
    Checked,
    Diff,
    DrawnSample,
    Published,
    SliceSize,
    Summary,
    Verification,
    Version,
)
from slmgate.runs.review import refuse_unclear_gold, review_dataset
from slmgate.settings import suggest

PathLike = str | Path

# By default a gate gives no verdict below the first size. Below the second, it detects only large drops.
SIZE_MARKS = (50, 300)


def open_registry(config: PathLike | None) -> Registry:
    return Registry(load_config(config).root)


def typed_dataset(reference: PathLike, root: Path) -> Dataset:
    """A path on the command line is relative to the current folder, not to the config's."""
    return load_dataset(str(Path(reference).absolute() if is_data_file(Path(reference)) else reference), root)


@verb
def data_add(
    file: PathLike,
    *,
    name: str,
    columns: Columns | None = None,
    reading: Reading | None = None,
    heldout: float | None = None,
    length_buckets: Sequence[int] | None = None,
    append: bool = False,
    group: str | None = None,
    config: PathLike | None = None,
) -> Published:
    """Publishes a file's examples as the next version of a dataset.

    Args:
        file: A file of examples, or a folder that `save_to_disk` wrote.
        name: The dataset's name.
        columns: Where the file keeps the id, input, gold and slices, if not under the usual names.
        reading: The encoding, separator, sheet or header, where the file does not say them.
        heldout: The share of new examples to hold out. By default it is the last version's, or 0.2.
        length_buckets: Numbers of characters at which to cut slices by input length. Later versions keep them.
        append: Whether to keep the latest version's examples too.
        group: A column or dotted path. Examples with the same value get the same split. Later versions keep it.
        config: The config file, beside which the datasets are kept.

    Example:
        >>> slmgate.data_add("data.jsonl", name="words", heldout=0.2).version
        1
    """
    if heldout is not None and not 0 <= heldout <= 1:
        raise UsageError(f"The held-out share is a fraction from 0 to 1, such as 0.2, not {heldout}.")
    if length_buckets and min(length_buckets) < 1:
        raise UsageError("The edges of length buckets are numbers of characters, and must be at least 1.")
    settings = load_config(config)
    draft = Draft(Registry(settings.root), name)
    path, reading = Path(file), reading or Reading()
    columns, rows = columns or Columns(), labelled_rows(path, settings.root, "expected", reading)
    examples = examples_in(path, rows, columns) if rows else load_examples(path, columns, reading)
    refuse_unclear_gold(str(file), examples)
    if append:
        merged = {example.id: example for example in draft.previous.examples}
        for example in examples:
            old = merged.setdefault(example.id, example)
            if (old.input, old.expected) != (example.input, example.expected):
                fix = "Give it a new id, or correct its label with `slmgate data relabel`."
                raise DataError(
                    f"{file}: {draft.previous.versioned_name} already has another example {example.id!r}. {fix}"
                )
        examples = list(merged.values())
    edges = None if length_buckets is None else tuple(sorted(set(length_buckets)))
    origin = {"command": "add", "file": path.name}
    published = draft.publish(examples, origin, heldout=heldout, length_buckets=edges, group=group)
    return replace(published, preview=review_dataset(settings, draft.registry.load(name, published.version or 1)))


@verb
def data_fetch(
    public_set: str,
    *,
    n: int = 500,
    seed: int = 0,
    copy: PathLike | None = None,
    name: str | None = None,
    revision: str | None = None,
    config: PathLike | None = None,
) -> Published:
    """Publishes a seeded sample of a public test set as a dataset.

    Args:
        public_set: The set's name, such as `gsm8k`.
        n: The number of examples.
        seed: The seed of the sample.
        copy: A local copy of the set, to read in place of the Hub's.
        name: The dataset's name. The default is the set's.
        revision: The revision on the Hub.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.data_fetch("gsm8k", n=2, copy="gsm8k-test.jsonl").name
        'gsm8k'
    """
    if public_set not in PUBLIC_SETS:
        raise UsageError(f"Unknown public set {public_set!r}. {suggest(public_set, PUBLIC_SETS)}")
    if copy and revision:
        raise UsageError("--revision names a commit on the Hub, so it cannot be used with --from.")
    draft = Draft(open_registry(config), name or public_set)
    examples, origin = draw_public(public_set, n, seed, Path(copy) if copy else None, revision)
    return draft.publish(examples, origin, heldout=0.0, task=PUBLIC_SETS[public_set].task)


@verb
def data_sample(
    log: PathLike,
    *,
    output: PathLike,
    per_slice: int = 50,
    seed: int = 0,
    exclude: Sequence[PathLike] = (),
    columns: Columns | None = None,
    reading: Reading | None = None,
    config: PathLike | None = None,
) -> DrawnSample:
    """Draws distinct inputs from a traffic log, and writes them as a sheet to label.

    Args:
        log: The traffic log.
        output: The sheet to write.
        per_slice: The number of inputs to draw for each slice.
        seed: The seed of the sample.
        exclude: Datasets or files whose inputs are not to be drawn.
        columns: Where the file keeps the id, input, gold and slices, if not under the usual names.
        reading: The encoding, separator, sheet or header, where the file does not say them.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.data_sample("data.jsonl", output="to-label.csv", per_slice=5).slices
        {'lang:de': 5, 'lang:en': 5}
    """
    if Path(output).exists():
        raise UsageError(f"{output} exists, and may hold labels. Delete it, or name another file.")
    if per_slice < 1:
        raise UsageError("A sample needs at least 1 example for each slice.")
    root = (settings := load_config(config)).root
    known = [example for reference in exclude for example in typed_dataset(reference, root).examples]
    sample = TrafficSample(per_slice, seed)
    examples = sample.take(load_traffic(Path(log), columns or Columns(), reading or Reading()), known)
    if not examples:
        raise DataError(f"{log} holds no {'new ' if sample.excluded else ''}input. Name its column with --input.")
    ignored = {column_name(name) for task in settings.tasks.values() for name in task.columns.ignore}
    refuse_unread_images(str(log), examples, ignored)
    write_sheet(Path(output), [sheet_row(example, Path(output)) for example in examples], root, "expected")
    slices = Counter(name for example in examples for name in example.slices)
    return DrawnSample(
        path=str(output),
        n=len(examples),
        read=sample.read,
        duplicates=sample.duplicates,
        excluded=sample.excluded,
        slices=dict(sorted(slices.items())),
    )


@verb
def data_list(*, config: PathLike | None = None) -> Catalog:
    """Lists every released version of every dataset, as it was recorded. `data_verify` checks the content.

    Args:
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.data_add("data.jsonl", name="words", heldout=0)
        >>> [(one.name, one.version) for one in slmgate.data_list().datasets]
        [('words', 1)]
    """
    registry = open_registry(config)
    metas = [(name, v, registry.meta(name, v)) for name in registry.names() for v in registry.versions(name)]
    return Catalog(
        datasets=[Version(name=name, version=v, sha256=m.sha256, n=m.n, origin=m.origin) for name, v, m in metas]
    )


@verb
def data_show(reference: PathLike, *, config: PathLike | None = None) -> Summary:
    """Gives the size of each slice of a dataset or a file.

    Args:
        reference: A dataset, such as `tickets` or `tickets@3`, or a file.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> "lang:de" in [one.slice for one in slmgate.data_show("data.jsonl").slices]
        True
    """
    root = load_config(config).root
    dataset = typed_dataset(reference, root)
    sizes = Counter((name, example.split) for example in dataset.examples for name in (OVERALL, *example.slices))
    names = sorted({name for name, _ in sizes}, key=lambda name: (name != OVERALL, name))
    registry = Registry(root)
    released = registry.find(dataset.versioned_name) if dataset.version else None
    return Summary(
        name=dataset.name,
        version=dataset.version,
        sha256=dataset.sha256,
        n=len(dataset.examples),
        origin=registry.meta(*released).origin if released else {},
        unlabelled=sum(not is_labelled(example) for example in dataset.examples),
        slices=[_slice_size(name, sizes[name, "dev"], sizes[name, "heldout"]) for name in names],
        task=ready_task(str(reference), root),
    )


def _slice_size(name: str, dev: int, heldout: int) -> SliceSize:
    under, dev_under = (next((mark for mark in SIZE_MARKS if n < mark), None) for n in (dev + heldout, dev))
    return SliceSize(slice=name, n=dev + heldout, dev=dev, heldout=heldout, under=under, dev_under=dev_under)


@verb
def data_diff(
    before: PathLike, after: PathLike | None = None, *, show_heldout: bool = False, config: PathLike | None = None
) -> Diff:
    """Reports what changed from one dataset or file to another.

    Args:
        before: A dataset or a file. If it is the only one, it is compared with the version before it.
        after: The dataset or file to compare it with.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> slmgate.data_diff("data.jsonl", "train.jsonl").removed[:2]
        ['e0', 'e1']
    """
    root = load_config(config).root
    if after is None:
        name, version = Registry(root).resolve(str(before))
        if version == 1:
            raise UsageError(f"{name}@1 has no version before it. Name two datasets or files.")
        before, after = f"{name}@{version - 1}", f"{name}@{version}"
    return compare(typed_dataset(before, root), typed_dataset(after, root))


@verb
def data_verify(*references: str, config: PathLike | None = None) -> Verification:
    """Checks released datasets against their hashes.

    Args:
        references: The datasets or versions to check. The default is all of them.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.data_add("data.jsonl", name="words", heldout=0)
        >>> slmgate.data_verify("words").passed
        True
    """
    registry = open_registry(config)
    checked = []
    for reference in references or registry.names():
        name, named = registry.resolve(reference)
        for version in [named] if "@" in reference else registry.versions(name):
            try:
                registry.load(name, version)
                checked.append(Checked(name=name, version=version, problem=None))
            except DataError as error:
                checked.append(Checked(name=name, version=version, problem=str(error)))
    return Verification(ok=not any(entry.problem for entry in checked), datasets=checked)
