"""Commands that look back: runs, history, bisect, sql, export, pack and unpack."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import ConfigFile, Critical, Json, ShowHeldout, WorkOptions, grouped
from slmgate.cli.output import emit, printing

commands = typer.Typer()

_RUN = "A run's id, or its first six characters."


@dataclass
class Filters:
    """Filters for stored runs."""

    model: Annotated[str | None, Option(metavar="NAME", help="Only this model. * matches any text.")] = None
    task: Annotated[str | None, Option(metavar="NAME", help="Only this task. * matches any text.")] = None
    since: Annotated[str | None, Option(metavar="DATE", help="Only runs since this date or time, in UTC.")] = None
    config: ConfigFile = None


@commands.command()
@grouped
def runs(
    filters: Filters,
    dataset: Annotated[str | None, Option(metavar="NAME", help="Only this dataset, or NAME@VERSION.")] = None,
    last: Annotated[int | None, Option(min=1, metavar="N", help="Only the newest N.")] = None,
    json: Json = False,
) -> None:
    """List the stored runs, oldest first."""
    from slmgate.report.listings import show_list

    emit(slmgate.list_runs(dataset=dataset, last=last, **vars(filters)), json, show_list)


@commands.command()
@grouped
def history(
    filters: Filters,
    metric: Annotated[str, Option(metavar="NAME", help="Any metric, such as field.currency.")] = "score",
    slice: Annotated[str, Option("--slice", metavar="SLICE", help="Any slice, such as lang:de.")] = "overall",
    example: Annotated[str | None, Option(metavar="ID", help="Follow one example, with its outputs.")] = None,
    rescore: Annotated[
        bool, Option("--rescore", help="Score the old outputs with the current labels and scorers.")
    ] = False,
    scorer: Annotated[str | None, Option(metavar="TYPE", help="Score the old outputs with this scorer.")] = None,
    show_heldout: ShowHeldout = False,
    json: Json = False,
) -> None:
    """Follow a metric across runs, and name the run where it fell."""
    from slmgate.report.listings import show_history

    followed = slmgate.history(
        metric, slice, example=example, rescore=rescore, scorer=scorer, show_heldout=show_heldout, **vars(filters)
    )
    emit(followed, json, show_history)


@commands.command()
@grouped
def bisect(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Checkpoints or run ids in order. The first must be good.")
    ],
    work: WorkOptions,
    metric: Annotated[str | None, Option(metavar="NAME", help="Decide by this metric instead of the gate.")] = None,
    slice: Annotated[
        str | None, Option("--slice", metavar="SLICE", help="Decide by this slice instead of the gate.")
    ] = None,
    critical: Critical = None,
    json: Json = False,
) -> None:
    """Find the first bad checkpoint in a list, by binary search."""
    from slmgate.report.listings import show_bisection

    found = slmgate.bisect(*models, metric=metric, slice=slice, **work.with_critical(critical))
    emit(found, json, show_bisection)
    raise typer.Exit(3 if found.result == "inconclusive" else 0)


@commands.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT over the views runs, outcomes, scores, slices and generations.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write .csv, .parquet or .jsonl instead.")
    ] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Query the store with read-only SQL."""
    from slmgate.config.loading import load_config
    from slmgate.files.tables import write_table
    from slmgate.report.listings import show_query

    result = slmgate.sql(query, show_heldout=show_heldout, config=config)
    if output:
        load_config(config).refuse_overwriting(output)
        write_table(output, result.rows)
    if json or not output:
        emit(result, json, show_query)


@commands.command()
def export(
    run: Annotated[str, Argument(help=_RUN)],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write .jsonl, .csv or .parquet instead.")
    ] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
    _: Annotated[bool, Option("--json", help="Has no effect: an export is always JSON Lines.")] = False,
) -> None:
    """Print a run's examples, outputs and scores as JSON Lines."""
    import msgspec

    from slmgate.report.ci_logs import defused_json

    rows = slmgate.export(run, output=output, show_heldout=show_heldout, config=config)
    if output is None:
        with printing():
            sys.stdout.buffer.writelines(defused_json(msgspec.json.encode(row)) + b"\n" for row in rows)


@commands.command()
def pack(
    runs: Annotated[list[str], Argument(metavar="RUN...", help=_RUN)],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write, NAME.slmpack.")],
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Write runs to one file that another machine can unpack."""
    from slmgate.report.listings import show_list

    emit(slmgate.pack(*runs, output=output, config=config), json, show_list)


@commands.command()
def unpack(
    file: Annotated[Path, Argument(help="A file from `slmgate pack`.")], config: ConfigFile = None, json: Json = False
) -> None:
    """Merge packed runs into the store."""
    from slmgate.report.listings import show_list

    emit(slmgate.unpack(file, config=config), json, show_list)
