"""Turns a task's generations into outcomes, with each of its scorers."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import isfinite
from typing import Any

import msgspec
from msgspec.structs import replace

from slmgate.config.spec import EpisodeSpec
from slmgate.errors import ConfigError, DataError, UsageError
from slmgate.hashing import hashed
from slmgate.records import (
    CORPUS_METRICS,
    EACH_CLASS,
    GOLD_PROBABILITY,
    RECALL,
    SCORE,
    Dialogue,
    Example,
    Generation,
    Identity,
    Outcome,
    Prompting,
    Request,
    Score,
    digest,
)
from slmgate.runs.episodes.grading import FINISHED, VERSION, EpisodeGrader, Gold
from slmgate.runs.episodes.playing import Episodes
from slmgate.runs.model import Model
from slmgate.runs.prompts import build_requests, prompted
from slmgate.runs.rounds import play
from slmgate.runs.tasks import Task
from slmgate.scorers.base import Answer, AskingScorer, Context, Scorer, ScorerSettings, Unscored
from slmgate.scorers.confidence import Confidence, ConfidenceSettings, Derived, GoldProbability
from slmgate.scorers.confusion import recurring_labels
from slmgate.scorers.loading import load_scorers
from slmgate.scorers.text import answer_of
from slmgate.scorers.validity import Validity


class Counting:
    """`names` maps the scorer's own name for each metric to the one that it has in the task."""

    def __init__(self, scorer: Scorer, names: Mapping[str, list[str]]) -> None:
        from slmgate.stats.corpus import Formula

        self._scorer = scorer
        self.source = scorer.settings.name or scorer.settings.type
        self.formulas = {names[own][0]: text for own, text in scorer.corpus_metrics().items()}
        self._used: set[str] = set()
        for own, text in scorer.corpus_metrics().items():
            try:
                self._used |= Formula(text).counts
            except ValueError as error:
                raise ConfigError(f"{scorer.context.place}: the formula of {own!r} cannot be used: {error}.") from None

    def mean(self, repeats: Sequence[Score]) -> dict[str, float] | Unscored:
        """One example's counts, averaged over its repeats."""
        counts: dict[str, float] = defaultdict(float)
        for score in repeats:
            for key, value in score.counts.items():
                # A misspelt count would be 0 in its formula, and on both sides alike.
                if key.partition(".")[0] not in self._used or not isfinite(value):
                    cause = f"which is none of {', '.join(sorted(self._used))}" if isfinite(value) else f"of {value}"
                    return Unscored(f"the {self._scorer.settings.type} scorer gave the count {key!r}, {cause}")
                counts[key] += value / len(repeats)
        return dict(counts)

    def metrics(self, examples: Sequence[Example]) -> set[str]:
        """The metrics' names, with one for each class. The classes are those that an empty answer misses."""
        stems = [name.removesuffix(EACH_CLASS) for name in self.formulas if name.endswith(EACH_CLASS)]
        classes: set[str] = set()
        for example in examples if stems else ():
            with suppress(Exception):  # Scoring the example reports the fault.
                if isinstance(score := self._scorer.score(example, Answer("")), Score):
                    classes.update(key.partition(".")[2] for key in score.counts)
        whole = {name for name in self.formulas if not name.endswith(EACH_CLASS)}
        return whole | {f"{stem}.{name}" for stem in stems for name in classes if name}


_Result = Score | Unscored | None


