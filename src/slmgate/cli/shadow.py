"""The command for a verdict from unlabelled traffic."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from slmgate.cli.options import ConfigFile, Critical, Reports, grouped
from slmgate.cli.output import deliver

commands = typer.Typer()


@commands.command()
@grouped
def shadow(
    model: Annotated[str, Argument(metavar="MODEL", help="The candidate.")],
    traffic: Annotated[Path, Option(metavar="FILE", help="A log of real inputs. It needs no labels.")],
    reports: Reports,
    baseline: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model, or `logged` for the log's own answers. [default: the gate's baseline]"),
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task whose prompt, scorer and policy apply.")] = None,
    scorer: Annotated[str | None, Option(metavar="TYPE", help="Decides whether two answers are the same.")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Rows of {id, expected}, or a filled sheet.")] = None,
    sheet: Annotated[
        Path | None, Option(metavar="FILE", help="Store this sheet's labels, then write the next disagreements to it.")
    ] = None,
    ask: Annotated[
        int | None, Option(min=1, help="How many disagreements to put in the sheet. [default: at most 20]")
    ] = None,
    by: Annotated[str | None, Option(metavar="NAME", help="Who gave the labels. [default: your login name]")] = None,
    critical: Critical = None,
    judge: Annotated[bool, Option("--judge", help="Let the task's calibrated judge label first.")] = False,
    audit: Annotated[float, Option(metavar="SHARE", help="The share of the judge's labels to check.")] = 0.25,
    incidents: Annotated[str | None, Option(metavar="DATASET", help="Add the confirmed losses as incidents.")] = None,
    input: Annotated[str | None, Option("--input", metavar="COL", help="The log's column of inputs.")] = None,
    expected: Annotated[str | None, Option("--expected", metavar="COL", help="The log's column of answers.")] = None,
    slice: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to slice by, as COL:VALUE. Can be repeated.")
    ] = None,
    id: Annotated[str | None, Option("--id", metavar="COL", help="The log's column of ids.")] = None,
    header: Annotated[str | None, Option(metavar="A,B,..", help="Column names, if the table has no header.")] = None,
    worksheet: Annotated[str | None, Option(metavar="NAME", help="The log's sheet, if it is a workbook.")] = None,
    separator: Annotated[str | None, Option(metavar="CHAR", help="The separator of a CSV log, or 'tab'.")] = None,
    rows: Annotated[str | None, Option(metavar="PATH", help="Where the rows are in a JSON or YAML log.")] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="The log's encoding, such as cp1250.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The token limit of every answer.")] = None,
    concurrency: Annotated[int | None, Option(min=1, help="How many requests or sequences run at once.")] = None,
    allow_unpinned: Annotated[
        bool, Option("--allow-unpinned", help="Accept a server whose weights are unknown.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Reuse the outputs of a server with unverified weights.")] = False,
    config: ConfigFile = None,
) -> None:
    """Decide on unlabelled traffic, and label only where the two models differ.

    Exits 0 on proof, 1 on a block, and 3 while it needs labels or traffic.
    """
    from slmgate.api.shadow import shadow
    from slmgate.cli.data import Source

    source = Source(input, expected, slice, id, header, worksheet, separator, encoding, config, rows)
    decision = shadow(
        model,
        baseline,
        traffic=traffic,
        labels=labels,
        sheet=sheet,
        ask=ask,
        by=by,
        critical=critical or (),
        judge=judge,
        audit=audit,
        incidents=incidents,
        task=task,
        scorer=scorer,
        max_tokens=max_tokens,
        concurrency=concurrency,
        allow_unpinned=allow_unpinned,
        resume=resume,
        **source.options,
    )
    deliver(decision, reports)
