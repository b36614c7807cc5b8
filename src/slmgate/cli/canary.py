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
class BenchmarkOptions:
    """What to run, and how. A flag overrides the suite's `canary`."""

    suite: Annotated[str | None, Option(metavar="NAME", help="Start from this suite's `canary`.")] = None
    limit: Annotated[int | None, Option(min=1, help="Use at most this many items of each task.")] = None
    fewshot: Annotated[int | None, Option(min=0, help="The number of few-shot examples. [default: the task's]")] = None
    task_folder: Annotated[Path | None, Option(metavar="FOLDER", help="A folder with your own task files.")] = None
    metric: Annotated[str | None, Option(metavar="NAME", help="The metric to compare. [default: the first]")] = None
    block: Annotated[bool, Option("--block", help="Block on a clear drop instead of warning.")] = False
    concurrency: Annotated[int | None, Option(min=1, help="How many requests or sequences run at once.")] = None
    allow_unpinned: Annotated[bool, Option("--allow-unpinned", help="Accept a server whose weights are unknown.")] = (
        False
    )
    resume: Annotated[bool, Option("--resume", help="Continue the last run on a server with unverified weights.")] = (
        False
    )
    config: ConfigFile = None


@commands.command()
@grouped
def canary(
    model: Annotated[str, Argument(metavar="MODEL", help="The candidate: a name from the config, or a source.")],
    benchmarks: BenchmarkOptions,
    reports: Reports,
    baseline: Annotated[
        str | None, Option(metavar="MODEL", help="The model to compare with. [default: slmgate.lock, or the config's]")
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A harness task or group. Can be repeated. [default: hellaswag, arc_easy]"),
    ] = None,
) -> None:
    """Check for a loss of general ability with lm-evaluation-harness."""
    names = [name.strip() for listed in task or () for name in listed.split(",")]
    deliver(slmgate.canary(model, baseline, tasks=names, **vars(benchmarks)), reports)
