"""Commands that run models, show runs and build files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from slmgate.cli.options import ConfigFile, Json, Reports, ShowHeldout, WorkOptions, grouped
from slmgate.cli.output import deliver, emit
from slmgate.errors import UsageError

commands = typer.Typer()


@commands.command()
@grouped
def run(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Names from the config, or sources.")],
    work: WorkOptions,
    json: Json = False,
) -> None:
    """Run models on a suite, a task or a file, and rank them."""
    from slmgate.api.run import run
    from slmgate.report.listings import show_runs

    report = run(*models, **work.options)
    emit(report, json, show_runs)
    if any(run.errors for run in report.runs):
        raise typer.Exit(3)


@commands.command()
def show(
    run: Annotated[str, Argument(metavar="ID", help="The id of a run or a decision, or its first six characters.")],
    example: Annotated[
        list[str] | None, Option(metavar="ID", help="Show this example in full. Can be repeated.")
    ] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
    json: Json = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write it as a self-contained HTML file.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a decision as Markdown.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write a decision as JUnit XML.")] = None,
) -> None:
    """Show a stored run with its failed examples, or a stored decision in any report format."""
    from slmgate.api.run import show
    from slmgate.report.listings import show_run
    from slmgate.results.decision import Decision

    found = show(run, examples=example or (), show_heldout=show_heldout, config=config)
    if isinstance(found, Decision):
        deliver(found, Reports(json=json, html=html, markdown=markdown, junit=junit), status=0)
    if markdown or junit:
        raise UsageError(f"--markdown and --junit are for a decision, and {run} is a run. Use --html or --json.")
    if html:
        from slmgate.heldout import one_call
        from slmgate.results.base import write_report
        from slmgate.viewer.runs import run_html

        with one_call(show_heldout):
            write_report(html, run_html(found.run.id, config=config))
    emit(found, json, lambda shown: show_run(shown, bool(example)))
