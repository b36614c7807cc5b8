"""The requirements of a release, and where a model stands with them."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from slmgate.results.base import PassOrFail
from slmgate.results.waiver import Waiver

State = Literal["failed", "open", "waived", "met"]
Key = tuple[str | None, str, str | None, str | None]


class Requirement(Struct, frozen=True, kw_only=True):
    """One thing that a release must show. It starts as open, and only evidence meets it.

    Attributes:
        task: Its task, or None if it is about the model as a whole.
        check: The check that names and tests it.
        next: A command that brings it nearer to being settled, if there is one.
        waive: For a failure, the command that accepts it.
        message: Why it is in this state.
        rules: The rules of the findings that keep it from being met.
        bound: The limit that it is held to, such as a tolerated drop, a floor or a budget.
        amount: The drop that was measured or, for a floor or a budget, by how much it was missed.
        examples: The ids of the examples that failed, where single examples decide.
        tested: Whether there is any evidence. A command's exit status rests only on what it tested.
        final: Whether the evidence is enough for a promotion: all of the task's examples, or a sequential proof.
        proved: Whether the evidence rules out any drop beyond the tolerance.
        discovered: Whether the evidence brought it up, as it does with one slice of many. The config names the others.
        lifts: The ids of the earlier failures that this evidence overrules.
        decision: The id of the decision that its state comes from.
    """

    task: str | None
    check: str
    metric: str | None = None
    slice: str | None = None
    state: State = "open"
    next: str | None = None
    waive: str | None = None
    message: str = ""
    rules: tuple[str, ...] = ()
    bound: float | None = None
    amount: float | None = None
    examples: tuple[str, ...] = ()
    tested: bool = False
    final: bool = False
    proved: bool = False
    discovered: bool = False
    lifts: tuple[str, ...] = ()
    waiver: Waiver | None = None
    decision: str | None = None

    @property
    def key(self) -> Key:
        return self.task, self.check, self.metric, self.slice

    @property
    def name(self) -> str:
        """Such as `tickets: drop, score, lang:de`."""
        own = ", ".join(filter(None, [self.check, self.metric, self.slice]))
        return f"{self.task}: {own}" if self.task else own

    @property
    def why(self) -> str:
        """Why it is in its state, without its task's name. A met one needs no words."""
        if self.waiver:
            return f"Waived by {self.waiver.by}: {self.waiver.reason}"
        return "" if self.state == "met" else self.message.removeprefix(f"{self.task}: ") or "Not tested here."

    @property
    def is_settled(self) -> bool:
        return self.state in ("met", "waived")


class Status(PassOrFail, frozen=True, kw_only=True):
    """Every requirement for promoting `model`, the failed ones first. It is `ready` if all are met or waived.

    `next` is the command to run first.
    """

    format: int = 1
    model: str
    baseline: str | None
    ready: bool
    requirements: list[Requirement]
    next: str | None = None

    _main_table = "requirements"

    def _faults(self) -> list[str]:
        unsettled = [one for one in self.requirements if not one.is_settled]
        return [f"  {state:8}{text}" for state, text in checklist_lines(unsettled)]


def checklist_lines(requirements: Iterable[Requirement]) -> Iterator[tuple[str, str]]:
    """The `requirements` as lines of a state and a text. Neighbours that are alike share the lines that follow them."""
    for (state, why, step), group in groupby(requirements, lambda one: (one.state, one.why, one.next)):
        yield from ((state, one.name) for one in group)
        if why:
            yield "", f"  {why}"
        if step:
            yield "", f"  next: {step}"
