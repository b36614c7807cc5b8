"""The passage and the options of an example, and which option its gold names."""

import random
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from msgspec.structs import replace

from slmgate.data.chat import as_list
from slmgate.data.columns import from_cell, keys_by_name
from slmgate.errors import DataError
from slmgate.progress import log
from slmgate.records import Example

_LIST_KEYS = ("choices", "options", "endings", "answer_choices")
_LETTERED_PREFIXES = ("", "answer", "answer_")  # `answer1` and `answer2` may both be right
_PREFIXES = ("option", "option_", "choice", "choice_", "op", "sol", "ending", "mc_answer")
_NUMBERS = [str(number) for number in range(len(LETTERS) + 2)]
_NUMBERINGS = (list(LETTERS.lower()), _NUMBERS, _NUMBERS[1:])
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:(?:, ?|; ?| )?[A-Z])+")
_NAMES_OTHERS = re.compile(r"(?i:\b(?:above|below|these|both|neither)\b)|\b[A-J]\)?(?:,| and| or| &) \(?[A-J]\b|以上")
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[).:]\s*(.+)", re.DOTALL)


class Options(NamedTuple):
    """The texts, and what the file calls each of them if it gives them labels."""

    texts: list[str]
    labels: list[str]


@lru_cache(maxsize=256)
def option_columns(keys: tuple[str, ...]) -> dict[str, str]:
    """The keys that hold options, each with its label: one list under "", or a column for each option."""
    named = keys_by_name(keys)
    if listed := next((named[name] for name in _LIST_KEYS if name in named), None):
        return {listed: ""}
    for prefix in (*_LETTERED_PREFIXES, *_PREFIXES):
        for numbering in _NUMBERINGS if prefix in _PREFIXES else _NUMBERINGS[:1]:
            count = next((n for n, label in enumerate(numbering) if prefix + label not in named), len(numbering))
            if count >= 2:
                return {named[prefix + label]: label.upper() for label in numbering[:count]}
    return {}


def options_of(example: Example) -> list[str]:
    """The texts of an example's options in their order, or an empty list."""
    return _options(example).texts


def has_too_many_options(example: Example) -> bool:
    """Whether there are more options than letters, so that a prompt cannot list them."""
    return len(_listed(example).texts) > len(LETTERS)


def _options(example: Example) -> Options:
    texts, labels = _listed(example)
    if not 2 <= len(texts) <= len(LETTERS):
        return Options([], [])
    lettered = [match for match in map(_OWN_LABEL.fullmatch, texts) if match]
    if [match[1].upper() for match in lettered] == list(LETTERS[: len(texts)]):
        texts = [match[2] for match in lettered]
    return Options(texts, labels)


def _listed(example: Example) -> Options:
    columns = option_columns(tuple(example.extra))
    given = {label: example.extra[key] for key, label in columns.items()}
    given = from_cell(given[""]) if "" in given else given
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        texts, labels = given["text"], given.get("label") or []
    elif isinstance(given, dict):
        labels = [label for label, text in given.items() if text not in (None, "")]
        texts = [given[label] for label in labels]
    elif isinstance(given, list):
        texts = [option.get("text") if isinstance(option, dict) else option for option in given]
        labels = [option["label"] for option in given if isinstance(option, dict) and "label" in option]
    else:
        return Options([], [])
    if not all(isinstance(text, str | int | float) for text in texts):
        return Options([], [])
    labels = [str(label).upper() for label in labels] if isinstance(labels, list) else []
    return Options([str(text).strip() for text in texts], labels)


def lettered_options(example: Example) -> str:
    """The options as a prompt shows them, one per line."""
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options_of(example), strict=False))


def shuffled(example: Example, draws: random.Random) -> Example:
    """The example with its options in another order, in which the right one has moved.

    It stays as it is where the order has a meaning, where the input lists the options itself,
    or where the gold is a position, whose first number is not known here.
    """
    options, gold = _options(example), _spelt(example.expected)
    texts, labelled = options.texts, _by_label(gold, options)
    right = _by_text(gold, options) if labelled is None else labelled
    if right is None or not isinstance(example.expected, str) or any(map(_NAMES_OTHERS.search, texts)):
        return example
    if isinstance(example.input, str) and all(f" {text}\n" in f"{example.input}\n" for text in texts):
        return example
    order = [place for place in draws.sample(range(len(texts)), len(texts)) if place != right]
    order.insert(draws.choice([place for place in range(len(texts)) if place != right]), right)
    if labelled is not None:
        gold = (options.labels if gold.upper() in options.labels else LETTERS)[order.index(right)]
    return replace(example, expected=gold, extra=example.extra | _columns_with(example, [texts[i] for i in order]))


