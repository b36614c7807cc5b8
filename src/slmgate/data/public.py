"""Public test sets, from the Hugging Face Hub or a local copy, each with a task that fits it."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slmgate.errors import BackendError, DataError, UsageError
from slmgate.files.digests import file_sha256
from slmgate.files.rows import Reading, pyarrow_module, read_rows, row_error
from slmgate.records import Example

_LETTERS = "ABCD"
_MMLU_CSV = Reading(separator=",", columns=("question", *_LETTERS, "answer"))


@dataclass(frozen=True)
class PublicSet:
    """`patterns` find the test split in a folder: first in the Hub's layout, then in the authors' layout."""

    repository: str
    config: str
    patterns: tuple[str, ...]
    read: Callable[[Path], Iterator[dict[str, Any]]]
    task: dict[str, Any]


def _read_gsm8k(path: Path) -> Iterator[dict[str, Any]]:
    for row in read_rows(path):
        question, answer = row.values.get("question"), row.values.get("answer")
        if not isinstance(question, str) or not isinstance(answer, str) or "####" not in answer:
            raise row_error(path, row.line, "a row of GSM8K has a `question`, and an `answer` with ####.")
        yield {"input": question, "expected": answer}


def _read_mmlu(path: Path) -> Iterator[dict[str, Any]]:
    for row in read_rows(path, _MMLU_CSV):
        values = row.values
        question, answer = values.get("question"), values.get("answer")
        choices = values.get("choices") if row.typed else [values[letter.lower()] for letter in _LETTERS]
        letter = _LETTERS[answer] if type(answer) is int and 0 <= answer < len(_LETTERS) else answer
        if (
            not isinstance(question, str)
            or not isinstance(choices, list)
            or len(choices) != 4
            or letter not in [*_LETTERS]
        ):
            raise row_error(path, row.line, "a row of MMLU has a `question`, four `choices` and an `answer`.")
        subject = values.get("subject") or path.stem.removesuffix("_test")
        yield {
            "input": question.strip(),
            "expected": letter,
            "slices": (f"subject:{subject}",),
            "extra": {"choices": [str(choice).strip() for choice in choices]},
        }


PUBLIC_SETS = {
    "gsm8k": PublicSet(
        "openai/gsm8k",
        "main",
        ("main/test-*.parquet", "test-*.parquet", "test.jsonl", "grade_school_math/data/test.jsonl"),
        _read_gsm8k,
        {
            "prompt": "{{ input }}\n\nWork it out step by step. End with a line of the form: #### NUMBER",
            "decoding": {"max_tokens": 512},
            "scorers": ["number"],
        },
    ),
    "mmlu": PublicSet(
        "cais/mmlu",
        "all",
        ("all/test-*.parquet", "test-*.parquet", "test/*_test.csv", "*_test.csv"),
        _read_mmlu,
        {
            "prompt": "{{ input }}\n\n"
            + "".join(f"{letter}. {{{{ choices[{index}] }}}}\n" for index, letter in enumerate(_LETTERS))
            + "\nReply with the letter of the right answer.",
            "decoding": {"max_tokens": 32},
            "scorers": ["choice"],
        },
    ),
}


def draw_public(
    name: str, n: int, seed: int, copy: Path | None, revision: str | None
) -> tuple[list[Example], dict[str, Any]]:
    """A seeded sample of the test split, with ids by position in it, and the record of its source."""
    public = PUBLIC_SETS[name]
    place = copy or _download(public, revision)
    files = next(filter(None, (sorted(place.glob(p)) for p in public.patterns)), []) if place.is_dir() else [place]
    if not files:
        raise DataError(f"{place} holds no test split of {name}. Looked for: {', '.join(public.patterns)}.")
    rows = [row for file in files for row in public.read(file)]
    if not 1 <= n <= len(rows):
        raise UsageError(f"{n:,} examples cannot be drawn from the {len(rows):,} in {place}. Give another --n.")
    indexes = random.Random(seed).sample(range(len(rows)), n)
    origin = {
        "command": "fetch",
        "repository": public.repository,
        "config": public.config,
        "split": "test",
        "revision": None if copy else place.name,
        "files": {file.name: file_sha256(file) for file in files},
        "size": len(rows),
        "seed": seed,
    }
    return [Example(f"{name}-{index}", source=public.repository, **rows[index]) for index in indexes], origin


def _download(public: PublicSet, revision: str | None) -> Path:
    """The folder of a snapshot, whose name is its commit."""
    from huggingface_hub import snapshot_download

    pyarrow_module()
    try:
        folder = snapshot_download(
            public.repository, repo_type="dataset", revision=revision, allow_patterns=public.patterns[0]
        )
    except Exception as error:  # The Hub client also raises its HTTP library's exceptions.
        cause = str(error).strip().partition("\n")[0]
        raise BackendError(
            f"{public.repository} could not be downloaded: {cause} Give a local copy with --from."
        ) from None
    return Path(folder)
