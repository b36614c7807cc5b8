"""Commands for judges."""

from pathlib import Path
from typing import Annotated

import typer

from slmgate.cli.options import ConfigFile, Json, WorkOptions, grouped

commands = typer.Typer()
judge_commands = typer.Typer(help="Check a model judge against people's labels.", no_args_is_help=True)
commands.add_typer(judge_commands, name="judge")


@judge_commands.command()
def calibrate(
    file: Annotated[Path, typer.Argument(help="Rows of {id, human, judge, judge_swapped}, or a labelled sheet.")],
    judge: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run this judge, and store its calibration.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="The judge's task, if several judges match NAME.")
    ] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="How many requests run at once.")] = None,
    allow_unpinned: Annotated[bool, typer.Option("--allow-unpinned", help="Accept unknown weights.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Reuse the replies of a judge with unverified weights.")
    ] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Measure how well a judge agrees with people."""
    from slmgate.api.judges import judge_calibrate
    from slmgate.cli.output import emit

    calibration = judge_calibrate(
        file, judge, task=task, concurrency=concurrency, allow_unpinned=allow_unpinned, resume=resume, config=config
    )

    def show(_: object) -> None:
        from slmgate.report.terminal import show

        show(calibration)

    emit(calibration, json, show)


@judge_commands.command()
@grouped
def sheet(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Models or run ids whose answers to label.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A new .csv or .jsonl file.")],
    work: WorkOptions,
    pairwise: Annotated[
        bool, typer.Option("--pairwise", help="Write pairs of answers. [default: the mode of the task's judge]")
    ] = False,
    json: Json = False,
) -> None:
    """Write a sheet of outputs for people to label, with the model names hidden."""
    from slmgate.api.judges import judge_sheet
    from slmgate.cli.output import emit

    written = judge_sheet(*models, output=output, pairwise=pairwise, **work.options)

    def show(_: object) -> None:
        from slmgate.report.listings import show_judge_sheet

        show_judge_sheet(written)

    emit(written, json, show)
