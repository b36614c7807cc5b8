"""What the store holds: `runs`, `sql`, `export`, `pack` and `unpack`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.config.policy import matches
from slmgate.errors import UsageError
from slmgate.files.exports import flattened
from slmgate.files.tables import write_table
from slmgate.heldout import is_hidden
from slmgate.progress import log
from slmgate.records import Generation, Outcome, Run
from slmgate.results.history import ListedRun, QueryResult, RunList
from slmgate.runs import packs
from slmgate.runs.episodes.transcripts import steps_of
from slmgate.runs.workspace import PACK_SUFFIX
from slmgate.scorers.base import Answer
from slmgate.scorers.text import answer_of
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
        columns, rows = views.query(store, query)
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


_TEXTS = ("input", "expected", "output", "tool_calls", "repeats", "steps", "reason", "error")


@verb
def export(
    run: str, *, output: str | Path | None = None, show_heldout: bool = False, config: str | Path | None = None
) -> list[dict[str, Any]]:
    """Gives a stored run as rows, one for each example.

    A held-out example keeps its row and scores, so that a comparison stays whole, but its texts are withheld.

    Args:
        run: The run's id.
        output: A file to write the rows to. Its suffix chooses the format.
        show_heldout: Whether the result may quote held-out examples.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> run_id = slmgate.run("next").runs[0].id
        >>> len(slmgate.export(run_id, output="run.csv"))
        200
    """
    with Store(load_config(config).store_folder) as store:
        outcomes = store.load_run(run).outcomes
    rows = [_row(outcome, withheld=is_hidden(outcome.example)) for outcome in outcomes]
    if withheld := sum("withheld" in row for row in rows):
        log.warning(
            "%d of %d rows are held out, and have scores but no text. --show-heldout adds it.", withheld, len(rows)
        )
    if output is not None:
        load_config(config).refuse_overwriting(output)
        write_table(output, rows if Path(output).suffix.lower() == ".jsonl" else map(flattened, rows))
    return rows


def _row(outcome: Outcome, withheld: bool) -> dict[str, Any]:
    example, steps = outcome.example, steps_of(outcome)
    first, *later = outcome.generations[-1:] if steps else outcome.generations
    row = {
        "id": example.id,
        "slices": list(example.slices),
        "input": example.input,
        "expected": example.expected,
        **_answer(first),
        "scores": outcome.scores,
        "split": example.split,
        "reason": outcome.reason,
        "error": outcome.error,
    }
    if steps:
        row["steps"] = msgspec.to_builtins(steps)
    if later:
        row["repeats"] = [_answer(generation) for generation in later]
    if withheld:
        row |= dict.fromkeys(row.keys() & _TEXTS) | {"withheld": True, "error": outcome.error and "it has no score"}
    return row


def _answer(generation: Generation) -> dict[str, Any]:
    rare = {"tool_calls": generation.tool_calls, "thinking": generation.thinking}
    row: dict[str, Any] = {
        "output": None if generation.failed else _output(generation),
        "finish_reason": generation.finish_reason,
        **{key: value for key, value in rare.items() if value},
    }
    answer = answer_of(generation) if generation.logprobs or generation.likelihoods else None
    if isinstance(answer, Answer) and answer.confidence is not None:
        row["output_confidence"] = answer.confidence
    return row


def _output(generation: Generation) -> str:
    """A canary's answer is the likelihood of each continuation, as JSON."""
    found = generation.likelihoods
    return msgspec.json.encode(found).decode() if found and not found.labels else generation.text


@verb
def pack(*runs: str, output: str | Path, config: str | Path | None = None) -> RunList:
    """Writes runs to one file, with their manifests, examples, outputs and scores.

    Args:
        runs: The runs' ids.
        output: The file, whose name ends in `.slmpack`.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> run_id = slmgate.run("next").runs[0].id
        >>> len(slmgate.pack(run_id, output="next.slmpack").runs)
        1
    """
    path = Path(output)
    if not runs or path.suffix != PACK_SUFFIX:
        raise UsageError(
            f"Name at least one run, and a file that ends in {PACK_SUFFIX}. Packs are recognized by that suffix."
        )
    (settings := load_config(config)).refuse_overwriting(path)
    with Store(settings.store_folder) as store:
        loaded = list({run.id: run for run in map(store.load_run, runs)}.values())
        packs.write_pack(loaded, path)
        if any(outcome.example.split == "heldout" for run in loaded for outcome in run.outcomes):
            log.warning("%s holds held-out examples. Keep it as private as the dataset.", path)
        return listed(store, loaded)


@verb
def unpack(file: str | Path, *, config: str | Path | None = None) -> RunList:
    """Merges packed runs into the store.

    Args:
        file: A file that `pack` wrote.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> _ = slmgate.pack(slmgate.run("next").runs[0].id, output="next.slmpack")
        >>> [run.model for run in slmgate.unpack("next.slmpack").runs]
        ['next']
    """
    with Store(load_config(config).store_folder) as store:
        return listed(store, packs.unpack(store, Path(file)))
