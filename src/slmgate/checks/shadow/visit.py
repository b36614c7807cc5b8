"""What both models have answered so far, and what the labels say of it."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from slmgate.checks.shadow.grading import Gain, GradedAnswer, differ
from slmgate.checks.shadow.work import Work
from slmgate.data.labels import Label
from slmgate.records import Generation, Request
from slmgate.runs.memory import Residence
from slmgate.runs.model import Model, generation_keys
from slmgate.runs.prompts import build_requests
from slmgate.runs.running import answer_examples


class LogVisit:
    """Each array has one entry for each distinct input of the traffic.

    Attributes:
        replies: The baseline's and the candidate's reply, for the inputs that both were asked.
        asked: Whether both were asked.
        differs: Whether their answers differ.
        open: Whether they differ and a person has neither settled nor skipped that.
        ranges: For each metric, the least and the most that the candidate gains.
        labels: The labels in use, by their input's key.
        predicted: The gain in score by the judge's label, or NaN without one.
    """

    def __init__(self, work: Work, judge: Model | None = None, judge_key: str | None = None) -> None:
        self.work = work
        self.residence = Residence([work.baseline, work.candidate, *filter(None, [judge])])
        self.replies: dict[int, tuple[GradedAnswer, GradedAnswer]] = {}
        self.gains: dict[int, Gain] = {}
        size = len(work.task.examples)
        self.asked, self.differs, self.open = (np.zeros(size, bool) for _ in range(3))
        self.ranges = np.zeros((size, len(work.grader.metrics), 2))
        self.predicted = np.full(size, np.nan)
        self._judge_key = judge_key
        self.labels: dict[str, list[Label]] = {}

    def ask(self, numbers: Iterable[int], *, stored_only: bool = False) -> list[int]:
        """Gets both replies to these inputs, and returns the inputs that were new.

        With `stored_only`, no model is run, and an input that one of them has not answered yet is left out.
        """
        work = self.work
        new = [number for number in dict.fromkeys(map(int, numbers)) if number not in self.replies]
        if stored_only:
            new = self._stored(new, [model for model in work.promptings if not model.traits.replays])
        outputs = {model: self._generate(model, new) for model in self.residence.in_turn(work.promptings) if new}
        for place, number in enumerate(new):
            example = work.task.examples[number]
            old, candidate = (work.grader.read(example, outputs[m][place]) for m in (work.baseline, work.candidate))
            self.replies[number] = old, candidate
            self.asked[number] = True
            self.differs[number] = differ(old, candidate) and not self.failed(number)
            self._grade(number)
        return new

    def recall_labelled(self) -> None:
        """Takes in the labelled inputs whose outputs are stored, so that every label that was asked for is counted."""
        by_key = self.work.traffic.by_key
        numbers = [by_key[key] for key in self.labels if key in by_key and by_key[key] not in self.replies]
        self.ask(self._stored(numbers, list(self.work.promptings)))

    def _stored(self, numbers: list[int], models: list[Model]) -> list[int]:
        """Those of the inputs for which the store has each of these models' output."""
        for model in models:
            requests = self._requests(model, numbers)
            lacking, keys = model.unanswered(requests), generation_keys(model.identity, requests)
            numbers = [number for number, key in zip(numbers, keys, strict=True) if key not in lacking]
        return numbers

    def failed(self, number: int) -> bool:
        return any(reply.generation.failed for reply in self.replies[number])

    def use(self, labels: dict[str, list[Label]]) -> None:
        """Regrades every input whose labels have changed."""
        before, self.labels = self.labels, labels
        for key in before.keys() | labels.keys():
            number = self.work.traffic.by_key.get(key, -1)
            if number in self.replies and before.get(key) != labels.get(key):
                self._grade(number)

    def _requests(self, model: Model, numbers: Sequence[int]) -> list[Request]:
        task, once = self.work.task, replace(self.work.promptings[model], repeats=1)
        return build_requests(once, task, [task.examples[number] for number in numbers])

    def _generate(self, model: Model, numbers: Sequence[int]) -> list[Generation]:
        if not self.residence.together and model.unanswered(self._requests(model, numbers)):
            self.residence.use(model)
        task, once = self.work.task, replace(self.work.promptings[model], repeats=1)
        answered = answer_examples(model, once, task, [task.examples[number] for number in numbers])
        return [Generation.failure(one) if isinstance(one, str) else one[0] for one in answered]

    def _grade(self, number: int) -> None:
        work, (old, new) = self.work, self.replies[number]
        example, labels = work.task.examples[number], self.labels.get(work.traffic.keys[number], [])
        gain = self.gains[number] = work.grader.gain(example, old, new, [one for one in labels if not one.model])
        self.ranges[number], self.open[number] = gain.ranges, gain.open
        if self._judge_key and self.differs[number]:
            judged = work.grader.gain(example, old, new, [one for one in labels if one.model == self._judge_key])
            self.predicted[number] = judged.ranges[0][0] if judged.labelled else np.nan
