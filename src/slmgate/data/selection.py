"""Which examples a run holds, and which are held out."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from slmgate.data.chat import text_of
from slmgate.data.images import image_key
from slmgate.data.options import options_of, passage_of
from slmgate.errors import DataError
from slmgate.records import INCIDENT, Dataset, Example, Split, digest

_TWO_WORDS = re.compile(r"[^\W\d]{2} [^\W\d]{2}|[\u3040-\u30ff\u3400-\u9fff]{4}")


def select(dataset: Dataset, split: Split, limit: int | None) -> list[Example]:
    """The split's examples in their order. A limit keeps every incident, and fills up with a stratified sample."""
    examples = [example for example in dataset.examples if split in ("all", example.split)]
    if not examples:
        cause = "a plain file has only the dev split" if dataset.version is None else "see `slmgate data show`"
        raise DataError(f"{dataset.versioned_name} has no examples in the split {split}: {cause}.")
    if limit is None or limit >= len(examples):
        return examples
    incidents = {example.id for example in examples if INCIDENT in example.slices}
    others = _stratified_order(example for example in examples if example.id not in incidents)
    # However many incidents there are, they never crowd out more than half of the sample.
    chosen = incidents.union(others[: max(limit - len(incidents), limit // 2)])
    return [example for example in examples if example.id in chosen]


def _stratified_order(examples: Iterable[Example]) -> list[str]:
    """Ids in an order where every prefix is a stratified sample, so that a larger limit only adds examples."""
    strata: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for example in examples:
        strata[example.slices].append(example.id)
    places = {}
    for slices, ids in strata.items():
        offset = draw("stratum", *slices)
        for rank, name in enumerate(sorted(ids, key=lambda name: draw("limit", name))):
            places[name] = (rank + offset) / len(ids)
    return sorted(places, key=places.__getitem__)


def draw(*keys: str) -> float:
    """A number in [0, 1) that looks random and depends only on the keys."""
    return int.from_bytes(hashlib.sha256("\0".join(keys).encode()).digest()[:6]) / 2**48


def question_key(example: Example) -> str:
    """A key that is equal for examples with the same question and images, ignoring ids, labels, case and spacing."""
    asked = example.input
    turns = [asked] if isinstance(asked, str) else [text_of(turn) for turn in asked if turn["role"] != "system"]
    return " ".join(" ".join([*turns, image_key(example)]).casefold().split())


def copy_key(example: Example) -> str:
    """The same for copies of one question: the same input and gold, with the same options, tools and other prose."""
    extra = example.extra
    prose = {key: text for key, text in extra.items() if isinstance(text, str) and _TWO_WORDS.search(text)}
    given = [options_of(example), passage_of(example), extra.get("tools"), prose] if extra else []
    turns = [] if isinstance(example.input, str) else example.input
    calls = [turn["tool_calls"] for turn in turns if turn.get("tool_calls")]
    return digest([question_key(example), example.expected, *calls, *filter(None, given)])


def spelt_alike(slices: Iterable[str]) -> list[list[str]]:
    """Groups of names that are probably different spellings of one name."""
    spellings = defaultdict(list)
    for name in sorted(slices):
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    return [names for names in spellings.values() if len(names) > 1]


def check_fewshot(shots: Dataset, evaluated: Dataset) -> None:
    """Rejects few-shot examples that are in any split of the evaluated dataset. The prompt would leak their answers."""
    shown = {_asked(shot): shot for shot in shots.examples}
    questions = {question for question, _ in shown}
    for example in evaluated.examples:
        if question_key(example) in questions and (shot := shown.get(_asked(example))):
            raise DataError(
                f"The few-shot example {shot.id!r} of {shots.versioned_name} is also in the {example.split} split of "
                f"{evaluated.versioned_name}, as {example.id!r}. "
                "Take few-shot examples from data that is never evaluated."
            )


def _asked(example: Example) -> tuple[str, str]:
    """One wording with other options is another question."""
    return question_key(example), digest(options_of(example) or example.extra.get("choices"))
