"""Keeps held-out text out of all that people read: results, errors and the log.

Every public function runs inside `one_call`. Whoever quotes an example asks `is_hidden` first.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from msgspec.structs import replace

from slmgate.errors import SlmgateError
from slmgate.records import Example, Outcome, as_text

MASK = "[held out]"
# A name that this many examples share is a class of the task, and not the text of an example.
_COMMON_CLASS = 5
_QUOTE, _SHORTEST_VALUE = 24, 4


@dataclass
class _Call:
    reveals: bool = False
    datasets: list[Sequence[Example]] = field(default_factory=list)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextmanager
def one_call(show_heldout: bool = False) -> Iterator[None]:
    """The span of one command or public function. An error that leaves it loses any held-out text that it quotes.

    Args:
        show_heldout: Whether the user asked to see held-out text. That also holds for the calls inside this one.
    """
    token = _call.set(_Call(show_heldout or is_revealed()))
    try:
        yield
    except SlmgateError as error:
        error.args = (masked(str(error)),)
        raise
    finally:
        _call.reset(token)


def is_revealed() -> bool:
    """Whether the user asked to see held-out text."""
    call = _call.get()
    return call is not None and call.reveals


def is_hidden(*examples: Example) -> bool:
    """Whether any of these `examples` must not be quoted."""
    return any(example.split == "heldout" for example in examples) and not is_revealed()


def protect(examples: Sequence[Example]) -> None:
    """Makes a dataset's `examples` known to `masked` until this call ends."""
    if call := _call.get():
        call.datasets.append(examples)


def masked(message: str) -> str:
    """The `message` without what it quotes of the held-out examples that this call has read."""
    call = _call.get()
    examples = [example for dataset in call.datasets for example in dataset] if call and not call.reveals else []
    if not (secret := _texts(example for example in examples if example.split == "heldout")):
        return message
    public = _texts(example for example in examples if example.split != "heldout")
    secret_text, public_text = "\0".join(secret - public), "\0".join(public)
    quoted = [False] * len(message)
    for start in range(len(message) - _QUOTE + 1):
        if (part := message[start : start + _QUOTE]) in secret_text and part not in public_text:
            quoted[start : start + _QUOTE] = [True] * _QUOTE
    for value in secret - public:
        if len(value) >= _SHORTEST_VALUE and value in message:
            for found in re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", message):
                quoted[found.start() : found.end()] = [True] * len(value)
    return re.sub("\0+", MASK, "".join("\0" if gone else char for char, gone in zip(message, quoted, strict=True)))


def _texts(examples: Iterable[Example]) -> set[str]:
    """Each input and gold, as it is and as JSON would quote it."""
    values = []
    for example in examples:
        turns = [example.input] if isinstance(example.input, str) else [turn.get("content") for turn in example.input]
        values += [as_text(value) for value in (*turns, example.expected) if value is not None]
    return {*values, *(json.dumps(value)[1:-1] for value in values)}


def veiled(outcomes: Sequence[Outcome], aliases: dict[str, str]) -> list[Outcome]:
    """The `outcomes` with nothing of a held-out example in an error or in the name of a class.

    Args:
        outcomes: One side's outcomes.
        aliases: What `class_aliases` gave for them.
    """
    return [_veiled(one, aliases) if one.example.split == "heldout" else one for one in outcomes]


def as_shown(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """One run's `outcomes` for a summary: `veiled`, unless the user asked to see held-out text."""
    if is_revealed() or not any(outcome.example.split == "heldout" for outcome in outcomes):
        return list(outcomes)
    return veiled(outcomes, class_aliases((outcome.example, counted_classes(outcome)) for outcome in outcomes))


def _veiled(outcome: Outcome, aliases: dict[str, str]) -> Outcome:
    if outcome.error and ":" in outcome.error:  # Our own words end at the colon, and a scorer's or server's follow.
        outcome = replace(outcome, error=f"{outcome.error.partition(':')[0]}: {MASK}")
    if not aliases:
        return outcome

    def renamed(key: str) -> str:
        count, _, name = key.partition(".")
        return f"{count}.{aliases[name]}" if name in aliases else key

    counts = {scorer: {renamed(key): n for key, n in own.items()} for scorer, own in outcome.counts.items()}
    return replace(outcome, counts=counts)


def class_aliases(members: Iterable[tuple[Example, Collection[str]]], named: Collection[str] = ()) -> dict[str, str]:
    """Another name for each class that only a few held-out examples have.

    Args:
        members: Each example, with the classes that it expects or was given.
        named: Metrics that the user has named, whose classes are no secret.
    """
    public = {metric.rpartition(".")[2] for metric in named}
    first: dict[str, str] = {}
    sizes: Counter[str] = Counter()
    for example, classes in members:
        if example.split != "heldout":
            public.update(classes)
        for place, name in enumerate(sorted(classes)):
            first.setdefault(name, f"{example.id}#{place + 1}")
            sizes[name] += 1
    return {
        name: f"[held out {id}]" for name, id in first.items() if name not in public and sizes[name] < _COMMON_CLASS
    }


def counted_classes(*outcomes: Outcome) -> set[str]:
    """The classes that the scorers counted in these `outcomes` of one example."""
    keys = (key for outcome in outcomes for counts in outcome.counts.values() for key in counts)
    return {key.partition(".")[2] for key in keys} - {""}
