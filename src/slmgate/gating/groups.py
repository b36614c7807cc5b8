"""Finds the group of examples in which losses concentrate: by a property that nobody tagged, or by two tags."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations
from math import log, prod
from random import Random
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from slmgate.data.chat import text_of
from slmgate.files.images import images_in, size_of
from slmgate.records import Example
from slmgate.stats.significance import log_enrichment_p

Marks = Callable[[Example], set[str]]
"""The properties that an example has, as phrases that complete "N losses have"."""
Measures = Callable[[Example], dict[tuple[str, str], float]]
"""An example's numbers, each under its two phrases for "at most {}" and "more than {}"."""

_WORD = re.compile(r"[^\W\d_]{2,30}")
_LONGEST_VALUE = 40
_LARGEST_NUMBER = 1e15


def _text(example: Example) -> str:
    if isinstance(example.input, str):
        return example.input
    return "\n".join(map(text_of, example.input))


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of an expected answer, each named with its article."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, path)
    elif path:
        yield f"{'an' if path[0].lower() in 'aeio' else 'a'} {path}", value
    elif value is not None:
        yield "an expected answer", value


def _lengths(example: Example) -> dict[tuple[str, str], float]:
    texts = [(name, value) for name, value in _fields(example.expected) if isinstance(value, str)]
    texts += [("an input", _text(example))] if example.input else []
    return {(f"{name} of at most {{}} characters", f"{name} longer than {{}} characters"): len(v) for name, v in texts}


def _amounts(example: Example) -> dict[tuple[str, str], float]:
    numbers = [(name, v) for name, v in _fields(example.expected) if type(v) in (int, float)]
    return {(f"{name} of at most {{}}", f"{name} above {{}}"): v for name, v in numbers if abs(v) < _LARGEST_NUMBER}


def _digits(example: Example) -> dict[tuple[str, str], float]:
    runs = [len(run) for run in re.findall(r"\d+", _text(example))]
    return {
        ("at most {} digits in the input", "more than {} digits in the input"): sum(runs),
        ("no number of more than {} digits", "a number of more than {} digits in the input"): max(runs, default=0),
    }


def _image_size(example: Example) -> dict[tuple[str, str], float]:
    """Of the largest image, upright."""
    if not (sizes := list(filter(None, map(size_of, images_in(example.input))))):
        return {}
    width, height = max(sizes, key=prod)
    found = {"pixels wide": width, "pixels high": height, "times as high as it is wide": round(height / width, 2)}
    return {(f"an image at most {{}} {how}", f"an image more than {{}} {how}"): value for how, value in found.items()}


def _values(example: Example) -> set[str]:
    return {
        f"{name} that is null" if value is None else f"{name} of {value!r}"
        for name, value in _fields(example.expected)
        if len(str(value)) <= _LONGEST_VALUE
    }


def _characters(example: Example) -> set[str]:
    return {f"{kind} in the input" for kind in map(_kind, set(_text(example))) if kind}


@cache
def _kind(character: str) -> str | None:
    if character.isdigit():
        return "digits"
    if character == "\n":
        return "a line break"
    if not character.isalpha():
        return f"the character {character!r}" if unicodedata.category(character)[0] in "PS" else None
    script = unicodedata.name(character, "unnamed").split()[0]
    if script == "LATIN":
        return "Latin letters" if character.isascii() else "accented letters"
    return f"{script if script == 'CJK' else script.title()} characters"


def _words(example: Example) -> set[str]:
    return {f"the word {word!r} in the input" for word in _WORD.findall(_text(example).lower())}


MARKS: list[Marks] = [_values, _characters, _words]
MEASURES: list[Measures] = [_lengths, _amounts, _digits, _image_size]


FALSE_FIND_RATE = 0.05
_FEWEST = 4
_MOST_CUTS = 40
_MOST_SEARCHED = 3_000


class Group(Struct, frozen=True, kw_only=True):
    """`lost` of the `total_lost` losses, and `size` of the `total` examples, match the `description`.

    With `within`, all four counts are of that slice alone.
    """

    description: str
    lost: int
    size: int
    total_lost: int
    total: int
    within: str | None = None


class _Marked(NamedTuple):
    source: Marks
    description: str

    def holds(self, example: Example) -> bool:
        return self.description in self.source(example)


class _Beyond(NamedTuple):
    source: Measures
    phrases: tuple[str, str]
    cut: float
    above: bool

    @property
    def description(self) -> str:
        return self.phrases[self.above].replace("{}", f"{self.cut:,.10g}")

    def holds(self, example: Example) -> bool:
        value = self.source(example).get(self.phrases)
        return value is not None and (value > self.cut) == self.above


class _Tally(NamedTuple):
    """`hits` of the `size` examples in a group were lost."""

    group: _Marked | _Beyond
    hits: int
    size: int


