"""Plays many dialogues with one model, in rounds, so that each round's requests make one batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from slmgate.records import Dialogue, Generation, Request

T = TypeVar("T")


def play(dialogues: Iterable[Dialogue[T]], generate: Callable[[Sequence[Request]], list[Generation]]) -> list[T]:
    """Each dialogue's result, in order.

    Args:
        dialogues: Each yields its next requests, is sent their answers, and returns when it needs no more.
        generate: Answers all the requests of one round.
    """
    results: dict[int, T] = {}
    waiting: list[tuple[int, Dialogue[T], list[Request]]] = []

    def advance(place: int, dialogue: Dialogue[T], answers: list[Generation] | None) -> None:
        try:
            waiting.append((place, dialogue, next(dialogue) if answers is None else dialogue.send(answers)))
        except StopIteration as end:
            results[place] = end.value

    for place, dialogue in enumerate(dialogues):
        advance(place, dialogue, None)
    while waiting:
        asking, waiting = waiting, []
        answers = iter(generate([request for _, _, requests in asking for request in requests]))
        for place, dialogue, requests in asking:
            advance(place, dialogue, list(islice(answers, len(requests))))
    return [results[place] for place in range(len(results))]


def one_round(requests: list[Request]) -> Dialogue[list[Generation]]:
    """The dialogue of an ordinary example, which asks once."""
    return (yield requests)
