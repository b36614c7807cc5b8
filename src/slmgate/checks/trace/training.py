"""How a fine-tune was prompted in training, as far as its training file shows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slmgate.checks.trace.frames import Frame
from slmgate.checks.trace.packaging import Packaging
from slmgate.data.chat import text_of
from slmgate.data.columns import RAW_INPUT
from slmgate.data.loading import load_examples
from slmgate.files.rows import read_rows
from slmgate.records import Example, as_text

_MOST = 0.9
_SAMPLE = 500
_END = re.compile(r"\s*(<[^<>\s]{1,40}>)\s*$")
# The wording of Stanford's Alpaca, which most tools use for rows with an `instruction`.
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_WITH_INPUT = ", paired with an input that provides further context"


@dataclass(frozen=True)
class Training:
    """A training file, read as conversations.

    Attributes:
        frame: The frame of its prompts, if that is not the chat template's.
        end: The token with which its answers end, if the file shows it.
        is_rendered: Whether `examples` were taken out of rendered text, so that the file cannot be read as usual.
        alternative: Another reading, where the file does not tell which one training used.
    """

    path: Path
    examples: list[Example]
    frame: Frame | None = None
    end: int | None = None
    is_rendered: bool = False
    alternative: Training | None = None

    @property
    def system(self) -> str | None:
        """The system prompt that nearly all rows have."""
        firsts = [example.input[0] for example in self.examples if isinstance(example.input, list)]
        systems = Counter(text_of(turn) for turn in firsts if turn["role"] == "system")
        return next((text for text, count in systems.items() if text and count >= _MOST * len(self.examples)), None)

    @property
    def text(self) -> str:
        """What a sample of the rows say."""
        sample = self.examples[:: len(self.examples) // _SAMPLE + 1]
        return "\n".join(as_text([example.input, example.expected])[:2000] for example in sample)


def read_training(path: Path, source: Packaging, own: Frame | None) -> Training:
    """Reads chats, Alpaca rows, prompts with their completions, or rendered text.

    Args:
        path: The training file.
        source: The fine-tune's tokens.
        own: The frame of its chat template, without a BOS that the tokenizer adds.
    """
    first = next(read_rows(path), None)
    columns = set(first.values if first else ())
    # The usual reader takes a rendered text apart, but keeps nothing of its frame.
    rendered = ["prompt", "completion"] if "completion" in columns else ["text"]
    is_a_test_set = columns & {"expected", "gold", "answer"} and "instruction" not in columns
    if columns.issuperset(rendered) and not is_a_test_set and not columns & {"messages", "conversations"}:
        rows = ([row.values.get(name) for name in rendered] for row in read_rows(path))
        texts = ["".join(map(str, parts)) for parts in rows if all(isinstance(part, str) for part in parts)]
        if found := _from_texts(path, texts, source, own):
            return found
    examples = load_examples(path)
    pairs = [example for example in examples if isinstance(example.input, str) and isinstance(example.expected, str)]
    alpaca = _from_texts(path, [*map(_as_alpaca, pairs)], source, own, 0) if "instruction" in columns else None
    return Training(path, examples, alternative=alpaca if alpaca and alpaca.frame else None)


def _as_alpaca(example: Example) -> str:
    given = str(example.extra.get(RAW_INPUT) or "").strip()
    parts = {"Instruction": example.extra.get("instruction", example.input), "Input": given}
    sections = "".join(f"### {name}:\n{text}\n\n" for name, text in parts.items() if text)
    return f"{_ALPACA.format(_WITH_INPUT if given else '')}\n\n{sections}### Response:\n{example.expected}"


def _from_texts(
    path: Path, texts: Sequence[str], source: Packaging, own: Frame | None, least: float = _MOST / 2
) -> Training | None:
    texts = [source.before_bos(text) for text in texts]
    tokens = {token: number for number, token in source.added.items()}
    for frame in filter(None, (own, Frame.guessed(texts[:_SAMPLE])) if texts else ()):
        examples, ends = [], Counter[int | None]()
        for number, text in enumerate(texts, 1):
            if parts := frame.split(text):
                answer, end = parts[1], None
                while (last := _END.search(answer[-80:])) and last[1] in tokens and not last[1].startswith("</t"):
                    answer, end = answer.removesuffix(last[0]), tokens[last[1]]
                examples.append(Example(f"row-{number}", parts[0], answer.strip() or None))
                ends[end] += 1
        if len(examples) > least * len(texts):
            foreign = None if frame is own else frame
            return Training(path, examples, foreign, ends.most_common(1)[0][0], is_rendered=True)
    return None


def as_rows(examples: Sequence[Example]) -> list[dict[str, Any]]:
    return [{"id": example.id, "input": example.input, "expected": example.expected} for example in examples]
