"""Reads other tools' results: Inspect's logs, lm-evaluation-harness's samples, promptfoo's, or rows of scores."""

import glob
import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slmgate.data.examples import as_name, slice_names, spelled
from slmgate.data.outputs import output_rows, promptfoo_results, with_output
from slmgate.errors import DataError
from slmgate.files.exports import restored
from slmgate.files.rows import SourceRow, lookup, read_rows, row_error
from slmgate.files.text import read_text
from slmgate.limits import MAX_UNPACKED_BYTES
from slmgate.records import SCORE, Example, Generation, Outcome, Run
from slmgate.results.decision import Reason
from slmgate.settings import suggest
from slmgate.wording import count, some

NO_SCORE = "its row has no score"
UNNAMED_TASK = "results"

_LARGEST = 1e300
_WORDS = {"true": 1.0, "yes": 1.0, "pass": 1.0, "false": 0.0, "no": 0.0, "fail": 0.0}
_BLANKS = ("", "na", "n/a", "null", "none")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")


class Keys(Struct, frozen=True, kw_only=True):
    """The keys under which another tool's file stores ids, scores and slices. `a.b` is a nested key."""

    id: str | None = None
    score: str | None = None
    slices: tuple[str, ...] = ()
    cluster: str | None = None
    metrics: tuple[str, ...] = ()


class Log(Struct, frozen=True):
    """The runs in a file, with their metrics under the file's own names, and the reader's notes."""

    runs: list[Run]
    reasons: list[Reason] = []
    lower_is_better: list[str] = []


class LogBuilder:
    """Collects one task's outcomes. An exact repeat counts once; any other repeated id is an error."""

    def __init__(self, path: Path, keys: Keys) -> None:
        self._path, self._keys = path, keys
        self._outcomes: dict[str, Outcome] = {}
        self._repeated: list[str] = []

    def __contains__(self, id: str) -> bool:
        return id in self._outcomes

    def add(self, outcome: Outcome, line: int, *, any_gold: bool = False) -> None:
        """`any_gold` accepts a repeat with another gold, where the gold is only there to be shown."""
        first = self._outcomes.setdefault(outcome.example.id, outcome)
        if first is outcome:
            return
        if any_gold:
            outcome = replace(outcome, example=replace(outcome.example, expected=first.example.expected))
        if first != outcome:
            raise row_error(self._path, line, f"the id {outcome.example.id!r} is repeated with different content.")
        self._repeated.append(outcome.example.id)

    def finish(self, task: str, model: str | None = None) -> Log:
        path, outcomes = self._path, list(self._outcomes.values())
        if not outcomes:
            raise DataError(f"{path} holds no results.")
        for key in self._keys.slices:
            prefix = f"{_slice_prefix(key)}:"
            if not any(name.startswith(prefix) for outcome in outcomes for name in outcome.example.slices):
                raise DataError(f"{path}: no row has the slice key {key!r}.")
        run = Run(id=str(path.resolve()), model=model or str(path), task=task, outcomes=outcomes)
        message = f"{path} has {count(len(self._repeated), 'exact repeat')}, counted once: {some(self._repeated)}."
        note = Reason(level="note", rule="repeated-id", message=message, examples=tuple(self._repeated))
        return Log([run], [note] if self._repeated else [])


def keyed_slices(values: dict[str, Any], keys: Keys) -> Iterator[str]:
    for key in keys.slices:
        yield from slice_names(None, {_slice_prefix(key): lookup(values, key)})


def keyed_cluster(values: dict[str, Any], keys: Keys) -> dict[str, Any]:
    return {keys.cluster: lookup(values, keys.cluster)} if keys.cluster else {}


def _slice_prefix(key: str) -> str:
    return key.rpartition(".")[2]


def as_score(value: Any, name: str) -> float | None:
    """A number, or None for a score that is absent or not finite."""
    if isinstance(value, str):
        value = _number(value.strip().lower(), name)
    elif isinstance(value, dict | list):
        raise ValueError(f"the {name} must be a number. --score-key names a nested one, as in `{name}.value`.")
    return float(value) if value is not None and abs(value) < _LARGEST else None


def _number(text: str, name: str) -> float | None:
    if text in _BLANKS or text in _WORDS:
        return _WORDS.get(text)
    digits = text.removesuffix("%").strip()
    try:
        number = float(digits.replace(",", ".") if _DECIMAL_COMMA.fullmatch(digits) else digits)
    except ValueError:
        raise ValueError(f"the {name} {text[:40]!r} is not a number.") from None
    return number / 100 if text.endswith("%") else number


