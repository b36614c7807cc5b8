"""Typed entities or slots, scored by F1."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

from slmgate.records import Example, Score
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, expected_of
from slmgate.scorers.span_forms import UNTYPED, Span, read_spans
from slmgate.scorers.text import composed, normalized, shown, user_text

_SPANS_TOLD = 3


class SpansSettings(ScorerSettings, frozen=True, kw_only=True):
    """`key` is where an object holds its spans. `normalize` compares texts as `exact` does with that key."""

    key: str | None = None
    normalize: bool = False


class Spans(Scorer):
    version = 1
    Settings = SpansSettings
    settings: SpansSettings

    def __init__(self, settings: SpansSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._types: dict[str, str] = {}
        for example in context.examples:
            with suppress(ValueError):  # `validate` names the example.
                for span in read_spans(example.expected, user_text(example), settings.key):
                    self._types.setdefault(span.type.casefold(), span.type)

    def corpus_metrics(self) -> Mapping[str, str]:
        return {
            "span_f1": "2 * hits / (gold + said)",
            "span_precision": "hits / said",
            "span_recall": "hits / gold",
            "span_partial_f1": "(2 * hits + near) / (gold + said)",
            "span_f1.*": "2 * hits / (gold + said)",
        }

    def validate(self, example: Example) -> None:
        try:
            self._read(example, expected_of(example))
        except ValueError as error:
            raise ValueError(f"in `expected`, {error}") from None

    def canonical(self, example: Example, answer: Answer) -> Hashable:
        try:
            return tuple(self._read(example, answer.text))
        except ValueError:
            return None

    def score(self, example: Example, answer: Answer) -> Score:
        gold = self._read(example, example.expected)
        counts = Counter(self._count("gold", span) for span in gold)
        counts.update(gold=0)  # An example without spans still counts as one.
        try:
            given = self._read(example, answer.text)
        except ValueError as error:
            return Score(0.0, None, str(error), "unreadable spans" if answer.text else "no answer", counts=dict(counts))
        missed, spare = list(gold), list(given)
        hits = _pair_off(missed, spare, _same)
        counts.update([*(self._count("said", span) for span in given), *(self._count("hits", span) for span in hits)])
        extracted = [{"type": span.type, "text": span.text} for span in given]
        if not missed and not spare:
            return Score(1.0, extracted, counts=dict(counts))
        mistakes = (f"{word} {_listed(spans)}" for word, spans in (("missed", missed), ("added", spare)) if spans)
        reason = "; ".join(mistakes)
        near = _pair_off(missed, spare, _overlaps)
        counts.update(self._count("near", span) for span in near)
        value = 2 * len(hits) / (len(gold) + len(given))
        return Score(value, extracted, reason, _failure(missed, spare), counts=dict(counts))

    def _read(self, example: Example, value: object) -> list[Span]:
        """In one order, with those that have a place first, since they can pair with fewer."""
        form = normalized if self.settings.normalize else composed
        spans = (
            Span(self._types.get(span.type.casefold(), span.type), form(" ".join(span.text.split())), span.place)
            for span in read_spans(value, user_text(example), self.settings.key)
        )
        return sorted(spans, key=lambda span: (span.place is None, span.place or (0, 0), span.type, span.text))

    def _count(self, name: str, span: Span) -> str:
        """A type that the model invented counts in the totals, and gets no row of its own."""
        return f"{name}.{span.type}" if span.type != UNTYPED and span.type.casefold() in self._types else name


def _pair_off(golds: list[Span], givens: list[Span], fit: Callable[[Span, Span], bool]) -> list[Span]:
    """Takes the pairs that fit out of both lists, and returns their golds."""
    paired = []
    for given in list(givens):
        if gold := next((gold for gold in golds if gold.type == given.type and fit(gold, given)), None):
            golds.remove(gold)
            givens.remove(given)
            paired.append(gold)
    return paired


def _same(gold: Span, given: Span) -> bool:
    return gold.place == given.place if gold.place and given.place else gold.text == given.text


def _overlaps(gold: Span, given: Span) -> bool:
    if gold.place and given.place:
        return gold.place[0] < given.place[1] and given.place[0] < gold.place[1]
    return not set(gold.text.casefold().split()).isdisjoint(given.text.casefold().split())


def _failure(missed: list[Span], spare: list[Span]) -> str:
    if {span.text for span in missed} & {span.text for span in spare}:
        return "wrong span type"
    return "missed span" if missed else "extra span" if spare else "wrong span boundary"


def _listed(spans: list[Span]) -> str:
    return ", ".join(f"{span.type[:40]} {shown(span.text)}".strip() for span in spans[:_SPANS_TOLD])
