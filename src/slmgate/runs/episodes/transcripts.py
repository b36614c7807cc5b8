"""An episode's transcript, and the first step at which two transcripts differ."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import Struct

from slmgate.records import Outcome, as_text, digest

_MOST_NAMED = 3
_KEY = "episode.steps"


class Move(Struct, frozen=True, omit_defaults=True):
    """One reply of the model.

    Attributes:
        turn: The number of the user's turn, from 1.
        text: The reply without its reasoning.
        calls: Its calls, as `{"name", "arguments", "result"}`.
        failure: The kind of fault that ended the episode here.
        score: The turn's score, on its last step.
    """

    turn: int
    text: str
    calls: list[dict[str, Any]] = []
    failure: str | None = None
    score: float | None = None


def as_extracted(steps: Sequence[Move]) -> dict[str, Any]:
    """The form in which an outcome holds its transcript, as `extracted`."""
    return {_KEY: msgspec.to_builtins(steps)}


def steps_of(outcome: Outcome) -> list[Move]:
    """The transcript of an outcome, which is empty unless it is an episode's."""
    if isinstance(outcome.extracted, dict) and _KEY in outcome.extracted:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(outcome.extracted[_KEY], list[Move])
    return []


def first_difference(old: Sequence[Move], new: Sequence[Move]) -> int | None:
    """The index of the first step that differs, or None if the transcripts are the same.

    Two models seldom word a reply alike. So replies differ only if their scores do, unless nothing else differs.
    """
    pairs = list(zip_longest(old, new))
    by_deed = (n for n, (one, other) in enumerate(pairs) if not (one and other) or _deed(one) != _deed(other))
    by_words = (n for n, (one, other) in enumerate(pairs) if one and other and one.text != other.text)
    return next(by_deed, next(by_words, None))


def transcript(steps: Sequence[Move], start: int = 0) -> str:
    """The steps from an index on, one per line."""
    lines = []
    for number, step in enumerate(steps[start:], start + 1):
        calls = [
            f"{call['name']}({as_text(call['arguments'])})" + (f" -> {call['result']}" if "result" in call else "")
            for call in step.calls
        ]
        lines.append(f"step {number}: {'; '.join(calls) or step.text or '(empty)'}")
    return "\n".join(lines) or f"(it ended after step {len(steps)})"


def output_of(outcome: Outcome) -> str | None:
    """What to show as an example's output: for an episode, its whole transcript."""
    return transcript(steps) if (steps := steps_of(outcome)) else outcome.output


def explain_losses(losses: Sequence[tuple[Sequence[Move], Sequence[Move]]]) -> Iterator[str]:
    """Says where the lost episodes most often part.

    Args:
        losses: The baseline's and the candidate's steps, for each episode that the candidate lost.
    """
    partings = Counter(_parting(old, new) for old, new in losses if old and new)
    for parting, times in partings.most_common(_MOST_NAMED):
        if parting:
            yield f"In {times:,} of {len(losses):,} lost episodes, the first difference is at {parting}."


def _parting(old: Sequence[Move], new: Sequence[Move]) -> str | None:
    if (at := first_difference(old, new)) is None:
        return None
    one, other = (_action(steps[at]) if at < len(steps) else "has ended" for steps in (old, new))
    if one != other:
        return f"step {at + 1}: the baseline {one}, and the candidate {other}"
    how = "with other arguments" if new[at].calls else "gives a worse reply"
    return f"step {at + 1}: the candidate {f'{other} ' if new[at].calls else ''}{how}"


def _action(step: Move) -> str:
    if step.calls:
        return f"calls {' and '.join(sorted({str(call['name'])[:60] for call in step.calls}))}"
    return f"fails ({step.failure})" if step.failure else "replies to the user"


def _deed(step: Move) -> object:
    """What a step did, whatever the order of its calls."""
    calls = sorted(digest([call["name"], call["arguments"]]) for call in step.calls)
    return calls, None if calls else (step.failure, step.score)