class Scoring:
    """`model` opens the model that a scorer asks. A pairwise scorer needs both runs, so it gives nothing here."""

    def __init__(self, task: Task, model: Callable[[str], Model]) -> None:
        self._task = task
        context = Context(
            task.place / "scorers", task.schema, task.spec.allow_wrapping, task.dataset.examples, prompted(task)
        )
        self._scorers = load_scorers(task.spec.scorers, context)
        self.asking = [scorer for scorer in self._scorers if isinstance(scorer, AskingScorer)]
        self._models = {scorer: model(scorer.model) for scorer in self.asking}
        self._identities: dict[Scorer, Identity] = {scorer: own.identity for scorer, own in self._models.items()}
        if task.schema is not None and not any(isinstance(scorer, Validity) for scorer in self._scorers):
            self._scorers.append(Validity(ScorerSettings(type="validity"), context))
        self._scorers += _derived(task, self._scorers[0], context)
        self.metrics: set[str] = set()
        # For each scorer, the metric names under which its value (`score`) and its details are reported.
        self._names: dict[Scorer, dict[str, list[str]]] = {}
        self._counting: dict[Scorer, Counting] = {}
        for scorer in self._scorers:
            self._name_metrics(scorer, self._details(scorer) | scorer.corpus_metrics().keys())
            if scorer.corpus_metrics():
                self._counting[scorer] = Counting(scorer, self._names[scorer])
        self.formulas = {name for counting in self._counting.values() for name in counting.formulas}
        self.corpus_metrics = self._corpus_metrics()
        self.metrics = {name for name in self.metrics if not name.endswith(EACH_CLASS)} | self.corpus_metrics
        self.lower_is_better = {
            metric for s in self._scorers for own in s.lower_is_better() for metric in self._names[s].get(own, ())
        }

    def metrics_of(self, scorer: Scorer) -> list[str]:
        """The metrics that hold the scorer's value."""
        return self._names[scorer][SCORE]

    def manifest(self) -> list[dict[str, Any]]:
        manifests = [scorer.manifest() for scorer in self._scorers]
        for scorer, manifest in zip(self._scorers, manifests, strict=True):
            if scorer in self._identities:
                manifest["model"] = hashed(self._identities[scorer])
                # A model may have a prompt of its own, and the judge still sees the task's.
                if scorer.context.prompted:
                    manifest["task_prompt_sha256"] = digest([self._task.spec.system, self._task.spec.prompt])
            if scorer in self._counting:
                manifest[CORPUS_METRICS] = self._counting[scorer].formulas
        # Normalized as storage would do it, so that new and stored outcomes compare equal.
        return msgspec.json.decode(msgspec.json.encode(manifests), type=list[dict[str, Any]])

    def outcomes(self, examples: Sequence[Example], generations: Sequence[list[Generation]]) -> list[Outcome]:
        errors = [next((g.error or "no answer" for g in repeats if g.failed), None) for repeats in generations]
        answers = [
            (example, answer_of(generation))
            for example, repeats, error in zip(examples, generations, errors, strict=True)
            if error is None
            for generation in repeats
        ]
        columns: list[Sequence[_Result]] = []
        for scorer in self._single:
            if isinstance(scorer, Derived):
                columns.append(_derived_column(scorer, answers, columns[0]))
            else:
                columns.append(self._column(scorer, answers))
        outcomes, start = [], 0
        for example, repeats, error in zip(examples, generations, errors, strict=True):
            if error is None:
                results = [column[start : start + len(repeats)] for column in columns]
                outcomes.append(self._outcome(example, repeats, results))
                start += len(repeats)
            else:
                outcomes.append(Outcome(example, repeats, error=error))
        return outcomes

    @cached_property
    def _single(self) -> list[Scorer]:
        pairwise = [scorer for scorer in self.asking if scorer.pairwise]
        return [scorer for scorer in self._scorers if scorer not in pairwise]

    def _corpus_metrics(self) -> set[str]:
        """With one name for each class. Where the policy asks for it, any recurring label has a recall."""
        examples = self._task.examples
        names = {name for counting in self._counting.values() for name in counting.metrics(examples)}
        if self._task.policy.uses_recall and RECALL + EACH_CLASS not in self.metrics:
            labels = recurring_labels([example.expected for example in examples], in_a_sample=True)
            names.update(f"{RECALL}.{label}" for label in labels or ())
        return names

    def _details(self, scorer: Scorer) -> set[str]:
        details: set[str] = set()
        for example in self._task.examples:
            try:
                scorer.validate(example)
            except ValueError as error:
                cause = f"the {scorer.settings.type} scorer cannot grade it: {str(error).rstrip('.')}"
                end = "" if cause.endswith("?") else "."
                raise DataError(f"{self._task.dataset.versioned_name}, example {example.id!r}: {cause}{end}") from None
            details.update(scorer.details(example))
        return details

    def _name_metrics(self, scorer: Scorer, details: set[str]) -> None:
        """If an earlier scorer has a detail of the same name, this one is prefixed with its scorer's name."""
        name = scorer.settings.name
        own = [SCORE] if scorer is self._scorers[0] else []
        if name is not None and name != SCORE:
            own.append(name)
        names = {detail: [f"{name}.{detail}" if detail in self.metrics else detail] for detail in details}
        if name in self.metrics or name in details:
            raise ConfigError(f"{scorer.context.place}: the name {name!r} is already used by another metric.")
        self._names[scorer] = names | {SCORE: list(filter(None, own))}
        self.metrics.update(*self._names[scorer].values())

    def _column(self, scorer: Scorer, answers: list[tuple[Example, Answer | Score]]) -> list[Score | Unscored]:
        asked = [(example, answer) for example, answer in answers if isinstance(answer, Answer)]
        if isinstance(scorer, AskingScorer):
            dialogues = (scorer.grade(example, answer, self._task.name) for example, answer in asked)
            results = iter(play(dialogues, self._models[scorer].generate))
        else:
            results = (_guarded(scorer, example, answer) for example, answer in asked)
        return [
            next(results) if isinstance(answer, Answer) else self._worst(scorer, example, answer)
            for example, answer in answers
        ]

    def _worst(self, scorer: Scorer, example: Example, unanswered: Score) -> Score | Unscored:
        """A missing answer gets the worst score, which is 1 for a metric where lower is better."""
        names = self._names[scorer]
        worst = {own: float(any(map(self._counts_faults, names[own]))) for own in (SCORE, *scorer.details(example))}
        # An empty answer still has a gold to count.
        empty = _guarded(scorer, example, Answer("")) if scorer in self._counting else unanswered
        if isinstance(empty, Unscored):
            return empty
        return Score(worst.pop(SCORE), None, unanswered.reason, unanswered.failure, worst, empty.counts)

    def _counts_faults(self, metric: str) -> bool:
        return metric in self.lower_is_better or self._task.policy.sign(metric) < 0

    def _outcome(self, example: Example, repeats: list[Generation], results: list[Sequence[_Result]]) -> Outcome:
        totals: dict[str, float] = {}
        counts: dict[str, dict[str, float]] = {}
        extracted = reason = failure = None
        for scorer, scores in zip(self._single, results, strict=True):
            if any(score is None for score in scores):
                continue
            names = self._names[scorer]
            for index, score in enumerate(filter(None, scores)):
                if isinstance(score, Unscored):
                    return Outcome(example, repeats, error=score.error)
                for own, value in ((SCORE, score.value), *score.details.items()):
                    if own not in names or not 0 <= value <= 1:
                        return Outcome(example, repeats, error=_misreport(scorer, own, value))
                    for metric in names[own]:
                        totals[metric] = totals.get(metric, 0.0) + value
                if index == 0 and scorer is self._scorers[0]:
                    extracted = score.extracted
                if reason is None and score.reason:
                    reason, failure = _blame(score, repeats[index])
            if counting := self._counting.get(scorer):
                if isinstance(mean := counting.mean([score for score in scores if isinstance(score, Score)]), Unscored):
                    return Outcome(example, repeats, error=mean.error)
                counts[counting.source] = mean
        if len(repeats) > 1:
            totals = {metric: total / len(repeats) for metric, total in totals.items()}
        return Outcome(example, repeats, totals, extracted, reason, failure, counts=counts)


