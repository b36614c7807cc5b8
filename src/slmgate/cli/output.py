"""Results, on standard output and in report files."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NoReturn, TypeVar

import typer

from slmgate.cli.options import FailOn, Reports
from slmgate.errors import UsageError
from slmgate.report.ci_logs import defused_json

if TYPE_CHECKING:
    from slmgate.results.decision import Decision

T = TypeVar("T")


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """A closed pipe, such as after `head`, must not change the exit status."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def emit(result: T, as_json: bool, show: Callable[[T], None]) -> None:
    """Prints a result as JSON, or in readable form with `show`."""
    import msgspec

    with printing():
        if as_json:
            encoded = msgspec.json.format(msgspec.json.encode(result, enc_hook=os.fspath))
            sys.stdout.buffer.write(defused_json(encoded) + b"\n")
        else:
            show(result)


def exit_status(decision: "Decision", fail_on: FailOn = FailOn.block) -> int:
    return {"pass": 0, "warn": int(fail_on is FailOn.warn), "block": 1, "inconclusive": 3}[decision.decision]


def deliver(decision: "Decision", reports: Reports, status: int | None = None) -> NoReturn:
    """Prints a decision, writes its report files, and exits with its status unless another is given.

    A report that cannot be written or logged turns status 0 into 2. Any other status says more, and stands.
    """
    from slmgate.cli.messages import say

    emit(decision, reports.json, _show)
    status = exit_status(decision, reports.fail_on) if status is None else status
    for write in _report_writers(decision, reports):
        try:
            write()
        except UsageError as error:
            say(f"error: {error}")
            status = status or error.exit_status
    raise typer.Exit(status)


def _show(decision: "Decision") -> None:
    from slmgate.report.terminal import show

    show(decision)


def _report_writers(decision: "Decision", reports: Reports) -> Iterator[Callable[[], object]]:
    from slmgate.results.base import write_report

    if reports.html:
        from slmgate.report.html import render_html

        yield partial(write_report, reports.html, render_html(decision))
    if reports.markdown:
        from slmgate.report.markdown import render_markdown

        yield partial(write_report, reports.markdown, render_markdown(decision))
    if reports.junit:
        from slmgate.report.junit import render_junit

        yield partial(write_report, reports.junit, render_junit(decision, reports.fail_on is FailOn.warn))
    if reports.mlflow:
        from slmgate.api.tracking import log_to_mlflow

        yield partial(log_to_mlflow, decision)
