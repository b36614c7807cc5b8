"""Progress and messages, on standard error."""

import logging
import re
import shutil
import sys

from slmgate.progress import Step, log
from slmgate.report.ci_logs import defused

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LOG_LINES = 15
_TOO_FEW_FOR_A_RATE, _ENOUGH_FOR_A_RATE = 2, 32
_CLEAR_LINE = "\r\x1b[K"


def say(text: str, end: str = "\n") -> None:
    """Escapes control characters, because messages can quote text from files and servers."""
    start = _CLEAR_LINE if sys.stderr.isatty() else ""
    shown = defused(_CONTROL.sub(lambda found: repr(found[0])[1:-1], text))
    print(start + shown, end=end, file=sys.stderr, flush=True)


def describe(step: Step) -> str:
    text = f"{step.label}: {step.done}{' of at most ' if step.may_stop else '/'}{step.total}"
    # The first answers of a batch arrive late and together, so an early rate would be misleading.
    early = step.done <= _TOO_FEW_FOR_A_RATE or step.done < min(step.total / 20, _ENOUGH_FOR_A_RATE)
    if not step.done or ((early or step.may_stop) and not step.last):
        return text
    rate = step.done / max(step.seconds, 1e-6)
    minutes, seconds = divmod(round(step.seconds if step.last else (step.total - step.done) / rate), 60)
    return f"{text}, {rate:,.1f}/s, {minutes}:{seconds:02} {'in all' if step.last else 'left'}"


class _Messages(logging.Handler):
    next_line_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        step: Step | None = getattr(record, "step", None)
        if step is None:
            say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())
        elif step.last:
            say(describe(step))
            self.next_line_at = 0.0
        elif sys.stderr.isatty():
            say(describe(step)[-shutil.get_terminal_size().columns + 1 :], end="")
        elif step.seconds >= self.next_line_at + _SECONDS_BETWEEN_LOG_LINES:
            say(describe(step))
            self.next_line_at = step.seconds


def show_messages() -> None:
    log.handlers = [_Messages()]
    log.setLevel(logging.DEBUG)
    log.propagate = False
