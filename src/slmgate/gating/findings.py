"""What a check can say about a requirement."""

from typing import Literal, NamedTuple

from slmgate.results.decision import Level, Row

About = tuple[str | None, str | None, str | None]


class Finding(NamedTuple):
    """Make one with the functions below. Its message leaves out the task, which is put before it.

    Attributes:
        amount: The size of a drop, or by how much a bound was missed. A waiver covers no more than this.
        proved: Whether a drop beyond the tolerance is ruled out.
        final: False if this evidence can never be enough for a promotion.
        about: The task, metric and slice, where they are not the requirement's.
    """

    level: Level | Literal["met"]
    rule: str = ""
    message: str = ""
    amount: float | None = None
    examples: tuple[str, ...] = ()
    proved: bool = False
    final: bool = True
    about: About | None = None

    def on(self, row: Row) -> "Finding":
        """This finding as one about a `row`."""
        return self._replace(about=(row.task, row.metric, row.slice))


def met(amount: float | None = None, *, proved: bool = False, final: bool = True) -> Finding:
    """The requirement holds, unless another finding objects. For the arguments, see `Finding`."""
    return Finding("met", amount=amount, proved=proved, final=final)


def failed(rule: str, message: str, amount: float | None = None, examples: tuple[str, ...] = ()) -> Finding:
    """The requirement is shown not to hold. For the arguments, see `Finding`."""
    return Finding("block", rule, message, amount, examples)


def unsettled(rule: str, message: str, amount: float | None = None, examples: tuple[str, ...] = ()) -> Finding:
    """The evidence does not tell, so the requirement stays open. For the arguments, see `Finding`."""
    return Finding("inconclusive", rule, message, amount, examples)


def warning(rule: str, message: str, examples: tuple[str, ...] = ()) -> Finding:
    """Something to look at before a release, which changes no state. For the arguments, see `Finding`."""
    return Finding("warn", rule, message, examples=examples)


def note(rule: str, message: str) -> Finding:
    """Something that helps to read the decision. For the arguments, see `Finding`."""
    return Finding("note", rule, message)
