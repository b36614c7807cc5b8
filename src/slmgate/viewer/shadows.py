"""Labels a shadow's disagreements."""

from contextlib import ExitStack
from pathlib import Path

from slmgate.checks.shadow.disagreement import MARKS, Disagreement
from slmgate.checks.shadow.session import Session, reopen
from slmgate.data.labels import Label, stamp_of
from slmgate.errors import UsageError
from slmgate.records import as_text
from slmgate.results.decision import Decision
from slmgate.viewer.queues import Button, QueueItem, QueueProgress
from slmgate.viewer.visit import Redirect, address
from slmgate.wording import count

_BUTTONS = [
    Button("a", "A", "A is right"),
    Button("b", "B", "B is right"),
    Button("t", "both", "Both"),
    Button("n", "neither", "Neither"),
]
_RECORD, _RUN = "Record the decision", "Run the models further"
_STATES = {
    "labels": (
        "note",
        "",
        "Go on. This page says when the labels are enough. A skipped item counts as a loss.",
    ),
    "outputs": ("note", _RUN, "Every disagreement so far has a label. The models must answer more of the traffic."),
    "traffic": ("inconclusive", _RECORD, "This log is too short for a verdict. It takes {more}."),
    "pass": ("pass", _RECORD, "You can stop: the labels rule out a drop beyond the tolerance."),
    "block": ("block", _RECORD, "You can stop: the labels show that the candidate is worse."),
}


class ShadowQueue:
    """The shadow that made a decision, opened again on its log as that is now."""

    def __init__(self, decision: Decision, config: Path | None, by: str) -> None:
        if decision.shadow is None:
            raise UsageError("This decision was not made by `slmgate shadow`.")
        self.title = f"Shadow of {decision.candidate.model} beside {decision.baseline.model}"
        self._decision, self._config, self._by = decision, config, by
        self._log, self._cleanup = Path(decision.shadow.setup.traffic), ExitStack()
        self._opened: tuple[tuple[int, ...], Session] | None = None

    def state(self, item: str = "") -> tuple[QueueItem | None, QueueProgress]:
        session = self._session()
        now = session.progress()
        shown = session.disagreement(item) if item else session.next_disagreement() if now.state == "labels" else None
        tone, action, message = _STATES[now.state]
        more = f"about {count(now.traffic_needed, 'more row')}" if now.traffic_needed else "more rows"
        left = now.labels_left if tone == "note" else 0
        progress = QueueProgress(
            now.labelled, left, message.format(more=more), tone, now.rows, action, skipped=now.skipped
        )
        return _item(session, shown) if shown else None, progress

    def give(self, item: str, seal: str, pressed: str, typed: str, seen: str) -> Label:
        session = self._session()
        if (shown := session.disagreement(item)).seal != seal and pressed:
            raise UsageError("This item has other answers now than this page shows. Reload it.")
        return session.label(shown, right=pressed or None, expected=None if pressed else typed, by=self._by, seen=seen)

    def undo(self, entry: str) -> None:
        self._session().labels.undo(entry, self._by)

    def proceed(self, action: str, value: str) -> Redirect | None:
        session = self._session()
        if action == _STATES[session.progress().state][1] == _RECORD:
            return Redirect(address("decision", id=session.decide().id))
        if action == _RUN:
            session.advance()
        return None

    def close(self) -> None:
        self._opened = None
        self._cleanup.close()

    def _session(self) -> Session:
        stamp = stamp_of(self._log)
        if self._opened is None or self._opened[0] != stamp:
            self.close()
            self._opened = stamp, self._cleanup.enter_context(reopen(self._decision, self._config))
        return self._opened[1]


def _item(session: Session, shown: Disagreement) -> QueueItem:
    (asked, context), label = shown.shown(session.work), session.labels.current().get(shown.key)
    given, said = context | {"Input": asked}, _said(label, shown) if label else ""
    return QueueItem(shown.id, "Which answer is right?", given, shown.texts, _BUTTONS, True, shown.seal, label, said)


def _said(label: Label, shown: Disagreement) -> str:
    if label.expected is not None:
        return as_text(label.expected)
    if any(one and one not in (*label.right, *label.wrong) for one in shown.answers):
        return "a mark on other answers than these"
    marks = tuple(one in label.right for one in shown.answers)
    return next(button.text for button in _BUTTONS if MARKS[button.value.lower()] == marks)
