"""The `trace` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import Critical, Json, ShowHeldout, WorkOptions, grouped
from slmgate.cli.output import emit

commands = typer.Typer()
_STATUS = {"sound": 0, "harm": 1, "cumulative": 1, "inconclusive": 3}


@commands.command()
@grouped
def trace(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="The fine-tune and then its exports, or one model that `build` made."),
    ],
    work: WorkOptions,
    fix: Annotated[Path | None, Option(metavar="PATH", help="Write a mended copy here, and trace that too.")] = None,
    training_data: Annotated[
        Path | None, Option(metavar="FILE", help="The training file, if --data holds other inputs.")
    ] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="The model that was fine-tuned.")] = None,
    sheet: Annotated[Path | None, Option(metavar="FILE", help="Write answers that differ here, to label.")] = None,
    no_answers: Annotated[bool, Option("--no-answers", help="Check only the files and the weights.")] = False,
    critical: Critical = None,
    llama_cpp: Annotated[Path | None, Option(metavar="FOLDER", help="Your own llama.cpp checkout.")] = None,
    show_heldout: ShowHeldout = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")] = None,
    json: Json = False,
) -> None:
    """Check whether an export broke a fine-tune, and mend it. Exits 1 on harm."""
    from slmgate.report.html import render_html
    from slmgate.report.terminal import show
    from slmgate.results.base import write_report

    found = slmgate.trace(
        *models,
        training_data=training_data,
        base=base,
        fix=fix,
        sheet=sheet,
        answers=not no_answers,
        llama_cpp=llama_cpp,
        show_heldout=show_heldout,
        **work.with_critical(critical),
    )
    emit(found, json, show)
    if html:
        write_report(html, render_html(found))
    raise typer.Exit(_STATUS[found.final_outcome])
