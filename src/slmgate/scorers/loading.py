"""From a task's `scorers` to scorers."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from slmgate.errors import ConfigError
from slmgate.plugins import load_plugin
from slmgate.records import SCORE, Example
from slmgate.scorers.base import Context, Scorer
from slmgate.scorers.python import FunctionScorer
from slmgate.settings import convert

ScorerSpec = str | dict[str, Any]


def load_scorers(specs: Sequence[ScorerSpec], context: Context) -> list[Scorer]:
    """The scorers as named, the main one first."""
    specs = specs or [default_type(context.examples)]
    scorers = [load_scorer(spec, replace(context, place=context.place / index)) for index, spec in enumerate(specs)]
    names = [scorer.settings.name for scorer in scorers]
    if len(scorers) > 1 and (None in names or len(set(names)) < len(names)):
        raise ConfigError(f"{context.place}: with several scorers, each needs its own `name`.")
    if len(scorers) > 1 and sum(scorer.settings.main for scorer in scorers) != 1:
        raise ConfigError(f"{context.place}: with several scorers, exactly one needs `main: true`.")
    scorers.sort(key=lambda scorer: not scorer.settings.main)
    if any(scorer.settings.name == SCORE for scorer in scorers[1:]):
        raise ConfigError(f"{context.place}: the name {SCORE!r} is reserved for the main scorer.")
    return scorers


def load_scorer(spec: ScorerSpec, context: Context) -> Scorer:
    if not type_of(spec):
        raise ConfigError(f"{context.place}: a scorer needs a `type`.")
    settings = {"type": spec} if isinstance(spec, str) else spec
    kind: type[Scorer] = FunctionScorer if is_function(spec) else load_plugin("scorer", type_of(spec), context.place)
    return kind(convert(settings, kind.Settings, context.place), context)


def is_function(spec: ScorerSpec) -> bool:
    """Whether a scorer's `spec` holds a function that was passed from Python."""
    return isinstance(spec, dict) and callable(spec.get("function"))


def type_of(spec: ScorerSpec) -> str:
    return spec if isinstance(spec, str) else str(spec.get("type") or "")


def default_type(examples: Sequence[Example]) -> str:
    if any(example.extra.get("check") is not None for example in examples):
        return "check"
    if any(example.extra.get("tools") for example in examples):
        return "tool_calls"
    golds = [example.expected for example in examples if example.expected is not None]
    if any(golds) and all(map(_is_offsets, golds)):
        return "spans"
    if golds and all(map(_is_object, golds)):
        return "fields"
    return "number" if _are_worked_sums(golds) else "exact"


def _are_worked_sums(golds: list[Any]) -> bool:
    """Golds that end as GSM8K's do, in `#### 18`. A Markdown heading starts with the same four signs."""
    if not any(isinstance(gold, str) and "####" in gold for gold in golds):
        return False
    from slmgate.scorers.numerals import amount  # Its patterns take a while to compile.

    endings = [gold.rpartition("####")[2].strip() if isinstance(gold, str) else gold for gold in golds]
    numbers = [end for end in endings if amount(end) is not None and not re.search(r"\n|\d[.)] +\w", str(end))]
    return 2 * len(numbers) > len(golds)


def _is_offsets(gold: Any) -> bool:
    return isinstance(gold, list) and all(
        type(span) is list and list(map(type, span)) == [int, int, str] for span in gold
    )


def _is_object(gold: Any) -> bool:
    """Also a list of objects, and an object that a chat turn or a spreadsheet cell holds as text."""
    if isinstance(gold, str):
        return "".join(gold[:40].split()).startswith(('{"', '[{"', "{}"))
    if isinstance(gold, dict):
        return all(map(_is_object, gold["$any"])) if isinstance(gold.get("$any"), list) else True
    return isinstance(gold, list) and all(isinstance(item, dict) for item in gold)
