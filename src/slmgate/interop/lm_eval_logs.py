"""Reads what lm-evaluation-harness writes under `--log_samples`: a row for each document and filter."""

import glob
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.errors import DataError
from slmgate.files.rows import SourceRow, read_rows, row_error
from slmgate.interop.logs import NO_SCORE, Keys, Log, LogBuilder, as_score, keyed_cluster, keyed_slices
from slmgate.records import Example, Generation, Outcome

_SAMPLES = re.compile(r"(?:samples_)?(?P<task>.+?)(?:_(?P<stamp>\d{4}-\d\d-\d\dT[\d.-]+?))?\.jsonl?(\.\w+)?")
_NOT_METRICS = ("doc_id", "target")


def read_lm_eval_folder(folder: Path, keys: Keys) -> Log:
    found = sorted(folder.rglob("results_*.json"))
    if len(found) != 1:
        held = f"{len(found)} lm-eval results files, such as {found[-1]}" if found else "no lm-eval results file"
        raise DataError(f"{folder} is a folder that holds {held}. Name one file.")
    return read_lm_eval_results(found[0], _first_row(found[0]), keys)


def read_lm_eval_results(path: Path, results: dict[str, Any], keys: Keys) -> Log:
    """Every task of one run. The results file holds only means, so the samples must lie beside it."""
    logs = []
    for task in results["configs"]:
        name = f"samples_{task}{path.stem.removeprefix('results')}"
        samples = next(iter(sorted(path.parent.glob(f"{glob.escape(name)}.json*"))), None)
        if samples is None:
            raise DataError(f"{path}: pairing needs {name}.jsonl beside it. lm-eval writes that with --log_samples.")
        logs.append(read_lm_eval_samples(samples, read_rows(samples), keys))
    if not logs:
        raise DataError(f"{path} holds no results.")
    return Log(
        [run for log in logs for run in log.runs],
        [reason for log in logs for reason in log.reasons],
        [metric for log in logs for metric in log.lower_is_better],
    )


def read_lm_eval_samples(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    """Each filter gives metrics of its own, named as lm-eval names them: `exact_match,strict-match`."""
    named = _SAMPLES.fullmatch(path.name)
    task, stamp = (named["task"], named["stamp"]) if named else (path.stem, None)
    beside = path.with_name(f"results_{stamp}.json")
    # Only the model's name and the metrics' directions are taken: `model_args` can hold an API key.
    results = _first_row(beside) if beside.is_file() else {}
    by_filter: dict[str, LogBuilder] = {}
    for row in rows:
        try:
            outcome = _outcome(row.values, keys)
        except ValueError as error:
            raise row_error(path, row.line, str(error)) from None
        if "filter" not in row.values and any(outcome.example.id in log for log in by_filter.values()):
            # Old logs do not name their filters, but keep them in order.
            name = f"filter-{1 + sum(outcome.example.id in log for log in by_filter.values())}"
        else:
            name = str(row.values.get("filter", "none"))
        by_filter.setdefault(name, LogBuilder(path, keys)).add(outcome, row.line)
    logs = {name: log.finish(task, results.get("model_name")) for name, log in by_filter.items()}
    directions = results.get("higher_is_better", {}).get(task, {})
    lower = [_metric(metric, name) for metric, higher in directions.items() if higher is False for name in logs]
    return _merged(logs, lower)


def _first_row(path: Path) -> dict[str, Any]:
    return next((row.values for row in read_rows(path)), {})


def _outcome(values: dict[str, Any], keys: Keys) -> Outcome:
    if "doc_id" not in values:
        raise ValueError("the row has no `doc_id`.")
    example = Example(
        str(values["doc_id"]),
        json.dumps(values.get("doc"), ensure_ascii=False, sort_keys=True),
        values.get("target"),
        tuple(keyed_slices(values, keys)),
        extra={"doc_hash": values.get("doc_hash"), **keyed_cluster(values, keys)},
    )
    names = values.get("metrics") or [name for name in values if name not in _NOT_METRICS]
    # Corpus metrics such as BLEU log their inputs instead of a number.
    numbers = {name: as_score(values[name], name) for name in names if isinstance(values.get(name), int | float)}
    scores = {name: score for name, score in numbers.items() if score is not None}
    return Outcome(example, [Generation(_output(values))], scores, error=None if scores else NO_SCORE)


def _output(values: dict[str, Any]) -> str:
    """The generated text or, for multiple choice, each choice's log-likelihood."""
    replies = values.get("resps") or values.get("filtered_resps")
    while isinstance(replies, list) and len(replies) == 1:
        replies = replies[0]
    return replies if isinstance(replies, str) else json.dumps(values.get("filtered_resps"), ensure_ascii=False)


def _metric(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def _merged(logs: dict[str, Log], lower_is_better: list[str]) -> Log:
    outcomes: dict[str, Outcome] = {}
    for name, log in logs.items():
        for outcome in log.runs[0].outcomes:
            first = outcomes.setdefault(outcome.example.id, replace(outcome, scores={}))
            first.scores.update({_metric(metric, name): value for metric, value in outcome.scores.items()})
    run = replace(next(iter(logs.values())).runs[0], outcomes=list(outcomes.values()))
    return Log([run], [reason for log in logs.values() for reason in log.reasons], lower_is_better)
