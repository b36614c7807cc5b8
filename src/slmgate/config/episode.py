"""A task's `episode` section."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from slmgate.config.policy import Count

Criterion = Literal["answer", "calls", "state"]


class EpisodeSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a conversation is played and graded.

    Attributes:
        score: What must be right in a turn. With several, all must be.
        turns: Which of the user's turns the model answers.
        history: Whose earlier replies the model sees: its own, or the example's.
        max_steps: The most replies of the model to one turn of the user.
        execute: The tools' implementation, as for the `tool_calls` scorer. Without it, the example gives the results.
        arguments: Comparators for the calls' arguments, as for the `tool_calls` scorer.
    """

    score: Criterion | Annotated[tuple[Criterion, ...], Meta(min_length=1)] = "answer"
    turns: Literal["all", "last"] = "all"
    history: Literal["own", "gold"] = "own"
    max_steps: Count = 8
    execute: dict[str, Any] | None = None
    arguments: dict[str, Any] = {}

    @property
    def criteria(self) -> tuple[Criterion, ...]:
        return (self.score,) if isinstance(self.score, str) else self.score
