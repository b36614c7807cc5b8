"""What the labelling screen needs from anything that is labelled on it."""

from typing import Any, NamedTuple, Protocol

from slmgate.results.decision import Row
from slmgate.viewer.visit import Page, Redirect


class Choice(NamedTuple):
    """A button, and the key that presses it."""

    key: str
    value: str
    text: str


class Item(NamedTuple):
    """One thing to label. Nothing in it reveals which model gave which of the `answers`.

    With `typed`, the right answer can be typed in place of a choice.
    """

    id: str
    question: str
    input: Any
    answers: dict[str, str]
    choices: list[Choice]
    expected: str = ""
    typed: bool = False


class Status(NamedTuple):
    """How far the work is. `rows` are the intervals that the labels narrow.

    `action` names a step that can be taken now, and `asks` a value that it needs.
    """

    labelled: int
    left: int | None
    message: str
    finished: bool = False
    rows: tuple[Row, ...] = ()
    action: str = ""
    asks: str = ""


class Queue(Protocol):
    """Each label is on disk when `label` returns."""

    title: str

    def state(self) -> tuple[Item | None, Status]:
        """The next item, unless there is none or no more are needed."""

    def label(self, item: str, choice: str, typed: str) -> None:
        """`typed` counts if there is no `choice`."""

    def undo(self, item: str) -> None: ...

    def proceed(self, value: str) -> Page | Redirect | None:
        """Takes the status's `action`. None leads back to the labelling screen."""

    def close(self) -> None: ...
