"""Several models on a cluster at once, each on its share of the workers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

from slmgate.progress import track
from slmgate.runs.cluster import Cluster, Job
from slmgate.runs.cluster_backend import OnCluster
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task


def generate_together(cluster: Cluster, models: Sequence[Model], tasks: Sequence[Task]) -> None:
    """Generates and stores the models' missing outputs, in the same batches as each model would use alone."""
    lines: dict[str, list[Job]] = defaultdict(list)
    owners: dict[Job, tuple[Model, list[str]]] = {}
    total = 0
    for model in models:
        if isinstance(backend := model.backend, OnCluster):
            for task in tasks:
                missing = model.unanswered(model.requests(task, task.examples))
                keys = list(missing)
                total += len(keys)
                for job, places in backend.jobs(list(missing.values())):
                    lines[backend.line].append(job)
                    owners[job] = model, [keys[place] for place in places]

    def kept() -> Iterator[None]:
        with closing(cluster.spread(lines)) as finished:
            for job, answers in finished:
                model, keys = owners[job]
                for index, answer in answers:
                    model.keep_ahead(keys[index], answer)
                    yield None

    if total:
        for _ in track(kept(), "On the cluster", total):
            pass
