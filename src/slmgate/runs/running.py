"""One model on one task: from examples to a run with its manifest."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from slmgate.backends.messages import describe_cuts
from slmgate.progress import log
from slmgate.records import Dialogue, Example, Generation, Manifest, Outcome, Prompting, Request, Run, Selection, digest
from slmgate.runs.model import Model
from slmgate.runs.prompts import build_requests
from slmgate.runs.rounds import one_round, play
from slmgate.runs.scoring import EpisodeScoring, Scoring
from slmgate.runs.tasks import Task

Ask = Callable[[Sequence[Request]], list[Generation]]


def run_task(model: Model, task: Task, scoring: Scoring) -> Run:
    """Generates the outputs that the store lacks, and scores all of them again."""
    prompting, generated_before = model.prompting(task), model.generated
    outcomes = run_examples(model, prompting, task, scoring, task.examples, model.generate)
    if cuts := describe_cuts(generation for outcome in outcomes for generation in outcome.generations):
        log.warning("%s: the server of %s %s.", task.name, model.name, cuts)
    return as_run(model, prompting, task, scoring, outcomes, model.generated - generated_before)


def run_examples(
    model: Model,
    prompting: Prompting,
    task: Task,
    scoring: Scoring,
    examples: Sequence[Example],
    ask: Ask | None = None,
) -> list[Outcome]:
    """The outcome of each of these examples. Every run of a model over examples goes through here.

    Args:
        model: The model.
        prompting: Its prompts for the task.
        task: The task.
        scoring: Its scorers.
        examples: Some of its examples, or others like them.
        ask: Answers one round of requests. The default is through the store, with no progress shown.
    """
    answered = answer_examples(model, prompting, task, examples, scoring, ask)
    usable = [(example, own) for example, own in zip(examples, answered, strict=True) if not isinstance(own, str)]
    outcomes = iter(scoring.outcomes([example for example, _ in usable], [own for _, own in usable]))
    return [
        Outcome(e, error=own) if isinstance(own, str) else next(outcomes)
        for e, own in zip(examples, answered, strict=True)
    ]


def answer_examples(
    model: Model,
    prompting: Prompting,
    task: Task,
    examples: Sequence[Example],
    scoring: Scoring | None = None,
    ask: Ask | None = None,
) -> list[list[Generation] | str]:
    """The first half of `run_examples`: each example's generations, or why it cannot be asked."""
    # These are not asked for, so that their outputs are neither stored nor taken from the store.
    unusable = model.other_questions(task, examples)
    asked = [example for example in examples if example.id not in unusable]
    generations = iter(
        play(_dialogues(model, prompting, task, scoring, asked), ask or partial(model.generate, quiet=True))
    )
    return [unusable.get(example.id) or next(generations) for example in examples]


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
        hardware=model.hardware if generated else model.identity.hardware,
    )
    asked = sum(len(outcome.generations) for outcome in outcomes)
    return Run(
        id=manifest.run_id,
        model=model.name,
        task=task.name,
        outcomes=outcomes,
        manifest=manifest,
        dataset=task.dataset.versioned_name,
        time=now(),
        generated=min(asked, generated),
        reused=max(asked - generated, 0),
    )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _dialogues(
    model: Model, prompting: Prompting, task: Task, scoring: Scoring | None, examples: Sequence[Example]
) -> Iterator[Dialogue[list[Generation]]]:
    """For each example, a dialogue that ends with the generations that `scoring` grades."""
    if isinstance(scoring, EpisodeScoring):
        return scoring.dialogues(model, prompting, examples)
    requests, repeats = build_requests(prompting, task, examples), prompting.repeats
    return (one_round(requests[start : start + repeats]) for start in range(0, len(requests), repeats))
