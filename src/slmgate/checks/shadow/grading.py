"""When two answers are the same, and how much a label says of the gain from one to the other."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from slmgate.config.policy import Policy
from slmgate.data.labels import Label
from slmgate.records import SCORE, Example, Generation, Score
from slmgate.runs.tasks import Task
from slmgate.scorers.base import Answer, AskingScorer, Context, Scorer, ScorerSettings
from slmgate.scorers.json_text import NoJsonError, find_json
from slmgate.scorers.loading import load_scorers
from slmgate.scorers.text import answer_of
from slmgate.scorers.validity import Validity

Range = tuple[float, float]

_UNKNOWN: Range = (0.0, 1.0)


class GradedAnswer(NamedTuple):
    """One model's output for one input. It has no `answer` if it failed, overflowed or never left its reasoning."""

    generation: Generation
    answer: Answer | None
    form: Hashable
    validity: dict[str, float]


class Gain(NamedTuple):
    """For each metric, the least and the most that the candidate can have gained on one input.

    `scores` are the baseline's and the candidate's, once a label has settled a disagreement. They are `by_gold` if
    nobody marked the answers.
    """

    ranges: list[Range]
    scores: tuple[float, float] | None = None
    skipped: bool = False
    open: bool = False
    expected: Any = None
    by_gold: bool = False

    @property
    def labelled(self) -> bool:
        return self.scores is not None


class Grader:
    """Applies a task's main scorer without a gold, or with whatever labels there are.

    `metrics` are `score` and the scorer's details. `references` are the task's own labelled
    examples, from which a scorer learns its classes or fields.
    """

    def __init__(self, task: Task, policy: Policy, references: Sequence[Example]) -> None:
        context = Context(task.place / "scorers", task.schema, task.spec.allow_wrapping, references or task.examples)
        self.scorers = load_scorers(task.spec.scorers, context)
        self.scorer: Scorer = self.scorers[0]
        wants_json = task.schema is not None or isinstance(self.scorer, Validity)
        self._validity = Validity(ScorerSettings(type="validity"), context) if wants_json else None
        self.gold_free = list(self._validity.details(task.examples[0])) if self._validity else []
        details = {name for example in references if self.accepts(example) for name in self.scorer.details(example)}
        self.metrics = [SCORE, *sorted(details.union(self.gold_free))]
        faults = set(self.scorer.lower_is_better())
        self.reversed = {metric for metric in self.metrics if metric in faults or policy.sign(metric) < 0}

    def read(self, example: Example, generation: Generation) -> GradedAnswer:
        answer = None if generation.failed else answer_of(generation)
        if not isinstance(answer, Answer):
            return GradedAnswer(generation, None, None, dict.fromkeys(self.gold_free, 0.0))
        validity = self._validity.score(example, answer).details if self._validity else {}
        return GradedAnswer(generation, answer, self.scorer.canonical(example, answer), validity)

    def accepts(self, example: Example) -> bool:
        """Whether the scorer can grade against this example's gold."""
        return self.fault(example) is None

    def fault(self, example: Example) -> str | None:
        """Why the scorer cannot grade against this example's gold."""
        if isinstance(self.scorer, AskingScorer):
            return "a judge scores this task, so mark which answer is right instead"
        try:
            self.scorer.validate(example)
        except ValueError as error:
            return str(error).rstrip(".")
        return None

    def gain(self, example: Example, old: GradedAnswer, new: GradedAnswer, labels: Sequence[Label]) -> Gain:
        """What these labels, oldest first, settle. A later label overrules an earlier one."""
        if old.generation.failed or new.generation.failed:
            return Gain([(-1.0, 1.0)] * len(self.metrics))
        if not differ(old, new):
            return Gain([self._difference(metric, old, new, (0.0, 0.0), (0.0, 0.0)) for metric in self.metrics])
        gold, marks, skipped = None, dict[Hashable, bool](), set[Hashable]()
        for label in labels:
            if label.expected is not None:
                gold, marks = label.expected, {}
            skipped.update(self.scorer.canonical(example, answer) for answer in label.skipped)
            for right, answers in ((False, label.wrong), (True, label.right)):
                marks |= {self.scorer.canonical(example, answer): right for answer in answers}
        sides = (old, new)
        if all(side.form in marks for side in sides if side.answer) or gold is None:
            golds = (self._as_gold(example, side.answer) for side in sides if side.answer and marks.get(side.form))
            gold = next((found for found in golds if found is not None), gold)
        before, after = (self._merits(example, side, gold, marks) for side in sides)
        ranges = [self._difference(metric, old, new, before[metric], after[metric]) for metric in self.metrics]
        if ranges[0][0] == ranges[0][1]:
            return Gain(ranges, (before[SCORE][0], after[SCORE][0]), expected=gold, by_gold=not marks)
        is_skipped = all(side.form in skipped for side in sides if side.answer)
        return Gain(ranges, skipped=is_skipped, open=not is_skipped)

    def _difference(self, metric: str, old: GradedAnswer, new: GradedAnswer, before: Range, after: Range) -> Range:
        if metric in self.gold_free:
            return (new.validity[metric] - old.validity[metric],) * 2
        return after[0] - before[1], after[1] - before[0]

    def _merits(
        self, example: Example, reply: GradedAnswer, gold: Any, marks: dict[Hashable, bool]
    ) -> dict[str, Range]:
        """Each metric's range for one answer, with 1 as the best."""
        if reply.answer is None:
            return dict.fromkeys(self.metrics, (0.0, 0.0))
        if marks.get(reply.form):
            return dict.fromkeys(self.metrics, (1.0, 1.0))
        merits = dict.fromkeys(self.metrics, _UNKNOWN)
        if gold is not None and (score := self.score(replace(example, expected=gold), reply.answer)):
            values = {**score.details, SCORE: score.value}
            for metric in self.metrics:
                # A detail that does not apply to this input counts as right on both sides.
                merit = (
                    1.0 if metric not in values else 1 - values[metric] if metric in self.reversed else values[metric]
                )
                merits[metric] = (merit, merit)
        if reply.form in marks:
            merits[SCORE] = (0.0, 0.0)
        return merits

    def score(self, example: Example, answer: Answer) -> Score | None:
        """The answer's score against this example's gold, or None if the scorer cannot give one."""
        with suppress(Exception):  # A user's scorer that fails says nothing of the answer.
            score = self.scorer.score(example, answer) if self.accepts(example) else None
            if isinstance(score, Score) and all(0 <= value <= 1 for value in (score.value, *score.details.values())):
                return score
        return None

    def _as_gold(self, example: Example, answer: Answer) -> Any:
        """A right answer as the `expected` that gives it full marks, or None if the scorer takes no such form."""
        form = self.scorer.canonical(example, answer)
        forms: list[Any] = [answer.tool_calls, answer.text, None if isinstance(form, tuple) else str(form)]
        if self._validity:
            with suppress(NoJsonError):
                forms.insert(0, find_json(answer.text).value)
        scores = ((gold, self.score(replace(example, expected=gold), answer)) for gold in forms if gold)
        return next((gold for gold, score in scores if score and score.value == 1), None)


def differ(old: GradedAnswer, new: GradedAnswer) -> bool:
    """Whether some gold would score the two differently."""
    return (old.answer is None) != (new.answer is None) or old.form != new.form
