"""Commands that run models, show runs and build files."""

from typing import Annotated

import typer
from typer import Argument, Option

from slmgate.cli.options import ConfigFile, Json, ShowHeldout, Work, grouped
from slmgate.cli.output import emit

commands = typer.Typer()


@commands.command()
@grouped
def run(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Names from the config, or sources.")],
    work: Work,
    json: Json = False,
) -> None:
    """Run models on a suite, a task or a file, and rank them."""
    from slmgate.release.run import run
    from slmgate.report.runs import show_runs

    report = run(*models, **work.options)
    emit(report, json, show_runs)
    if any(run.errors for run in report.runs):
        raise typer.Exit(3)


@commands.command()
def show(
    run: Annotated[str, Argument(help="A run's id, or its first six characters.")],
    example: Annotated[list[str] | None, Option(metavar="ID", help="Show this example whole. Can be repeated.")] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show a stored run: its scores, manifest and failed examples."""
    from slmgate.release.run import show
    from slmgate.report.runs import show_run

    detail = show(run, examples=example or (), show_heldout=show_heldout, config=config)
    emit(detail, json, lambda shown: show_run(shown, bool(example)))
