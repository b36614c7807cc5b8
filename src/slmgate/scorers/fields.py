"""A JSON answer, field by field."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from slmgate.errors import ConfigError
from slmgate.records import Example, Score
from slmgate.scorers.base import Context, ScorerSettings, expected_of
from slmgate.scorers.comparators import ComparatorSpec
from slmgate.scorers.json_text import NoJsonError, parse_json
from slmgate.scorers.matching import Fault, Matcher, alternatives, is_choice, joined
from slmgate.scorers.text import shown
from slmgate.scorers.validity import Validity
from slmgate.settings import suggest

_FAULTS_TOLD = 4


class FieldsSettings(ScorerSettings, frozen=True, kw_only=True):
    fields: dict[str, ComparatorSpec] = {}
    allow_extra: bool = False


class Fields(Validity):
    version = 3
    Settings = FieldsSettings
    settings: FieldsSettings

    def __init__(self, settings: FieldsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._matcher = Matcher(settings.fields, context.place / "fields", allow_extra=settings.allow_extra)
        self._reject_unknown_fields(context.examples)

    def validate(self, example: Example) -> None:
        self._matcher.validate(_gold(example))

    def details(self, example: Example) -> Iterable[str]:
        gold = _gold(example)
        fields = (f"field.{path}" for path in self._paths(gold))
        return [*super().details(example), *fields, *(_items(path) for path, _, _ in self._lists(gold, None))]

    def _canonical_value(self, value: Any) -> str:
        return self._matcher.canonical(value)

    def _graded(self, example: Example, validity: Score) -> Score:
        gold = _gold(example)
        faults = list(self._matcher.faults(gold, validity.extracted))
        details = validity.details
        for path in self._paths(gold):
            details[f"field.{path}"] = float(not faults or not any(_touches(fault, path) for fault in faults))
        for path, wanted, given in self._lists(gold, validity.extracted):
            details[_items(path)] = self._matcher.share_right(wanted, given, path) if faults else 1.0
        if not faults:
            return Score(1.0, validity.extracted, validity.reason, validity.failure, details)
        reason = "; ".join(filter(None, [*map(str, faults[:_FAULTS_TOLD]), validity.reason]))
        return Score(0.0, validity.extracted, reason, f"{faults[0].kind} field", details)

    def _paths(self, gold: Any, path: str = "") -> Iterator[str]:
        """The fields that get a metric: those of objects at any depth, a list being one field."""
        if isinstance(gold, dict) and not is_choice(gold):
            for key, value in gold.items():
                if not self._matcher.ignores(inner := joined(path, key)):
                    yield inner
                    if isinstance(value, dict):
                        yield from self._paths(value, inner)

    def _lists(self, gold: Any, given: Any, path: str = "") -> Iterator[tuple[str, list[Any], Any]]:
        """Each outermost list of the gold, with its path and what the answer has there."""
        if isinstance(gold, list):
            yield path, gold, given
        elif isinstance(gold, dict) and not is_choice(gold):
            for key, value in gold.items():
                if isinstance(value, dict | list) and not self._matcher.ignores(inner := joined(path, key)):
                    yield from self._lists(value, given.get(key) if isinstance(given, dict) else None, inner)

    def _reject_unknown_fields(self, examples: Sequence[Example]) -> None:
        """A misspelt name would silently leave its field with the exact comparator."""
        unseen = {path for path in self.settings.fields if path != "*" and not self._matcher.ignores(path)}
        known: set[str] = set()
        for example in examples:
            known.update(_every_path(structured(example.expected)))
            if unseen <= known:
                return
        if known:
            path = min(unseen - known)
            place = self.context.place / "fields" / path
            raise ConfigError(f"{place}: no example's `expected` has this field. {suggest(path, known)}")


def structured(expected: Any) -> Any:
    """An object or list, also one that a chat turn or a spreadsheet cell holds as text; else None."""
    if isinstance(expected, str) and expected.lstrip()[:1] in ("{", "["):
        try:
            return parse_json(expected)
        except NoJsonError:
            return None
    return expected if isinstance(expected, dict | list) else None


def _gold(example: Example) -> Any:
    gold = structured(expected_of(example))
    if gold is None:
        raise ValueError(f"`expected` is {shown(example.expected)}, not a JSON object or list")
    return gold


def _items(path: str) -> str:
    return f"items.{path}" if path else "items"


def _every_path(gold: Any, path: str = "") -> Iterator[str]:
    if isinstance(gold, list) or is_choice(gold):
        for item in gold if isinstance(gold, list) else alternatives(gold):
            yield from _every_path(item, path)
    elif isinstance(gold, dict):
        for key, value in gold.items():
            yield joined(path, key)
            yield from _every_path(value, joined(path, key))


def _touches(fault: Fault, path: str) -> bool:
    """Whether the mismatch is inside the field, or the field is inside the mismatched value."""
    if fault.path == path or fault.path.startswith(f"{path}."):
        return True
    return fault.kind != "extra" and (not fault.path or path.startswith(f"{fault.path}."))
