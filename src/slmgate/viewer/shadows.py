"""Labels a shadow's disagreements."""

from contextlib import ExitStack
from pathlib import Path

from slmgate.results.decision import Decision
from slmgate.shadowing.session import reopen
from slmgate.viewer.queues import Choice, Item, Status
from slmgate.viewer.visit import Redirect, address

_CHOICES = [
    Choice("a", "A", "A is right"),
    Choice("b", "B", "B is right"),
    Choice("t", "both", "Both"),
    Choice("n", "neither", "Neither"),
]
_RECORD = "Record the decision"
_MESSAGES = {
    "labels": "Go on. This page says when the labels are enough. A skipped item counts as the worst case.",
    "outputs": "Every disagreement so far has a label. The models must answer more of the traffic, which takes time.",
    "traffic": "You can stop: this log is too short for a verdict. Run `slmgate shadow` again on a longer one.",
    "pass": "You can stop: the labels rule out a drop beyond the tolerance.",
    "block": "You can stop: the labels show that the candidate is worse.",
}
_ACTIONS = {"labels": "", "outputs": "Run the models further"}


class Disagreements:
    """The shadow that made a decision, opened again."""

    def __init__(self, decision: Decision, config: Path | None, by: str) -> None:
        self.title = f"Shadow of {decision.candidate.model} beside {decision.baseline.model}"
        self._by, self._cleanup = by, ExitStack()
        self._session = self._cleanup.enter_context(reopen(decision, config))

    def state(self) -> tuple[Item | None, Status]:
        progress = self._session.progress()
        waiting = self._session.next_item() if progress.state == "labels" else None
        item = None
        if waiting:
            answers = {"A": waiting.a, "B": waiting.b}
            item = Item(waiting.id, "Which answer is right?", waiting.input, answers, _CHOICES, typed=True)
        finished = progress.state not in _ACTIONS
        return item, Status(
            progress.labelled,
            0 if finished else progress.labels_left,
            _MESSAGES[progress.state],
            finished,
            tuple(progress.rows),
            _ACTIONS.get(progress.state, _RECORD),
        )

    def label(self, item: str, choice: str, typed: str) -> None:
        self._session.label(item, right=choice or None, expected=None if choice else typed.strip(), by=self._by)

    def undo(self, item: str) -> None:
        self._session.undo(item)

    def proceed(self, value: str) -> Redirect | None:
        if self._session.progress().state == "outputs":
            self._session.advance()
            return None
        return Redirect(address("decision", id=self._session.decide().id))

    def close(self) -> None:
        self._cleanup.close()
