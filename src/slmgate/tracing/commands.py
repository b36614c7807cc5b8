"""The `trace` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import Critical, Json, ShowHeldout, Work, grouped
from slmgate.cli.output import emit

commands = typer.Typer()
_STATUS = {"sound": 0, "harm": 1, "cumulative": 1, "inconclusive": 3}


@commands.command()
@grouped
def trace(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="The stages in order, or one model that `build` made.")
    ],
    work: Work,
    critical: Critical = None,
    llama_cpp: Annotated[Path | None, Option(metavar="FOLDER", help="Your own llama.cpp checkout.")] = None,
    show_heldout: ShowHeldout = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")] = None,
    json: Json = False,
) -> None:
    """Find the step that made a model worse. Exits 1 if there is one."""
    from slmgate.report.saving import write_report
    from slmgate.tracing.views import render_trace_html, show_trace

    found = slmgate.trace(
        *models, critical=critical or (), llama_cpp=llama_cpp, show_heldout=show_heldout, **work.options
    )
    emit(found, json, show_trace)
    if html:
        write_report(html, render_trace_html(found))
    raise typer.Exit(_STATUS[found.outcome])