# Inspect packs its members with Zstandard.
if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

Json = dict[str, Any]


def read_log(path: Path, keys: Keys) -> Log:
    if path.is_dir():
        return _read_lm_eval_folder(path, keys)
    if _is_inspect_log(path):
        return _read_inspect(path, keys)
    rows = read_rows(path)
    first = next(rows, None)
    has = first.values.keys() if first else set()
    if first and has >= {"results", "configs"}:
        return _read_lm_eval_results(path, first.values, keys)
    read = _read_lm_eval_samples if has >= {"doc_id", "filtered_resps"} else _read_score_rows
    if first and promptfoo_results(first.values):
        read = _read_promptfoo
    return read(path, chain([first] if first else [], rows), keys)


# Rows of `{id, score, slices}`, or an export

_ID_KEYS = ("id", "example_id", "sample_id", "question_id", "item_id")
_SCORE_KEYS = (SCORE, "is_correct", "correct")
_BARE_KEYS = {"id", SCORE, "slices"}
_USUAL = Keys()
_FINISHES = ("length", "context_overflow")


def _read_score_rows(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    """A `task` that all rows share names the task."""
    log = LogBuilder(path, keys)
    tasks = set()
    usual = keys == _USUAL
    for row in map(restored, rows):
        try:
            is_bare = usual and row.values.keys() == _BARE_KEYS
            outcome = _bare(row.values) if is_bare else _scored(_with_any_output(row), keys)
            log.add(outcome, row.line, any_gold="expected" not in row.values)
        except ValueError as error:
            raise row_error(path, row.line, str(error)) from None
        tasks.add(str(row.values.get("task") or UNNAMED_TASK))
    return log.finish(tasks.pop() if len(tasks) == 1 else UNNAMED_TASK)


def _with_any_output(row: SourceRow) -> Json:
    """The output is only shown here, so one that cannot be read does not stop the comparison."""
    try:
        return with_output(row).values
    except (ValueError, LookupError, TypeError, AttributeError):
        return row.values


def _bare(values: dict[str, Any]) -> Outcome:
    """A fast path for the most common kind of row. It takes half the time."""
    example, score = Example(_id(values, _USUAL), slices=_slices(values, _USUAL)), as_score(values[SCORE], SCORE)
    return Outcome(example, error=NO_SCORE) if score is None else Outcome(example, scores={SCORE: score})


def _scored(values: dict[str, Any], keys: Keys) -> Outcome:
    example = Example(
        _id(values, keys),
        asked if isinstance(asked := values.get("input"), str | list) and _is_input(asked) else "",
        values.get("expected", values.get("gold")),
        _slices(values, keys),
        split="heldout" if values.get("split") == "heldout" or values.get("heldout") is True else "dev",
        extra=keyed_cluster(values, keys),
    )
    finish, output, error = values.get("finish_reason"), values.get("output"), values.get("error")
    # Some tools score a failed request as 0, but a failed request is not a wrong answer.
    if finish == "error" or (error and isinstance(error, str) and "error" not in (keys.score, *keys.metrics)):
        return Outcome(example, error=str(error or "its request failed"))
    generations = [] if output is None else [Generation(spelled(output), finish if finish in _FINISHES else "stop")]
    scores = _scores(values, keys)
    return Outcome(example, generations, scores, error=None if scores else NO_SCORE)


def _slices(values: dict[str, Any], keys: Keys) -> tuple[str, ...]:
    listed = values.get("slices")
    if "category" in values or type(listed) is not list or not all(type(name) is str for name in listed):
        own = slice_names(listed, {"category": values.get("category")})
    else:
        own = _listed_slices(*listed)
    return (*own, *keyed_slices(values, keys)) if keys.slices else own


@lru_cache(maxsize=4096)
def _listed_slices(*names: str) -> tuple[str, ...]:
    return slice_names(list(names), {})


def _is_input(asked: str | list[Any]) -> bool:
    return isinstance(asked, str) or all(isinstance(turn, dict) for turn in asked)


def _id(values: dict[str, Any], keys: Keys) -> str:
    for key in (keys.id,) if keys.id else _ID_KEYS:
        if found := as_name(lookup(values, key), "id"):
            return found
    wanted = keys.id or "id"
    if wanted in values:
        raise ValueError(f"the row's {wanted!r} is empty.")
    raise ValueError(f"the row has no {wanted!r}. --id-key names another key. {suggest(wanted, values)}")


def _scores(values: dict[str, Any], keys: Keys) -> dict[str, float]:
    named = values.get("scores")
    if not isinstance(named, dict):
        named = {
            key[len("scores.") :]: value for key, value in values.items() if key.startswith(("scores.", "scores_"))
        }
    for key in (keys.score,) if keys.score else () if SCORE in named else _SCORE_KEYS:
        if (value := lookup(values, key)) is not None:
            named[keys.score or SCORE] = value
            break
    for key in keys.metrics:
        named.setdefault(key, lookup(values, key))
    return {name: score for name, value in named.items() if (score := as_score(value, name)) is not None}


# promptfoo


def _read_promptfoo(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    """The score is whether a test passed. In a file with several prompts or providers, each is a task."""
    columns: dict[str, list[SourceRow]] = defaultdict(list)
    for row in output_rows(path, rows):
        values = row.values
        named = values.get("namedScores") or {}
        if not isinstance(named, dict) or "testIdx" not in values:
            raise row_error(path, row.line, "a result of promptfoo needs a `testIdx`, and `namedScores` as an object.")
        scores = {**named, "assertions": values.get("score"), SCORE: values.get("success")}
        # The variables identify the input, since the prompt may be what changed.
        own = {"id": values["testIdx"], "input": spelled(values.get("input") or ""), "scores": scores}
        columns[f"prompt-{values.get('promptIdx', 0)}"].append(SourceRow(row.line, values | own))
    logs = [
        _read_score_rows(path, [SourceRow(row.line, row.values | {"task": task}) for row in column], keys)
        if len(columns) > 1
        else _read_score_rows(path, column, keys)
        for task, column in sorted(columns.items())
    ]
    return Log([run for log in logs for run in log.runs], [reason for log in logs for reason in log.reasons])


# lm-evaluation-harness, under `--log_samples`: a row for each document and filter

_SAMPLES = re.compile(r"(?:samples_)?(?P<task>.+?)(?:_(?P<stamp>\d{4}-\d\d-\d\dT[\d.-]+?))?\.jsonl?(\.\w+)?")
_NOT_METRICS = ("doc_id", "target")


def _read_lm_eval_folder(folder: Path, keys: Keys) -> Log:
    found = sorted(folder.rglob("results_*.json"))
    if len(found) != 1:
        held = f"{len(found)} lm-eval results files, such as {found[-1]}" if found else "no lm-eval results file"
        raise DataError(f"{folder} is a folder that holds {held}. Name one file.")
    return _read_lm_eval_results(found[0], _first_row(found[0]), keys)


def _read_lm_eval_results(path: Path, results: dict[str, Any], keys: Keys) -> Log:
    """Every task of one run. The results file holds only means, so the samples must lie beside it."""
    logs = []
    for task in results["configs"]:
        name = f"samples_{task}{path.stem.removeprefix('results')}"
        samples = next(iter(sorted(path.parent.glob(f"{glob.escape(name)}.json*"))), None)
        if samples is None:
            raise DataError(f"{path}: pairing needs {name}.jsonl beside it. lm-eval writes that with --log_samples.")
        logs.append(_read_lm_eval_samples(samples, read_rows(samples), keys))
    if not logs:
        raise DataError(f"{path} holds no results.")
    return Log(
        [run for log in logs for run in log.runs],
        [reason for log in logs for reason in log.reasons],
        [metric for log in logs for metric in log.lower_is_better],
    )


def _read_lm_eval_samples(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    """Each filter gives metrics of its own, named as lm-eval names them: `exact_match,strict-match`."""
    named = _SAMPLES.fullmatch(path.name)
    task, stamp = (named["task"], named["stamp"]) if named else (path.stem, None)
    beside = path.with_name(f"results_{stamp}.json")
    # Only the model's name and the metrics' directions are taken: `model_args` can hold an API key.
    results = _first_row(beside) if beside.is_file() else {}
    by_filter: dict[str, LogBuilder] = {}
    for row in rows:
        try:
            outcome = _lm_eval_outcome(row.values, keys)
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


def _lm_eval_outcome(values: dict[str, Any], keys: Keys) -> Outcome:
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
    return Outcome(example, [Generation(_lm_eval_output(values))], scores, error=None if scores else NO_SCORE)


def _lm_eval_output(values: dict[str, Any]) -> str:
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


# Inspect, as `.eval` or as JSON

_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_OPENING = re.compile(rb'\s*\{\s*"version"\s*:\s*\d+\s*,\s*"status"\s*:')
_HEADERS = ("header.json", "_journal/start.json")  # A run that was killed has only the second.


def _is_inspect_log(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() == ".eval"
    with path.open("rb") as file:
        return bool(_OPENING.match(file.read(200)))


def _read_inspect(path: Path, keys: Keys) -> Log:
    """Epochs are averaged. A sample that errored or never ran, in any epoch, has no score."""
    try:
        if path.suffix.lower() == ".json":
            header = json.loads(read_text(path))
            return _inspect_log(path, header, header.get("samples") or [], keys)
        with zipfile.ZipFile(path) as archive:
            return _read_archive(path, archive, keys)
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{path} cannot be read as an Inspect log: {cause}.") from None


def _read_archive(path: Path, archive: zipfile.ZipFile, keys: Keys) -> Log:
    # A member that was written twice appears twice, and the later one is used.
    members = {member.filename: member for member in archive.infolist()}
    if any(member.file_size > MAX_UNPACKED_BYTES for member in members.values()):
        raise ValueError(f"a member unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")

    def read(name: str) -> Json:
        return dict(json.loads(archive.read(members[name])))

    header = read(next((name for name in _HEADERS if name in members), _HEADERS[0]))
    samples = (read(name) for name in members if name.startswith("samples/") and name.endswith(".json"))
    return _inspect_log(path, header, samples, keys)


def _inspect_log(path: Path, header: Json, samples: Iterable[Json], keys: Keys) -> Log:
    spec = header["eval"]
    epochs = defaultdict[str, dict[int, Outcome]](dict)
    for sample in samples:
        epochs[str(sample["id"])][sample.get("epoch", 1)] = _inspect_outcome(sample, keys)
    if not epochs:
        raise DataError(f"{path} holds no samples.")
    builder = LogBuilder(path, keys)
    planned = map(str, spec.get("dataset", {}).get("sample_ids") or [])
    for id in dict.fromkeys([*planned, *epochs]):
        builder.add(_reduced(id, epochs[id], spec.get("config", {}).get("epochs") or 1), 0)
    log = builder.finish(str(spec["task"]), str(spec["model"]))
    if (status := header.get("status", "started")) == "success":
        return log
    message = f"{path} is the log of a run that did not succeed: its status is {status!r}."
    return replace(log, reasons=[Reason(level="inconclusive", rule="missing-scores", message=message)])


def _inspect_outcome(sample: Json, keys: Keys) -> Outcome:
    asked = sample.get("input") or ""
    if isinstance(asked, list):
        # Each message has a random id, which would make one input look like two.
        asked = [{"role": message.get("role"), "content": message.get("content")} for message in asked]
    extra = keyed_cluster(sample, keys)
    example = Example(str(sample["id"]), asked, sample.get("target"), tuple(keyed_slices(sample, keys)), extra=extra)
    if error := sample.get("error"):
        # Only the kind of error: Inspect's message can quote the whole request.
        kind = re.match(r"\w+Error\b", str(error.get("message", "")))
        return Outcome(example, error=f"the sample failed with {kind[0] if kind else 'an error'}")
    output = sample.get("output") or {}
    cut = any(choice.get("stop_reason") == "max_tokens" for choice in output.get("choices") or [])
    generation = Generation(output.get("completion") or "", "length" if cut else "stop")
    return Outcome(example, [generation], dict(_inspect_scores(sample.get("scores") or {})))


def _inspect_scores(by_scorer: Json) -> Iterator[tuple[str, float]]:
    for scorer, score in by_scorer.items():
        value = score["value"]
        parts = {f"{scorer}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {scorer: value}
        for name, part in parts.items():
            try:
                number = as_score(_LETTERS.get(part, part) if isinstance(part, str) else part, name)
            except ValueError:
                continue  # A label or a list is not a metric.
            if number is not None:
                yield name, number


def _reduced(id: str, by_epoch: dict[int, Outcome], planned: int) -> Outcome:
    outcomes = [by_epoch[epoch] for epoch in sorted(by_epoch)]
    example = outcomes[0].example if outcomes else Example(id)
    error = next((outcome.error for outcome in outcomes if outcome.error), None)
    if error or len(outcomes) < planned:
        return Outcome(example, error=error or f"the log holds {len(outcomes)} of its {planned} epochs")
    names = [name for name in outcomes[0].scores if all(name in outcome.scores for outcome in outcomes)]
    return Outcome(
        example,
        [generation for outcome in outcomes for generation in outcome.generations],
        {name: fmean(outcome.scores[name] for outcome in outcomes) for name in names},
    )
