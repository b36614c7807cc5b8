"""A result as a file, or as the text that the terminal shows."""

import os
from pathlib import Path

import msgspec

from slmgate.errors import UsageError
from slmgate.progress import log
from slmgate.results.decision import Decision
from slmgate.results.sweep import Sweep


def save(result: object, path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    write_report(path, render(result, path))


def render(result: object, path: Path) -> str:
    from slmgate.report.html import render_html, render_sweep_html
    from slmgate.report.junit import render_junit
    from slmgate.report.markdown import render_markdown

    formats = {".json": lambda: as_json(result)}
    if isinstance(result, Decision):
        formats[".html"] = lambda: render_html(result)
        formats[".md"] = lambda: render_markdown(result)
        formats[".xml"] = lambda: render_junit(result)
    if isinstance(result, Sweep):
        formats[".html"] = lambda: render_sweep_html(result)
    if path.suffix.lower() not in formats:
        raise UsageError(f"{path}: the suffix of a saved {type(result).__name__} must be one of {', '.join(formats)}.")
    return formats[path.suffix.lower()]()


def as_json(result: object) -> str:
    return msgspec.json.format(msgspec.json.encode(result, enc_hook=os.fspath)).decode() + "\n"


def write_report(path: Path, text: str) -> None:
    """Writes in place, since the path may be a job summary or a pipe that another program holds open."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"{path}: the report cannot be written: {error.strerror}.") from None
    log.info("Wrote %s", path)


def terminal_text(decision: Decision) -> str:
    """What the command line prints of a decision, without colours."""
    from rich.text import Text

    from slmgate.report.console import console
    from slmgate.report.terminal import show_decision

    with console.capture() as captured:
        show_decision(decision)
    return Text.from_ansi(captured.get()).plain
