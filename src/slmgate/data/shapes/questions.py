"""Shapes of a single question: Alpaca, SQuAD, multiple choice, and a prompt with its completion."""

from collections.abc import Iterator
from typing import Any

from slmgate.data.columns import CHAT_KEYS, RAW_INPUT
from slmgate.data.options import option_columns
from slmgate.data.shapes.row import LeftOutError, Row

COMPLETION_KEYS = ("completion", "target", "output", "response", "reference", "ideal", "ground_truth", "label")
CHOICE_GOLD_KEYS = (
    "answerkey",
    "answer_key",
    "answer_idx",
    "answer_index",
    "correct_answer",
    "label",
    "correct",
    "cop",
)

_CHOICE_INPUT_KEYS = ("query", "question_stem", "ctx", "startphrase", "goal", "sentence", "problem")


def is_alpaca(row: Row) -> bool:
    return row.has("instruction") and not row.columns.input and row.column("input") not in CHAT_KEYS


def read_alpaca(row: Row) -> Iterator[Row]:
    """The instruction, and under it the input if there is one."""
    instruction, given = row.get("instruction"), row.part("input")
    if not isinstance(instruction, str) or isinstance(given, list | dict):
        yield row
        return
    text = "" if given is None else str(given)
    whole = text if instruction in text else f"{instruction}\n\n{text}" if text.strip() else instruction
    yield row.put(input=whole, **({RAW_INPUT: text} if row.column("input") else {}))


def is_squad_article(row: Row) -> bool:
    return row.has("paragraphs") and not row.column("input")


def read_squad_article(row: Row) -> Iterator[Row]:
    """A row for each question, whose input is the paragraph and then the question."""
    article = row.without("paragraphs", "id")
    for paragraph in row.parsed("paragraphs"):
        for qa in paragraph["qas"]:
            context, question = paragraph["context"], qa["question"]
            parts = {"context": context, RAW_INPUT: question, "answers": qa["answers"], "id": qa.get("id")}
            yield article.put(input=f"{context}\n\n{question}", **parts)


def is_extractive(row: Row) -> bool:
    return row.has("answers") and row.column("expected") in (None, "answers")


def read_extractive(row: Row) -> Iterator[Row]:
    """Every accepted answer is gold. SQuAD lists them as objects, and its copy on the Hub as one object of lists."""
    answers = row.parsed("answers")
    listed = answers.get("text") if isinstance(answers, dict) else answers
    if not isinstance(listed, list):
        yield row
        return
    texts = [answer.get("text") if isinstance(answer, dict) else answer for answer in listed]
    if not texts and row.has("context"):
        raise LeftOutError("the question has no answer")
    is_texts = texts and all(isinstance(text, str) for text in texts)
    yield row.put(expected=list(dict.fromkeys(texts))) if is_texts else row


def is_multiple_choice(row: Row) -> bool:
    return bool(option_columns(tuple(row.values))) or row.has("answerkey", "target_scores")


def read_multiple_choice(row: Row) -> Iterator[Row]:
    """Finds the question and the gold. The options stay where they are, for `options_of` to find."""
    question = row.part("input")
    if isinstance(question, dict) and "stem" in question:
        row = row.put(input=question["stem"], choices=question["choices"])
    if isinstance(scores := row.parsed("target_scores"), dict) and scores:
        right = [option for option, score in scores.items() if score == max(scores.values())]
        if len(right) > 1:
            raise LeftOutError("several options are right")
        row = row.put(choices=list(scores)).fill(expected=right[0])
    yield row.fill(input=row.get(*_CHOICE_INPUT_KEYS), expected=row.get(*CHOICE_GOLD_KEYS))


def is_completion(row: Row) -> bool:
    """With two such columns, as a `response` beside the `label` that it was given, the user has to choose."""
    columns = [name for name in COMPLETION_KEYS if row.has(name) and name != row.column("input")]
    return len(columns) == 1 and not row.column("expected") and not row.has("check")


def read_completion(row: Row) -> Iterator[Row]:
    gold: Any = row.get(*(name for name in COMPLETION_KEYS if name != row.column("input")))
    turns = row.parsed(*CHAT_KEYS)
    last = turns[-1] if isinstance(turns, list) and turns and isinstance(turns[-1], dict) else {}
    answered = last.get("role", last.get("from")) in ("assistant", "gpt", "function_call")
    yield row if answered else row.fill(expected=gold)
