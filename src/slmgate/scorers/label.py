"""One label out of a known set, with macro-F1 and each class's precision and recall."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from slmgate.records import Example, Score, as_text
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, expected_of
from slmgate.scorers.json_text import NoJsonError, find_json
from slmgate.scorers.text import normalized, shown, spellings, turns, untagged
from slmgate.settings import suggest

OUTSIDE = "outside_labels"

_KEYS = ("label", "answer", "class", "category", "intent", "sentiment", "classification", "prediction")
_BETWEEN_WORDS = re.compile(r"(?<=\w)[_ -]+(?=\w)")
_CAPTION = re.compile(r"^[\w *#]{1,30}[:：]\**\s*+")


class ClassificationSettings(ScorerSettings, frozen=True, kw_only=True):
    """`labels` are those that an answer may give. By default they are the dataset's own."""

    labels: tuple[str | int | bool, ...] = ()


class Classification(Scorer):
    version = 2
    Settings = ClassificationSettings
    settings: ClassificationSettings

    def __init__(self, settings: ClassificationSettings, context: Context) -> None:
        super().__init__(settings, context)
        golds = (example.expected for example in context.examples if isinstance(example.expected, str | int | float))
        # Spellings that differ only in case or in underscores are one class, under the first of them.
        self._labels: dict[str, str] = {}
        for label in settings.labels or golds:
            self._labels.setdefault(_form(spellings(label)[0]), spellings(label)[0])
        self._labels.pop("", None)

    def corpus_metrics(self) -> Mapping[str, str]:
        return {
            "macro_f1": "mean(2 * hits / (gold + said), gold)",
            "precision.*": "hits / said",
            "recall.*": "hits / gold",
        }

    def details(self, example: Example) -> Iterable[str]:
        return (OUTSIDE,)

    def lower_is_better(self) -> Iterable[str]:
        return (OUTSIDE,)

    def validate(self, example: Example) -> None:
        gold = self._gold(example)
        if self.settings.labels and _form(gold) not in self._labels:
            raise ValueError(f"its label {shown(gold)} is not among `labels`. {suggest(gold, self._labels.values())}")

    def canonical(self, example: Example, answer: Answer) -> str:
        return self._given(answer.text)

    def score(self, example: Example, answer: Answer) -> Score:
        gold, form = self._gold(example), self._given(answer.text)
        given = gold if form == _form(gold) else self._labels.get(form)
        counts = {f"gold.{gold}": 1.0}
        if given is None:
            reason = f"expected {shown(gold)}, got {shown(answer.text)}, which is not one of the labels"
            failure = "outside the labels" if answer.text else "no answer"
            return Score(0.0, answer.text or None, reason, failure, {OUTSIDE: 1.0}, counts)
        counts[f"said.{given}"] = 1.0
        if given == gold:
            return Score(1.0, given, details={OUTSIDE: 0.0}, counts=counts | {f"hits.{gold}": 1.0})
        return Score(0.0, given, f"expected {shown(gold)}, got {shown(given)}", "wrong label", {OUTSIDE: 0.0}, counts)

    def _gold(self, example: Example) -> str:
        if not isinstance(expected := expected_of(example), str | int | float):
            raise ValueError(f"`expected` is {shown(expected)}, not one label. For several labels at once, use `spans`")
        written = spellings(expected)[0]
        return self._labels.get(_form(written), written)

    def _given(self, text: str) -> str:
        """The whole answer, a JSON object's label, or the first line without a caption such as "Intent:"."""
        text = untagged(text)
        if (whole := _form(text)) in self._labels:
            return whole
        with suppress(NoJsonError):
            found = find_json(text)
            if found.alone and isinstance(found.value, dict) and (label := self._in_object(found.value)) is not None:
                return label
        first, *rest = _CAPTION.sub("", turns(text)[0]).splitlines() or [""]
        # An answer that lists several labels has chosen none.
        return whole if {_form(line) for line in rest} & self._labels.keys() - {_form(first)} else _form(first)

    def _in_object(self, value: dict[str, object]) -> str | None:
        """The value under a key that names the label, or the only one that is a label. Two different ones are none."""
        forms = {key: _form(as_text(inner)) for key, inner in value.items()}
        named = {form for key, form in forms.items() if key.casefold() in _KEYS or len(forms) == 1}
        # A number beside other keys may be a confidence, whatever the labels are.
        known = {form for key, form in forms.items() if form in self._labels and isinstance(value[key], str)}
        candidates = named & self._labels.keys() or named or known
        return next(iter(candidates)) if len(candidates) == 1 else None


def _form(label: str) -> str:
    return _BETWEEN_WORDS.sub(" ", normalized(label))
