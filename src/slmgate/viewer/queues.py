"""What the labelling screen needs from anything that is labelled on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from slmgate.data.labels import Label
from slmgate.results.decision import Row
from slmgate.viewer.visit import Page, Redirect

SKIP = "skip"


class Button(NamedTuple):
    """A label that one press gives, and the key for it."""

    key: str
    value: str
    text: str


class QueueItem(NamedTuple):
    """One thing to label. Nothing in it reveals which model gave which of the `answers`.

    Attributes:
        given: All that the model or the judge saw beside the answers, by its title.
        typed: Whether the right answer can be typed in place of a press.
        seal: Changes with the answers, so that a label is never put on others than those that were shown.
        label: The label that it has, and `said` is that label in words.
    """

    id: str
    question: str
    given: dict[str, Any]
    answers: dict[str, str]
    buttons: list[Button]
    typed: bool = False
    seal: str = ""
    label: Label | None = None
    said: str = ""


class QueueProgress(NamedTuple):
    """How far the work is.

    Attributes:
        tone: `note` while it goes on, and else `pass`, `block` or `inconclusive`.
        rows: The intervals that the labels narrow.
        action: A step that can be taken now. `asks` names a value that it needs.
        skipped: The ids of the items that were skipped, and do not come up again by themselves.
    """

    labelled: int
    left: int | None
    message: str
    tone: str = "note"
    rows: Sequence[Row] = ()
    action: str = ""
    asks: str = ""
    skipped: Sequence[str] = ()


class Queue(Protocol):
    """Items that wait for labels. Each change is on the disk when its method returns."""

    title: str

    def state(self, item: str = "") -> tuple[QueueItem | None, QueueProgress]:
        """The `item` with this id or else the next one, unless there is none or no more are needed."""

    def give(self, item: str, seal: str, pressed: str, typed: str, seen: str) -> Label:
        """Labels an `item` that had this `seal` and the label `seen`. `typed` counts if nothing was `pressed`."""

    def undo(self, entry: str) -> None: ...

    def proceed(self, action: str, value: str) -> Page | Redirect | None:
        """Takes an `action`, if it is still the next step. None leads back to the labelling screen."""

    def close(self) -> None: ...
