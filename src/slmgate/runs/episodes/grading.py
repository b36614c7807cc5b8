"""Grades played episodes: each turn by its final answer, its calls and the state that it leaves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.config.spec import Criterion
from slmgate.records import SCORE, Example, Generation, Outcome, Score
from slmgate.runs.episodes.playing import Episodes, PlayedTurn, State
from slmgate.runs.episodes.script import episode_key, read_turns
from slmgate.runs.episodes.transcripts import Move, as_extracted
from slmgate.scorers.base import Answer, Context
from slmgate.scorers.execution import Executor
from slmgate.scorers.text import shown
from slmgate.scorers.tool_calls import ToolCalls, ToolCallsSettings
from slmgate.settings import convert

VERSION = 1
FINISHED = "episode.finished"

GradeAnswers = Callable[[Sequence[Example], Sequence[list[Generation]]], list[Outcome]]

_EPISODE_KEYS = ("tools", "calls", "state", "expected_state")
_NO_ANSWER = Generation("", "malformed_output")  # Every scorer gives this its worst value.
_NOT_REACHED = Score(0.0, None, "the episode ended before this turn", "not reached")
_NO_GOLD = {"answer": "`expected`", "calls": "`calls`", "state": "`expected_state` or `calls`"}


class Gold(NamedTuple):
    """What one turn is graded against. `answer` and `calls` are examples for their scorers."""

    answer: Example | None
    calls: Example | None
    state: State | None


class EpisodeGrader:
    """Grades the episodes of one task.

    Args:
        episodes: The task's episodes.
        context: Where the `episode` section is written.
        has_scorers: Whether the task names scorers. They may grade a last answer that has no gold, as a judge does.
    """

    def __init__(self, episodes: Episodes, context: Context, *, has_scorers: bool) -> None:
        self._episodes, self._has_scorers = episodes, has_scorers
        settings = {"type": "tool_calls", "arguments": episodes.spec.arguments}
        self._calls = ToolCalls(convert(settings, ToolCallsSettings, context.place), context)

    def validate(self, example: Example) -> list[Gold]:
        """The gold of each turn that is played. Raises ValueError, saying why, if the example cannot be graded."""
        self._episodes.validate(example)
        golds = self._golds(example)
        for criterion in self._episodes.spec.criteria:
            if all(getattr(gold, criterion) is None for gold in golds):
                raise ValueError(f"it has no gold for `score: {criterion}`. That needs {_NO_GOLD[criterion]}")
        for calls in filter(None, (gold.calls for gold in golds)):
            self._calls.validate(calls)
        return golds

    def outcomes(
        self, examples: Sequence[Example], generations: Sequence[list[Generation]], grade_answers: GradeAnswers
    ) -> list[Outcome]:
        """The outcome of each example. All final answers go to `grade_answers` at once, so a judge gets one batch."""
        plays = [self._turns(example, own) for example, own in zip(examples, generations, strict=True)]
        asked = [
            (replace(gold.answer, input=turn.messages), [turn.final])
            if turn and not turn.fault
            else (gold.answer, [_NO_ANSWER])
            for play in plays
            for gold, turn in ([] if isinstance(play, str) else play)
            if gold.answer
        ]
        answers = iter(grade_answers([example for example, _ in asked], [final for _, final in asked]))
        return [
            Outcome(example, own, error=play) if isinstance(play, str) else self._outcome(example, own, play, answers)
            for example, own, play in zip(examples, generations, plays, strict=True)
        ]

    def _golds(self, example: Example) -> list[Gold]:
        turns, tools = read_turns(example), self._episodes.tools
        extra = {key: value for key, value in example.extra.items() if key not in _EPISODE_KEYS}
        earlier_extra = {key: value for key, value in extra.items() if key != "check"}
        start = state = episode_key(example, "state") or {}
        golds = []
        for turn in turns:
            is_last = turn is turns[-1]
            grades_answer = turn.reply is not None or (is_last and (self._has_scorers or "check" in extra))
            answer = replace(example, expected=turn.reply, extra=extra if is_last else earlier_extra)
            calls = replace(example, expected=[{"name": c.name, "arguments": c.arguments} for c in turn.calls or ()])
            grades_calls = turn.calls is not None and bool(example.extra.get("tools"))
            stated = episode_key(example, "expected_state") if is_last else None
            state = tools.replay(turn.calls or (), state) if stated is None else start | stated
            grades_state = tools.executor and (grades_calls or stated is not None)
            golds.append(
                Gold(
                    answer if grades_answer else None, calls if grades_calls else None, state if grades_state else None
                )
            )
        return golds[-len(self._episodes.selected(turns)) :]

    def _turns(self, example: Example, generations: list[Generation]) -> list[tuple[Gold, PlayedTurn | None]] | str:
        """The turns of every repeat with their gold, or why the example has no score."""
        if failed := next((generation for generation in generations if generation.failed), None):
            return failed.error or "no answer"
        golds, turns = self._golds(example), list[tuple[Gold, PlayedTurn | None]]()
        for played in self._episodes.replay(example, generations):
            if played is None:
                return "the outputs end before the episode does"
            turns += zip(golds, [*played, *[None] * (len(golds) - len(played))], strict=True)
        return turns or "no answer"

    def _outcome(
        self,
        example: Example,
        generations: list[Generation],
        turns: list[tuple[Gold, PlayedTurn | None]],
        answers: Iterator[Outcome],
    ) -> Outcome:
        values, steps, wrong = defaultdict[str, list[float]](list), list[Move](), list[Score]()
        graded = [next(answers) if gold.answer else None for gold, _ in turns]
        if error := next((answer.error for answer in graded if answer and answer.error), None):
            return Outcome(example, generations, error=error)
        for (gold, turn), answer in zip(turns, graded, strict=True):
            fault = turn.fault if turn else _NOT_REACHED
            scores = {name: fault or score for name, score in self._scores(gold, turn, answer).items()}
            own = {f"episode.{name}": score.value for name, score in scores.items()}
            for metric, value in ((answer.scores if answer else {}) | own).items():
                if metric != SCORE:
                    values[metric].append(value)
            values[FINISHED].append(float(not fault))
            counted = [scores[name] for name in self._episodes.spec.criteria if name in scores]
            worst = min(counted, key=lambda score: score.value, default=fault)
            if worst:
                values[SCORE].append(worst.value)
            if worst and worst.value < 1:
                where = f"in turn {turn.steps[0].turn}, " if turn and len(read_turns(example)) > 1 else ""
                wrong.append(replace(worst, reason=f"{where}{worst.reason or 'the answer is wrong'}"))
            if turn:
                last = replace(turn.steps[-1], score=worst.value if worst else None)
                steps += [*turn.steps[:-1], last]
        first = next(iter(wrong), Score(1.0))
        means = {metric: fmean(own) for metric, own in values.items()}
        return Outcome(
            example, generations, means, as_extracted(steps), first.reason, first.failure, counts=_summed_counts(graded)
        )

    def _scores(self, gold: Gold, turn: PlayedTurn | None, answer: Outcome | None) -> dict[Criterion, Score]:
        scores: dict[Criterion, Score] = {}
        if answer:
            scores["answer"] = Score(answer.scores[SCORE], None, answer.reason, answer.failure)
        if gold.calls:
            scores["calls"] = self._score_calls(gold.calls, turn) if turn and not turn.fault else _NOT_REACHED
        if gold.state is not None:
            scores["state"] = _score_state(gold.state, turn.state) if turn else _NOT_REACHED
        return scores

    def _score_calls(self, gold: Example, turn: PlayedTurn) -> Score:
        made = [{"name": call["name"], "arguments": call["arguments"]} for step in turn.steps for call in step.calls]
        score = self._calls.score(gold, Answer(turn.steps[-1].text, made or None))
        assert isinstance(score, Score)  # Only a scorer that executes calls can fail.
        return score


def _summed_counts(answers: Sequence[Outcome | None]) -> dict[str, dict[str, float]]:
    """What the turns' answers add to the metrics of the corpus."""
    totals = defaultdict[str, dict[str, float]](dict)
    for answer in filter(None, answers):
        for scorer, counts in answer.counts.items():
            totals[scorer] |= {name: totals[scorer].get(name, 0) + n for name, n in counts.items()}
    return dict(totals)


def _score_state(wanted: State, found: State) -> Score:
    for key in wanted | found:
        if not (key in wanted and key in found and Executor.same(wanted[key], found[key])):
            reason = f"the state's {shown(key)} ends as {shown(found.get(key))}, not as {shown(wanted.get(key))}"
            return Score(0.0, None, reason, "wrong state")
    return Score(1.0)
