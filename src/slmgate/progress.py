"""Messages and progress go to the `slmgate` logger; the command line draws them on standard error."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")

log = logging.getLogger("slmgate")


class Step(NamedTuple):
    label: str
    done: int
    total: int
    seconds: float
    last: bool = False
    may_stop: bool = False


def track(items: Iterable[T], label: str, total: int, *, may_stop: bool = False) -> Iterator[T]:
    """Yields the items, and logs progress as a record with a `step`, at most ten times per second.

    With `may_stop`, the work is likely to end well before `total`, so no time is estimated from that.
    """
    started = reported = time.monotonic()
    done = 0

    def report(last: bool = False) -> None:
        step = Step(label, done, total, time.monotonic() - started, last, may_stop)
        log.debug("%s: %d of %d", label, done, total, extra={"step": step})

    report()
    try:
        for item in items:
            done += 1
            if time.monotonic() - reported > 0.1:
                reported = time.monotonic()
                report()
            yield item
    finally:
        report(last=True)
