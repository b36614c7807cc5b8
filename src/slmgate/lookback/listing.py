"""`runs` and `sql`: what the store holds."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.config.policy import matches
from slmgate.errors import UsageError
from slmgate.records import Run
from slmgate.results.history import ListedRun, QueryResult, RunList
from slmgate.store import views
from slmgate.store.store import Store


@verb
def list_runs(
    *,
    model: str | None = None,
    task: str | None = None,
    dataset: str | None = None,
    since: str | None = None,
    last: int | None = None,
    config: str | Path | None = None,
) -> RunList:
    """Lists the stored runs, oldest first. In a name, `*` matches any text.

    Args:
        model: Only the runs of models with this name.
        task: Only the runs of this task.
        dataset: Only the runs on this dataset.
        since: Only the runs from this date or time on, in ISO 8601.
        last: Keep only this many of the newest.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.run("prod", "next")
        >>> [run.model for run in slmgate.list_runs(last=1).runs]
        ['next']
    """
    with Store(load_config(config).store_folder) as store:
        runs = matching_runs(store, model=model, task=task, dataset=dataset, since=since)
        return listed(store, runs[-last:] if last else runs)


@verb
def sql(query: str, *, show_heldout: bool = False, config: str | Path | None = None) -> QueryResult:
    """Answers one read-only query over the store's views.

    Args:
        query: The query, in SQLite's dialect.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.run("next")
        >>> slmgate.sql("SELECT count(*) AS n FROM runs").rows
        [{'n': 1}]
    """
    with Store(load_config(config).store_folder) as store:
        columns, rows = views.query(store, query, show_heldout=show_heldout)
    return QueryResult(columns=columns, rows=[dict(zip(columns, row, strict=True)) for row in rows])


def matching_runs(
    store: Store, *, model: str | None, task: str | None, dataset: str | None = None, since: str | None
) -> list[Run]:
    """Headers only. A dataset's name matches all its versions."""
    start = _moment(since) if since else None
    return [
        run
        for run in store.headers()
        if matches(run.model, model or "*")
        and matches(run.task, task or "*")
        and (matches(run.dataset, dataset or "*") or matches(run.dataset, f"{dataset}@*"))
        and (start is None or _moment(run.time) >= start)
    ]


def listed(store: Store, runs: Sequence[Run]) -> RunList:
    def entry(run: Run) -> ListedRun:
        n, errors, score = views.totals(store, run.id)
        names = {"id": run.id, "model": run.model, "task": run.task, "dataset": run.dataset, "time": run.time}
        return ListedRun(**names, n=n, errors=errors, score=score, manifest=run.manifest)

    return RunList(runs=list(map(entry, runs)))


def _moment(written: str) -> datetime:
    try:
        moment = datetime.fromisoformat(written)
    except ValueError:
        raise UsageError(f"--since: {written!r} is not a date such as 2026-03-31 or 2026-03-31T14:00.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
