"""Runs models on tasks, and looks at stored runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.loading import load_config
from slmgate.data.variants import holding, source_id
from slmgate.errors import UsageError
from slmgate.heldout import as_shown, is_hidden
from slmgate.ledger.reading import stored_decision
from slmgate.records import OVERALL, SCORE, Outcome, Run
from slmgate.results.decision import Decision, Rank
from slmgate.results.runs import RunDetail, RunReport, RunSummary, ShownExample, SliceScore
from slmgate.runs.episodes.transcripts import output_of
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.scorers.confusion import confusion
from slmgate.scorers.text import ran_on
from slmgate.stats.intervals import wilson
from slmgate.store.store import Store

if TYPE_CHECKING:
    from slmgate.stats.corpus import Measured


@verb
def run(*models: ModelLike, **options: Unpack[RunOptions]) -> RunReport:
    """Runs each model on the work, and ranks them if there are several.

    Args:
        models: Models of any kind that `gate` takes.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.run(old, new, data=rows)
        <RunReport old on data=1.000, new on data=0.750>
    """
    if not models:
        raise UsageError("Name at least one model to run.")
    with Workspace(options) as project:
        tasks, opened = project.tasks, list(dict.fromkeys(map(project.model, models)))
        project.check(opened)
        project.generate_ahead(opened)
        runs = []
        for model in opened:
            runs += [project.run_task(model, task) for task in tasks]
            model.close()
        ranking = list(_ranking(project, runs)) if len(opened) > 1 else []
    return RunReport(runs=[summarize(run) for run in runs], ranking=ranking)


def _ranking(project: Workspace, runs: list[Run]) -> Iterator[Rank]:
    from slmgate.gating.rows import rank
    from slmgate.gating.scope import scope_of

    for task in project.tasks:
        yield from rank([run for run in runs if run.task == task.name], scope_of(project, task).policy)


@verb
def show(
    run: str, *, examples: Sequence[str] = (), show_heldout: bool = False, config: str | Path | None = None
) -> RunDetail | Decision:
    """A stored run, or a decision from the ledger.

    Args:
        run: The id of a run or a decision, or its first six characters.
        examples: The ids of the run's examples to return. By default, those that did not get a full score.
        show_heldout: Whether to return held-out examples too.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> run_id = slmgate.run("next").runs[0].id
        >>> [example.id for example in slmgate.show(run_id).examples[:2]]
        ['e1', 'e5']
    """
    loaded = load_config(config)
    with Store(loaded.store_folder) as store:
        if not (examples or store.find_run(run)):
            if (decision := stored_decision(loaded.root, store, run)) is not None:
                return decision
            raise UsageError(
                f"The store {store.folder} has no run {run!r}, and no such decision. "
                "`slmgate runs` and `slmgate decisions` list them."
            )
        stored = store.load_run(run)
    if unknown := set(examples) - {outcome.example.id for outcome in stored.outcomes}:
        raise UsageError(f"Run {stored.id} has no example {min(unknown)!r}.")
    if examples:
        chosen = [outcome for outcome in stored.outcomes if outcome.example.id in examples]
    else:
        chosen = [outcome for outcome in stored.outcomes if outcome.scores.get(SCORE, 0) < 1]
    visible = [outcome for outcome in chosen if not is_hidden(outcome.example)]
    if examples and len(visible) < len(chosen):
        raise UsageError("That example is held out. --show-heldout shows it.")
    return RunDetail(run=summarize(stored), examples=[_shown(outcome) for outcome in visible])


def summarize(run: Run) -> RunSummary:
    """A run in figures. Variants count in their own slices, and in no other score."""
    run = replace(run, outcomes=as_shown(run.outcomes))
    originals = [outcome for outcome in run.outcomes if source_id(outcome.example) is None]
    by_metric, by_slice = defaultdict(list), defaultdict(list)
    for outcome in originals:
        for metric, value in outcome.scores.items():
            by_metric[metric].append(value)
    for outcome in run.outcomes:
        for name in outcome.example.slices:
            by_slice[name].append(outcome)
    errors = [outcome.error or "no score" for outcome in run.outcomes if not outcome.scores]
    endings = Counter(generation.finish_reason for outcome in run.outcomes for generation in outcome.generations)
    corpus = _corpus_values(replace(run, outcomes=originals))
    return RunSummary(
        id=run.id,
        model=run.model,
        task=run.task,
        dataset=run.dataset,
        time=run.time,
        n=len(run.outcomes),
        errors=len(errors),
        first_error=errors[0] if errors else None,
        cut_off=endings["length"],
        context_overflows=endings["context_overflow"],
        generated=run.generated,
        reused=run.reused,
        metrics={metric: fmean(values) for metric, values in by_metric.items()}
        | {metric: value.candidate for metric, value in corpus.items()},
        slices=[_slice_score(*named) for named in [(OVERALL, originals), *sorted(by_slice.items())]],
        failures=dict(Counter(outcome.failure for outcome in originals if outcome.failure).most_common()),
        confusion=confusion([outcome for outcome in originals if not is_hidden(outcome.example)]),
        robustness=holding(run.outcomes),
        manifest=run.manifest,
        ran_on=sum(ran_on(generation) for outcome in run.outcomes for generation in outcome.generations),
        class_metrics=[metric for metric, value in corpus.items() if value.of_class],
    )


def _corpus_values(run: Run) -> dict[str, "Measured"]:
    if not any(outcome.counts for outcome in run.outcomes):
        return {}  # Most runs then need no NumPy.
    from slmgate.gating.corpus import corpus_values

    return corpus_values(run)


def _slice_score(name: str, outcomes: Sequence[Outcome]) -> SliceScore:
    scores = [outcome.scores[SCORE] for outcome in outcomes if SCORE in outcome.scores]
    bounded = scores and min(scores) >= 0 and max(scores) <= 1
    lo, hi = wilson(sum(scores), len(scores)) if bounded else (None, None)
    n, missing = len(outcomes), sum(not outcome.scores for outcome in outcomes)
    possible = (sum(scores) / n, (sum(scores) + missing) / n) if bounded and missing else None
    return SliceScore(slice=name, n=n, score=fmean(scores) if scores else None, lo=lo, hi=hi, possible=possible)


def _shown(outcome: Outcome) -> ShownExample:
    return ShownExample(
        id=outcome.example.id,
        slices=outcome.example.slices,
        input=outcome.example.input,
        expected=outcome.example.expected,
        output=output_of(outcome),
        finish_reason=outcome.generations[0].finish_reason if outcome.generations else None,
        scores=outcome.scores,
        extracted=outcome.extracted,
        reason=outcome.error or outcome.reason,
    )
