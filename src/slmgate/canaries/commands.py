"""The canary's command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import ConfigFile, Reports, grouped
from slmgate.cli.output import deliver

commands = typer.Typer()


@dataclass
class Benchmarks:
    """What to run, and how. A flag wins over the suite's `canary`."""

    suite: Annotated[str | None, Option(metavar="NAME", help="Start from this suite's `canary`.")] = None
    limit: Annotated[int | None, Option(min=1, help="Only the first so many items of each task.")] = None
    fewshot: Annotated[int | None, Option(min=0, help="Solved items to show first. [default: the task's]")] = None
    task_folder: Annotated[Path | None, Option(metavar="FOLDER", help="Task files of your own.")] = None
    metric: Annotated[str | None, Option(metavar="NAME", help="The metric to judge by. [default: the first]")] = None
    block: Annotated[bool, Option("--block", help="Block on a clear drop, and do not only warn.")] = False
    concurrency: Annotated[int | None, Option(min=1, help="Requests or sequences in flight at once.")] = None
    allow_unpinned: Annotated[bool, Option("--allow-unpinned", help="Accept a server of unknown weights.")] = False
    resume: Annotated[bool, Option("--resume", help="Continue the last run on a server that is not verified.")] = False
    config: ConfigFile = None


@commands.command()
@grouped
def canary(
    model: Annotated[str, Argument(metavar="MODEL", help="The candidate: a name from the config, or a source.")],
    benchmarks: Benchmarks,
    reports: Reports,
    baseline: Annotated[
        str | None, Option(metavar="MODEL", help="As for gate. [default: slmgate.lock, or the config's]")
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A harness task or group. Can be repeated. [default: hellaswag, arc_easy]"),
    ] = None,
) -> None:
    """Look for general damage with lm-evaluation-harness."""
    names = [name.strip() for listed in task or () for name in listed.split(",")]
    deliver(slmgate.canary(model, baseline, tasks=names, **vars(benchmarks)), reports)