def find_group(examples: Sequence[Example], lost: Sequence[bool]) -> Group | None:
    """The group with the most surprising share of the losses, if that survives a correction for all groups tried.

    If a slice explains the losses better than any group, the search continues inside that slice. It would not help
    to report that German losses contain the word "bitte".
    """
    losses = [example for example, is_lost in zip(examples, lost, strict=True) if is_lost]
    others = [example for example, is_lost in zip(examples, lost, strict=True) if not is_lost]
    return _search(losses, others, None) if len(losses) >= _FEWEST and others else None


def _search(losses: list[Example], others: list[Example], within: str | None) -> Group | None:
    # Sampling losses and other examples separately keeps the test exact, and the search fast on a large set.
    some_losses, some_others = (Random(0).sample(kind, min(len(kind), _MOST_SEARCHED)) for kind in (losses, others))
    marked, total = len(some_losses), len(some_losses) + len(some_others)
    tried = [
        *(found for marks in MARKS for found in _marked(marks, some_losses, some_others)),
        *(found for measures in MEASURES for found in _beyond(measures, some_losses, some_others)),
    ]
    tagged = list(_marked(_slices, some_losses, some_others))

    def log_p(tally: _Tally) -> float:
        return log_enrichment_p(tally.hits, tally.size, marked, total)

    if not tried:
        return None
    strongest = min(tried, key=log_p)
    corrected = log_p(strongest) + log(len(tried))
    if corrected > log(FALSE_FIND_RATE):
        return None
    if tagged and log_p(rival := min(tagged, key=log_p)) <= corrected:
        tag = rival.group
        inside = f"{within} and {tag.description}" if within else tag.description
        return _search(list(filter(tag.holds, losses)), list(filter(tag.holds, others)), inside)
    best = strongest.group
    hits = sum(map(best.holds, losses))
    return Group(
        description=best.description,
        lost=hits,
        size=hits + sum(map(best.holds, others)),
        total_lost=len(losses),
        total=len(losses) + len(others),
        within=within,
    )


def _slices(example: Example) -> set[str]:
    return set(example.slices)


def _marked(marks: Marks, losses: list[Example], others: list[Example]) -> Iterator[_Tally]:
    hits = Counter(mark for example in losses for mark in marks(example))
    sizes = hits + Counter(mark for example in others for mark in marks(example))
    for mark, size in sorted(sizes.items()):
        if _FEWEST <= size < len(losses) + len(others):
            yield _Tally(_Marked(marks, mark), hits[mark], size)


def _beyond(measures: Measures, losses: list[Example], others: list[Example]) -> Iterator[_Tally]:
    """For each measure and each threshold, the groups below and above it."""
    measured = defaultdict(list)
    for place, example in enumerate(losses + others):
        for phrases, value in measures(example).items():
            measured[phrases].append((value, place < len(losses)))
    for phrases, rows in measured.items():
        values, lost = np.array(rows).T
        cuts = np.unique(values)
        if len(cuts) > _MOST_CUTS:
            cuts = np.unique(np.quantile(values, np.linspace(0, 1, _MOST_CUTS + 1), method="lower"))
        for cut in cuts[:-1].tolist():
            for above, inside in enumerate([values <= cut, values > cut]):
                if (size := int(inside.sum())) >= _FEWEST:
                    yield _Tally(_Beyond(measures, phrases, cut, bool(above)), int(lost[inside].sum()), size)


_MOST_TAGS = 12  # Of one example. The pairs of many more would take long to count.


def crossed_tags(tags: Sequence[Sequence[str]], lost: Sequence[bool]) -> str | None:
    """A sentence on the pair of tags with the most surprising share of the losses, if chance does not explain it.

    Args:
        tags: The slices and the gold labels of each example that could be lost.
        lost: Whether each was lost.
    """
    sizes: Counter[tuple[str, ...]] = Counter()
    hits: Counter[tuple[str, ...]] = Counter()
    for (own, is_lost), count in Counter(zip(map(tuple, tags), lost, strict=True)).items():
        named = sorted(set(own[:_MOST_TAGS]))
        for group in (*combinations(named, 1), *combinations(named, 2)):
            sizes[group] += count
            hits[group] += count * is_lost
    tried = [group for group, size in sizes.items() if len(group) == 2 and size >= _FEWEST]
    total_lost = sum(lost)

    def log_p(group: tuple[str, ...]) -> float:
        return log_enrichment_p(hits[group], sizes[group], total_lost, len(lost))

    def stands_out_in_each(group: tuple[str, ...]) -> bool:
        within = (log_enrichment_p(hits[group], sizes[group], hits[tag,], sizes[tag,]) for tag in group)
        return max(within) < log(FALSE_FIND_RATE / 5)

    found = [group for group in tried if hits[group] >= _FEWEST and stands_out_in_each(group)]
    if not found or log_p(best := min(found, key=log_p)) + log(len(tried)) > log(FALSE_FIND_RATE):
        return None
    return (
        f"{hits[best]:,} of {total_lost:,} losses have both {best[0]} and {best[1]}, against "
        f"{sizes[best] - hits[best]:,} of the {len(lost) - total_lost:,} examples that did not get worse."
    )
