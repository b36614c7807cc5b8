"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

if TYPE_CHECKING:
    from slmgate.runs.options import RunOptions

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ConfigFile = Annotated[
    Path | None, Option("--config", help="The config file. [default: slmgate.yaml in this folder or a parent]")
]
Critical = Annotated[
    list[str] | None, Option(metavar="SLICE", help="A slice that can block the release. Can be repeated.")
]
Target = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="The device to run on: ssh://USER@HOST, adb://SERIAL or a name from the config."),
]
ShowHeldout = Annotated[bool, Option("--show-heldout", help="Show held-out examples too.")]


class SplitChoice(StrEnum):
    dev = "dev"
    heldout = "heldout"
    all = "all"


class FailOn(StrEnum):
    block = "block"
    warn = "warn"


@dataclass
class WorkOptions:
    """What to run, and how."""

    suite: Annotated[str | None, Option(metavar="NAME", help="A suite from the config.")] = None
    task: Annotated[str | None, Option(metavar="NAME", help="One task from the config.")] = None
    data: Annotated[str | None, Option(metavar="FILE", help="A file or released dataset; needs no config.")] = None
    scorer: Annotated[str | None, Option(metavar="TYPE", help="The scorer for --data.")] = None
    split: Annotated[SplitChoice | None, Option(help="The examples to use. [default: the suite's, or dev]")] = None
    limit: Annotated[int | None, Option(min=1, help="At most this many examples of each task.")] = None
    max_tokens: Annotated[int | None, Option(min=1, help="The token limit of every answer.")] = None
    concurrency: Annotated[int | None, Option(min=1, help="How many requests or sequences run at once.")] = None
    allow_unpinned: Annotated[bool, Option("--allow-unpinned", help="Accept a server whose weights are unknown.")] = (
        False
    )
    resume: Annotated[bool, Option("--resume", help="Continue the last run on a server with unverified weights.")] = (
        False
    )
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Generate on this Dask scheduler's workers.")] = None
    target: Target = None
    config: ConfigFile = None

    @property
    def options(self) -> "RunOptions":
        return cast("RunOptions", {**vars(self), "split": self.split and self.split.value})

    def with_critical(self, critical: list[str] | None) -> "RunOptions":
        """The options of a command that also has --critical."""
        return self.options | {"critical": critical}


@dataclass
class Reports:
    """Where a decision goes, and which decisions fail the command."""

    json: Json = False
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")] = None
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write Markdown for a pull request.")] = None
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None
    mlflow: Annotated[bool, Option("--mlflow", help="Log the decision and its report to MLflow.")] = False
    fail_on: Annotated[FailOn, Option(help="Exit 1 on this decision or a worse one.")] = FailOn.block


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a group of options as one parameter, such as `work: Work`."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    flat = [p for name, p in parameters.items() if name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    gather.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gather.__annotations__ = {p.name: p.annotation for p in flat}
    return gather
