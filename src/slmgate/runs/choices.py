"""The texts among which a model chooses by likelihood."""

from itertools import pairwise
from string import ascii_uppercase

from slmgate.config.spec import PromptSpec, TaskSpec
from slmgate.data.options import options_of
from slmgate.errors import ConfigError, DataError
from slmgate.records import Choosing, Continuation, Example, Message
from slmgate.runs.tasks import Task
from slmgate.scorers.loading import type_of
from slmgate.scorers.text import normalized, shown, spellings

_MAX_LABELS = 1000


def build_choosing(task: Task, spec: TaskSpec) -> Choosing | None:
    """How a model chooses its answers. `spec` is the task's, with that model's own changes."""
    if (chosen := spec.choosing) is None:
        return None
    _check_generates_nothing(task, spec)
    by_text = chosen.among == "options" and _golds_are_texts(task)
    choosing = Choosing(
        among="option_texts" if by_text else chosen.among if isinstance(chosen.among, str) else "labels",
        labels=() if chosen.uses_options else _labels(task, spec),
        per_character=chosen.per_character,
        delimiter=chosen.delimiter,
    )
    for example in task.examples:
        _check_example(choosing, example, task)
    return choosing


def continuations(choosing: Choosing, example: Example, messages: list[Message]) -> tuple[Continuation, ...]:
    """One for each answer that the model may give to these messages."""
    # "refund" is always more likely than "refund_status", unless the model must also stop after it.
    ends_turn = any(longer.startswith(label) for label, longer in pairwise(sorted(choosing.labels)))
    return tuple(
        Continuation(messages, choosing.delimiter or "", text, label, ends_turn, choosing.per_character)
        for label, text in _choices(choosing, example).items()
    )


def gold_text(choosing: Choosing, example: Example) -> str | None:
    """The text of the right choice, if the example's gold is one of them."""
    gold = normalized(spellings(example.expected)[0])
    return next((text for label, text in _choices(choosing, example).items() if normalized(label) == gold), None)


def _choices(choosing: Choosing, example: Example) -> dict[str, str]:
    """Each answer as the scorer gets it, with the text whose likelihood decides."""
    if choosing.among == "labels":
        return {label: label for label in choosing.labels}
    if choosing.among == "option_texts":
        return {text: text for text in options_of(example)}
    lettered = zip(ascii_uppercase, options_of(example), strict=False)
    return {letter: text if choosing.among == "options" else letter for letter, text in lettered}


def _golds_are_texts(task: Task) -> bool:
    labelled = [example for example in task.dataset.examples if example.expected is not None]
    by_letter = "choice" in map(type_of, task.spec.scorers)
    return not by_letter and all(spellings(example.expected)[0] in options_of(example) for example in labelled)


def _labels(task: Task, spec: PromptSpec) -> tuple[str, ...]:
    """The listed labels, or those of a `label` scorer, or the golds of the whole dataset."""
    assert spec.choosing
    scorers = [scorer for scorer in task.spec.scorers if isinstance(scorer, dict) and type_of(scorer) == "label"]
    listed = spec.choosing.among if isinstance(spec.choosing.among, tuple) else scorers and scorers[0].get("labels")
    written = listed or [e.expected for e in task.dataset.examples if isinstance(e.expected, str | int | float)]
    labels: dict[str, str] = {}
    for text in (spellings(label)[0] for label in written):
        labels.setdefault(normalized(text), text)
    labels.pop("", None)
    if not 2 <= len(labels) <= _MAX_LABELS:
        raise ConfigError(
            f"{task.place / 'choose'}: it needs from 2 to {_MAX_LABELS:,} different labels, and found {len(labels):,}. "
            "You can list them, as in `choose: [positive, negative]`."
        )
    return tuple(sorted(labels.values()))


def _check_generates_nothing(task: Task, spec: TaskSpec) -> None:
    others = {"episode": spec.episode, "constrain": spec.constrain, "grammar": spec.grammar}
    others |= {"repeats": spec.repeats > 1, "decoding.temperature": spec.decoding.temperature > 0}
    for key in filter(others.get, others):
        raise ConfigError(f"{task.place / 'choose'}: a model that chooses generates no text, so `{key}` cannot apply.")


def _check_example(choosing: Choosing, example: Example, task: Task) -> None:
    if example.extra.get("tools"):
        cause = "it has tools, which a model that chooses cannot call"
    elif not (choices := _choices(choosing, example)) or "" in choices.values():
        cause = "`choose` needs its options, and they are missing or one of them is empty"
    elif example.expected is not None and gold_text(choosing, example) is None:
        cause = f"its gold {shown(example.expected)} is not among the choices {shown(list(choices))}"
    else:
        return
    raise DataError(f"{task.dataset.label}, example {example.id!r}: {cause}.")