def _derived(task: Task, main: Scorer, context: Context) -> list[Scorer]:
    """The scorers that the task's `confidence` and `choose` add."""
    scorers: list[Scorer] = []
    if spec := task.spec.confidence:
        counts_faults = SCORE in main.lower_is_better() or task.policy.sign(SCORE) < 0
        if task.spec.episode or counts_faults or (isinstance(main, AskingScorer) and main.pairwise):
            raise ConfigError(
                f"{task.place / 'confidence'}: it needs one answer to each example, and a main score that says how "
                "right that answer is. It does not work with episodes, a pairwise judge or a score that counts faults."
            )
        settings = ConfidenceSettings(type="confidence", threshold=spec.threshold, bins=spec.bins)
        scorers.append(Confidence(settings, context))
    if task.spec.choose and not (isinstance(main, AskingScorer) and main.pairwise):
        scorers.append(GoldProbability(ScorerSettings(type=GOLD_PROBABILITY), context))
    return scorers


def _derived_column(
    scorer: Derived, answers: list[tuple[Example, Answer | Score]], main: Sequence[_Result]
) -> list[_Result]:
    return [
        scorer.derive(example, answer if isinstance(answer, Answer) else None, score.value)
        if isinstance(score, Score)
        else score
        for (example, answer), score in zip(answers, main, strict=True)
    ]


def _guarded(scorer: Scorer, example: Example, answer: Answer) -> Score | Unscored:
    try:
        return scorer.score(example, answer)
    except (Exception, SystemExit) as error:  # User code must not set the gate's exit status.
        return Unscored(f"the {scorer.settings.type} scorer raised {type(error).__name__}: {error}")


def _misreport(scorer: Scorer, own: str, value: float) -> str:
    cause = "which is not among its details" if 0 <= value <= 1 else f"of {value}, not a number from 0 to 1"
    return f"the {scorer.settings.type} scorer gave a {own!r} {cause}"


def _blame(score: Score, generation: Generation) -> tuple[str | None, str | None]:
    if generation.finish_reason != "length":
        return score.reason, score.failure
    return f"{score.reason} (the token limit cut the output)", "cut off" if score.extracted is None else score.failure


def scoring_for(task: Task, model: Callable[[str], Model]) -> Scoring:
    """The scoring of any task. `model` opens the model that a scorer asks."""
    return EpisodeScoring(task, task.spec.episode, model) if task.spec.episode else Scoring(task, model)


class EpisodeScoring(Scoring):
    """An example's generations are the steps of its episode. The task's scorers grade each turn's final answer."""

    def __init__(self, task: Task, spec: EpisodeSpec, model: Callable[[str], Model]) -> None:
        context = Context(task.place / "episode")
        self.episodes = Episodes(spec, context)
        self._grader = EpisodeGrader(self.episodes, context, has_scorers=bool(task.spec.scorers))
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
            raise DataError(
                f"{task.dataset.versioned_name}, example {example.id!r} is not a usable episode: {error}."
            ) from None
