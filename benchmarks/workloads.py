"""Prompts with different amounts in common, for the `embedded` benchmark. Most are made from public data."""

import csv
import json
import random
from typing import NamedTuple

from benchmarks.canary import DATA
from slmgate.data.tickets import make_tickets

TICKET_SYSTEM = "Copy the order_id, amount and currency from the ticket into JSON."
_QUESTIONS = [
    "Who is the first problem about?",
    "What is the last problem about?",
    "Which number comes first?",
    "How many problems are there?",
    "Does any problem mention money?",
    "Name one unit that is used.",
    "Which problem is the shortest?",
    "What does the second problem ask for?",
]


class Workload(NamedTuple):
    chats: list[list[dict]]
    max_tokens: int

    def shuffled(self):
        return self._replace(chats=random.Random(0).sample(self.chats, len(self.chats)))


def passages():
    """Eight questions on each of eight passages, each of which is six GSM8K problems."""
    problems = [row["question"] for row in _gsm8k()[:48]]
    texts = ["\n\n".join(problems[start : start + 6]) for start in range(0, 48, 6)]
    return Workload([_turns(f"{text}\n\n{question}") for text in texts for question in _QUESTIONS], 8)


def mmlu(each=10):
    """The first questions of six subjects, each after its subject's five solved ones."""
    chats = []
    for shots in sorted((DATA / "mmlu/dev").glob("*_dev.csv")):
        solved = [text for row in _csv(shots) for text in (_choice(row), row[5])]
        questions = _csv(DATA / "mmlu/test" / shots.name.replace("_dev", "_test"))[:each]
        chats += [_turns(*solved, _choice(row)) for row in questions]
    return Workload(chats, 2)


def tickets(count):
    """Field extraction after three solved tickets, which all prompts share."""
    solved = [text for shot in make_tickets(3, seed=1) for text in (shot["input"], json.dumps(shot["expected"]))]
    system = [{"role": "system", "content": TICKET_SYSTEM}]
    return Workload([system + _turns(*solved, ticket["input"]) for ticket in make_tickets(count, seed=0)], 64)


def unshared(count, max_tokens):
    """Short customer messages and longer math problems in turn. Each is its own system prompt, so nothing is shared."""
    messages = random.Random(0).sample([row[0] for row in _csv(DATA / "banking77/test.csv")[1:]], count // 2)
    pairs = zip(messages, _gsm8k(), strict=False)
    asked = [pair for m, p in pairs for pair in ((m, "Repeat the message."), (p["question"], "Solve it."))]
    return Workload([[{"role": "system", "content": text}, *_turns(order)] for text, order in asked], max_tokens)


def _turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def _choice(row):
    return "\n".join([row[0], *(f"{letter}. {text}" for letter, text in zip("ABCD", row[1:5], strict=True))])


def _csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def _gsm8k():
    return list(map(json.loads, (DATA / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()))
