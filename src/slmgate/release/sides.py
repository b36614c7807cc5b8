"""Reads the two sides of a comparison, and refuses those that cannot be compared."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from slmgate.errors import DataError, UsageError
from slmgate.gating.wording import some
from slmgate.interop.logs import NO_SCORE, UNNAMED_TASK, Keys, Log
from slmgate.interop.reading import read_log
from slmgate.records import SCORE, Example, Run
from slmgate.results.decision import Reason
from slmgate.runs.project import PACK_SUFFIX, Project
from slmgate.settings import suggest

_GATE_INSTEAD = "`slmgate gate CANDIDATE --baseline BASELINE` scores both sides again, and reuses stored outputs."


def read_side(project: Project, reference: str | Path, keys: Keys) -> Log:
    """A run id, a packed run, or a file of results."""
    path = Path(reference)
    if path.suffix == PACK_SUFFIX:
        from slmgate.runs.packs import unpack

        return Log([project.store.load_run(run.id) for run in unpack(project.store, path)])
    if path.exists():
        return read_log(path, keys)
    if project.config.store_folder.exists() and project.store.find_run(str(reference)):
        return Log([project.store.load_run(str(reference))])
    hint = " For a model, use `slmgate gate`." if reference in project.config.models else ""
    raise UsageError(f"{reference} is neither a file nor the id of a stored run.{hint}")


def match_tasks(baseline: Log, candidate: Log, only: str | None) -> tuple[list[tuple[Run, Run]], list[Reason]]:
    """Two single runs are paired whatever their task names; several are paired by task.

    `only` picks or names one task.
    """
    if only:
        baseline, candidate = _only(baseline, only), _only(candidate, only)
    if len(baseline.runs) == len(candidate.runs) == 1:
        old, new = baseline.runs[0], candidate.runs[0]
        task = old.task if new.task == UNNAMED_TASK or (old.manifest and not new.manifest) else new.task
        return [(replace(old, task=task), replace(new, task=task))], []
    olds, news = _by_task(baseline), _by_task(candidate)
    if olds.keys().isdisjoint(news):
        raise DataError(f"The two sides have no task in common: {some(list(olds))} against {some(list(news))}.")
    unpaired = [
        Reason(level="inconclusive", rule="missing-scores", task=task, message=f"{task}: the {side} has no run of it.")
        for side, tasks in (("candidate", olds.keys() - news.keys()), ("baseline", news.keys() - olds.keys()))
        for task in sorted(tasks)
    ]
    return [(olds[task], news[task]) for task in olds if task in news], unpaired


def _only(log: Log, task: str) -> Log:
    runs = [replace(run, task=task) for run in log.runs if run.task == task or len(log.runs) == 1]
    if not runs:
        raise UsageError(f"--task: {log.runs[0].model} has no run of {task!r}. {suggest(task, _by_task(log))}")
    return replace(log, runs=runs)


def _by_task(log: Log) -> dict[str, Run]:
    runs = {run.task: run for run in log.runs}
    if (
        len(runs) < len(log.runs)
        or len({run.manifest.model.merged_weights_sha256 for run in log.runs if run.manifest}) > 1
    ):
        listed = some([f"{run.id} ({run.model} on {run.task})" for run in log.runs])
        raise UsageError(
            f"These runs must come from one model, with one run per task. Name one of them by id: {listed}."
        )
    return runs


def check_comparable(old: Run, new: Run) -> None:
    both = f"{old.model} and {new.model}"
    if old.manifest and new.manifest:
        if old.manifest.dataset_sha256 != new.manifest.dataset_sha256:
            versions = " and ".join(
                f"{run.dataset} ({run.manifest.dataset_sha256[:8]})" for run in (old, new) if run.manifest
            )
            raise DataError(f"{both} ran on different dataset versions: {versions}. {_GATE_INSTEAD}")
        if old.manifest.scorers != new.manifest.scorers:
            raise DataError(f"{both} were scored by different scorers or scorer versions. {_GATE_INSTEAD}")
        return
    examples = {outcome.example.id: outcome.example for outcome in old.outcomes}
    shared = [(examples[o.example.id], o.example) for o in new.outcomes if o.example.id in examples]
    if not shared:
        firsts = " and ".join(repr(run.outcomes[0].example.id) for run in (old, new))
        raise DataError(f"{both} have no id in common: they start with {firsts}.")
    if unlike := [first.id for first, second in shared if first != second and any(_disagreements(first, second))]:
        parts = " and ".join(_disagreements(*next(pair for pair in shared if pair[0].id == unlike[0])))
        raise DataError(f"{both} use the same id for different examples, with another {parts}: {some(unlike)}.")


def _disagreements(first: Example, second: Example) -> Iterator[str]:
    """Only values that both sides have can conflict."""
    parts = {
        "input": (first.input, second.input),
        "expected answer": (first.expected, second.expected),
        "doc_hash": (first.extra.get("doc_hash"), second.extra.get("doc_hash")),
    }
    for name, (one, other) in parts.items():
        comparable = type(one) is type(other) and one is not None and "" not in (one, other)
        if comparable and _unspaced(one) != _unspaced(other):
            yield name


def _unspaced(value: object) -> object:
    """A table changes a text's line ends, and guards it against formulas with a leading quote."""
    return value.lstrip("'").split() if isinstance(value, str) else value


def main_metric(old: Run, new: Run, asked: str | None) -> str:
    """The metric to use as `score`: the requested one, else `score`, else the baseline's first with a 0 to 1 range."""
    olds, news = (dict.fromkeys(name for o in run.outcomes for name in o.scores) for run in (old, new))
    for run, names in ((old, olds), (new, news)):
        if not names and not run.manifest and all(o.error == NO_SCORE for o in run.outcomes):
            raise DataError(f"{run.model}: no row has a {asked or SCORE!r}. --score-key names another key.")
    if asked and asked not in olds | news:
        raise UsageError(f"--score-key: {new.task} has no metric {asked!r}. {suggest(asked, olds | news)}")
    if asked or old.manifest or new.manifest or SCORE in olds | news:
        return asked or SCORE
    unscaled = {name for o in old.outcomes for name, value in o.scores.items() if not 0 <= value <= 1}
    return min(olds | news, key=lambda name: (name in unscaled, name not in news), default=SCORE)


def with_score(run: Run, metric: str) -> Run:
    """The run with `metric` as its `score`. A stored run keeps its own score if only the file uses that name."""
    if metric == SCORE or (run.manifest and not any(metric in outcome.scores for outcome in run.outcomes)):
        return run
    renamed = (
        {SCORE if name == metric else name: value for name, value in outcome.scores.items() if name != SCORE}
        for outcome in run.outcomes
    )
    return replace(run, outcomes=[replace(o, scores=scores) for o, scores in zip(run.outcomes, renamed, strict=True)])
