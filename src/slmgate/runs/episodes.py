"""Joins a task's episodes to its scorers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.config.episode import EpisodeSpec
from slmgate.episodes.episodes import Episodes
from slmgate.episodes.grading import FINISHED, VERSION, Gold, Grader
from slmgate.errors import ConfigError, DataError, UsageError
from slmgate.records import SCORE, Dialogue, Example, Generation, Outcome, Prompting, Request
from slmgate.runs.model import Model
from slmgate.runs.prompts import build_requests
from slmgate.runs.scoring import Scoring
from slmgate.runs.tasks import Task
from slmgate.scorers.base import Context


def scoring_for(task: Task, model: Callable[[str], Model]) -> Scoring:
    """The scoring of any task. `model` opens the model that a scorer asks."""
    return EpisodeScoring(task, task.spec.episode, model) if task.spec.episode else Scoring(task, model)


class EpisodeScoring(Scoring):
    """An example's generations are the steps of its episode. The task's scorers grade each turn's final answer."""

    def __init__(self, task: Task, spec: EpisodeSpec, model: Callable[[str], Model]) -> None:
        context = Context(task.place / "episode")
        self.episodes = Episodes(spec, context)
        self._grader = Grader(self.episodes, context, has_scorers=bool(task.spec.scorers))
        golds = [gold for example in task.examples for gold in self._validated(example, task)]
        answers = [gold.answer for gold in golds if gold.answer]
        super().__init__(
            dataclasses.replace(task, examples=answers, dataset=replace(task.dataset, examples=answers)), model
        )
        if SCORE in self.lower_is_better or task.policy.sign(SCORE) < 0 or any(s.pairwise for s in self.asking):
            raise ConfigError(f"{context.place}: it needs a score where higher is better, and no pairwise judge.")
        self.metrics |= {FINISHED} | {
            f"episode.{name}" for gold in golds for name, value in gold._asdict().items() if value is not None
        }

    def dialogues(
        self, model: Model, prompting: Prompting, examples: Sequence[Example]
    ) -> Iterator[Dialogue[list[Generation]]]:
        """Each example's episode, for a model with this prompting."""
        if model.identity.answers_by:
            raise UsageError(f"{model.name} is a file of outputs, so it cannot play the episodes of {self._task.name}.")

        def request_for(example: Example, repeat: int) -> Request:
            return build_requests(prompting, self._task, [example])[repeat]

        return (self.episodes.dialogue(example, request_for, prompting.repeats) for example in examples)

    def manifest(self) -> list[dict[str, Any]]:
        executor = self.episodes.tools.executor
        settings = msgspec.json.decode(msgspec.json.encode(self.episodes.spec))
        own = {"type": "episode", **settings, "execute": executor and executor.manifest(), "version": VERSION}
        return [*super().manifest(), own]

    def outcomes(self, examples: Sequence[Example], generations: Sequence[list[Generation]]) -> list[Outcome]:
        return self._grader.outcomes(examples, generations, super().outcomes)

    def _validated(self, example: Example, task: Task) -> list[Gold]:
        try:
            return self._grader.validate(example)
        except ValueError as error:
            raise DataError(f"{task.dataset.label}, example {example.id!r} is not a usable episode: {error}.") from None
