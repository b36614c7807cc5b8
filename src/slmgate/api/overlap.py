"""Checks training files for evaluation examples."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path

from slmgate.api.datasets import PathLike, typed_dataset
from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.config.spec import Config
from slmgate.data.loading import load_dataset
from slmgate.data.overlap import NGRAM, find_overlap
from slmgate.data.registry import Registry
from slmgate.data.training import check_cleanable, training_files, write_cleaned
from slmgate.errors import UsageError
from slmgate.records import Dataset
from slmgate.results.datasets import CheckedSet, Cleaned, OverlapReport
from slmgate.runs.tasks import read_data
from slmgate.runs.workers.client import cluster_executor


@verb
def overlap(
    *training: PathLike,
    against: Sequence[PathLike] = (),
    ngram: int = NGRAM,
    clean: PathLike | None = None,
    show_heldout: bool = False,
    executor: Executor | None = None,
    cluster: str | None = None,
    config: PathLike | None = None,
) -> OverlapReport:
    """Finds evaluation examples in training files.

    Args:
        training: The training files, or folders of them.
        against: Datasets, tasks or files. The default is every evaluation set of the project.
        ngram: The number of words in a row that make a match.
        clean: A file for a copy of the one training file, without the rows that match.
        show_heldout: Whether the result may quote held-out examples.
        executor: An executor that runs the search. The default is a pool on this machine's cores.
        cluster: The address of a Dask scheduler whose workers run the search.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> report = slmgate.overlap("train.jsonl", against=["data.jsonl"])
        >>> report.passed, [match.id for match in report.flagged]
        (False, ['e3'])
    """
    files = training_files(map(Path, training))
    if not files or (clean and len(files) > 1):
        raise UsageError("--clean takes exactly one training file." if files else "Name a training file.")
    if clean:
        check_cleanable(files[0], Path(clean))
        load_config(config).refuse_overwriting(clean, *against)
    datasets = _evaluation_sets(load_config(config), against)
    dropped: set[int] = set()
    with cluster_executor(cluster) if cluster else nullcontext(executor) as searcher:
        flagged = find_overlap(
            files,
            datasets,
            ngram=ngram,
            executor=searcher,
            matched_rows=dropped if clean else None,
        )
    if clean:
        write_cleaned(files[0], Path(clean), dropped)
    counts = Counter(match.dataset for match in flagged)
    return OverlapReport(
        ngram=ngram,
        training=list(map(str, files)),
        datasets=[
            CheckedSet(dataset=d.versioned_name, n=len(d.examples), flagged=counts[d.versioned_name]) for d in datasets
        ],
        flagged=flagged,
        cleaned=Cleaned(file=str(clean), removed=len(dropped)) if clean else None,
    )


def _evaluation_sets(config: Config, against: Sequence[PathLike]) -> list[Dataset]:
    def read(name: str) -> Dataset:
        if task := config.tasks.get(name):
            return read_data(task.data, config.root, task.columns)
        return typed_dataset(name, config.root)

    if against:
        found = [read(str(name)) for name in against]
    else:
        found = [*map(read, config.tasks), *(load_dataset(name, config.root) for name in Registry(config.root).names())]
    if not found:
        raise UsageError("There is no task and no released dataset to check. Name a file with --against.")
    distinct: dict[str, Dataset] = {}
    for dataset in {dataset.sha256: dataset for dataset in found}.values():
        # Two files can share a name, as a/test.csv and b/test.csv do.
        name = f"{dataset.name} ({dataset.sha256[:8]})" if dataset.versioned_name in distinct else dataset.name
        renamed = Dataset(name, dataset.version, dataset.sha256, dataset.examples)
        distinct[renamed.versioned_name] = renamed
    return list(distinct.values())
