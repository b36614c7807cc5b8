"""One model on one task: from examples to a run with its manifest."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from slmgate.backends.cut_prompts import describe_cuts
from slmgate.progress import log
from slmgate.records import Dialogue, Example, Generation, Manifest, Outcome, Prompting, Run, Selection, digest
from slmgate.runs.episodes import EpisodeScoring
from slmgate.runs.model import Model
from slmgate.runs.prompts import build_requests
from slmgate.runs.rounds import one_round, play
from slmgate.runs.scoring import Scoring
from slmgate.runs.tasks import Task


def run_task(model: Model, task: Task, scoring: Scoring) -> Run:
    """Generates the outputs that the store lacks, and scores all of them again."""
    prompting, generated_before = model.prompting(task), model.generated
    outcomes = run_examples(model, prompting, task, scoring, task.examples)
    if cuts := describe_cuts(generation for outcome in outcomes for generation in outcome.generations):
        log.warning("%s: the server of %s %s.", task.name, model.name, cuts)
    return as_run(model, prompting, task, scoring, outcomes, model.generated - generated_before)


def run_examples(
    model: Model, prompting: Prompting, task: Task, scoring: Scoring, examples: Sequence[Example], quiet: bool = False
) -> list[Outcome]:
    """The outcome of each of these examples. `quiet` leaves out the progress."""
    # These are not asked for, so that their outputs are neither stored nor taken from the store.
    unusable = model.other_questions(task, examples)
    asked = [example for example in examples if example.id not in unusable]
    generations = play(dialogues(model, prompting, task, scoring, asked), partial(model.generate, quiet=quiet))
    outcomes = iter(scoring.outcomes(asked, generations))
    return [Outcome(e, error=unusable[e.id]) if e.id in unusable else next(outcomes) for e in examples]


def as_run(
    model: Model, prompting: Prompting, task: Task, scoring: Scoring, outcomes: list[Outcome], generated: int
) -> Run:
    """The outcomes under their manifest. `generated` counts the outputs that were not found in the store."""
    manifest = Manifest(
        model=model.identity,
        prompting=prompting,
        dataset_sha256=task.dataset.sha256,
        selection=Selection(task.split, task.limit, len(outcomes), digest([o.example.id for o in outcomes])),
        scorers=scoring.manifest(),
        dropped=tuple(sorted({key for o in outcomes for generation in o.generations for key in generation.dropped})),
    )
    asked = sum(len(outcome.generations) for outcome in outcomes)
    return Run(
        id=manifest.run_id,
        model=model.name,
        task=task.name,
        outcomes=outcomes,
        manifest=manifest,
        dataset=task.dataset.label,
        time=now(),
        generated=min(asked, generated),
        reused=max(asked - generated, 0),
    )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def dialogues(
    model: Model, prompting: Prompting, task: Task, scoring: Scoring, examples: Sequence[Example]
) -> Iterator[Dialogue[list[Generation]]]:
    """For each example, a dialogue that ends with the generations that `scoring` grades."""
    if isinstance(scoring, EpisodeScoring):
        return scoring.dialogues(model, prompting, examples)
    requests, repeats = build_requests(prompting, task, examples), prompting.repeats
    return (one_round(requests[start : start + repeats]) for start in range(0, len(requests), repeats))