def _columns_with(example: Example, texts: list[str]) -> dict[str, Any]:
    """The example's columns of options with other texts, in the form that a task's own prompt expects."""
    new = iter(texts)
    old = iter(options_of(example))

    def put(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(put, value))
        if isinstance(value, dict):
            return {key: put(inner) if key == "text" or "text" not in value else inner for key, inner in value.items()}
        # A letter that the text starts with stays in its place.
        return value if value in (None, "") else str(value).strip().removesuffix(next(old)) + next(new)

    columns = option_columns(tuple(example.extra))
    return {key: put(example.extra[key] if label else from_cell(example.extra[key])) for key, label in columns.items()}


def gold_letters(examples: Sequence[Example], dataset: str) -> dict[str, str]:
    """Each gold's letter, or all its letters as `A, C`, by id. It is empty where the golds do not name options.

    A gold of 2 may be a label, a text, or a position from 0 or from 1. The way that fits every example decides.

    Args:
        examples: A whole dataset.
        dataset: Its name, for messages.
    """
    asked = [(e, options) for e in examples if e.expected is not None and (options := _options(e)).texts]
    ways = [_by_label, _by_text, _from_zero, _from_one]
    if any(type(gold) is int for example, _ in asked for gold in as_list(example.expected)):
        ways = [_from_zero, _from_one, _by_text]
    places = {way: [_letters(way, example.expected, options) for example, options in asked] for way in ways}
    best = min(ways, key=lambda way: places[way].count(None))
    misfits = [example for (example, _), place in zip(asked, places[best], strict=True) if place is None]
    if len(misfits) * 2 > len(asked):
        return {}
    if misfits:
        cause = f"its gold {misfits[0].expected!r} names none of its options, or not in the way that the others do"
        raise DataError(f"{dataset}, example {misfits[0].id!r}: {cause}. Correct it, or give the task a `prompt`.")
    if asked and best is _from_zero and None not in places[_from_one]:
        log.warning("%s: the golds are read as positions from 0, so 1 is B. If 1 is A, write them as letters.", dataset)
    return {example.id: place or "" for (example, _), place in zip(asked, places[best], strict=True)}


def _letters(way: Callable[[str, Options], int | None], gold: Any, options: Options) -> str | None:
    if (place := _place(way, _spelt(gold), options)) is not None:
        return LETTERS[place]
    several = from_cell(gold)
    if isinstance(several, str) and _SEVERAL_LETTERS.fullmatch(several):
        several = re.findall("[A-Z]", several)
        if several != sorted(set(several)):  # A word in capitals, or an order to put the options in.
            return None
    places = [_place(way, _spelt(one), options) for one in several] if isinstance(several, list) else []
    if not places or None in places:
        return None
    return ", ".join(sorted({LETTERS[place or 0] for place in places}))


def _place(way: Callable[[str, Options], int | None], gold: str, options: Options) -> int | None:
    """A letter is understood among golds of any form, since reports show letters and corrections copy them."""
    place = way(gold, options)
    return _by_label(gold, options) if place is None and gold.isalpha() else place


def _spelt(gold: Any) -> str:
    return str(gold[0] if isinstance(gold, list) and len(gold) == 1 else gold).strip()


def _by_label(gold: str, options: Options) -> int | None:
    """`B`, `(b)`, or the letter with the option's text after it."""
    whole = _OWN_LABEL.fullmatch(gold)
    label = (whole[1] if whole and whole[2] in options.texts else gold.strip("().")).upper()
    known = options.labels if label in options.labels else list(LETTERS[: len(options.texts)])
    return known.index(label) if label in known[: len(options.texts)] else None


def _by_text(gold: str, options: Options) -> int | None:
    for texts, text in ((options.texts, gold), ([text.casefold() for text in options.texts], gold.casefold())):
        if text in texts:
            return texts.index(text)
    return None


def _position(first: int) -> Callable[[str, Options], int | None]:
    def place(gold: str, options: Options) -> int | None:
        number = re.fullmatch(r"([0-9]{1,2})(\.0)?", gold)
        return int(number[1]) - first if number and 0 <= int(number[1]) - first < len(options.texts) else None

    return place


_from_zero, _from_one = _position(0), _position(1)


PASSAGE_KEYS = (
    *("context", "passage", "contexts", "passages", "article", "paragraph", "story", "flores_passage"),
    *("retrieved_contexts", "retrieval_context"),
)


def passage_of(example: Example) -> str:
    """The text of the example's passage, or of its several passages. It is empty if there is none."""
    named = keys_by_name(tuple(example.extra))
    given = next((example.extra[named[name]] for name in PASSAGE_KEYS if name in named), None)
    texts: list[Any] = given if isinstance(given, list) else [given]
    return "\n\n".join(texts).strip() if all(isinstance(text, str) for text in texts) else ""
