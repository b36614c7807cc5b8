"""The commands that decide: gate, compare and plan."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option

from slmgate.cli.options import ConfigFile, Critical, Json, Reports, ShowHeldout, WorkOptions, grouped

commands = typer.Typer()

_SIDE = "A run id, a packed run, rows of {id, score, slices}, an export, or a log of lm-eval or Inspect."


class Method(StrEnum):
    auto = "auto"
    bootstrap = "bootstrap"


@dataclass
class Bounds:
    """Keys of the config's `gate`, for use without a config."""

    max_drop: Annotated[float | None, Option(min=0, max=1, help="The largest tolerated drop. [default: 0.02]")] = None
    min_slice: Annotated[
        int | None, Option(min=1, help="The minimum number of examples for a verdict. [default: 50]")
    ] = None
    max_false_block: Annotated[
        float | None, Option(min=0, max=1, help="The accepted chance of blocking an equally good model. [default: 0.1]")
    ] = None
    max_unproven_drop: Annotated[
        float | None,
        Option(min=0, max=1, help="The drop that must be ruled out overall. 1 turns that off. [default: 0.1]"),
    ] = None
    strict: Annotated[
        bool, Option("--strict", help="Pass only if every critical row rules out a drop above --max-drop.")
    ] = False
    method: Annotated[
        Method | None, Option(help="The interval method. `bootstrap` uses the plain bootstrap for every row.")
    ] = None
    metric: Annotated[list[str] | None, Option(metavar="NAME", help="An extra metric to gate. Can be repeated.")] = None
    lower_is_better: Annotated[
        list[str] | None, Option(metavar="NAME", help="A metric, such as score, where lower is better.")
    ] = None
    range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="The scale of the score. [default: 0 1]")
    ] = None

    @property
    def policy(self) -> dict[str, Any]:
        keys = {
            "max_drop": self.max_drop,
            "min_slice": self.min_slice,
            "max_false_block": self.max_false_block,
            "max_unproven_drop": self.max_unproven_drop,
            "strict": self.strict or None,
            "method": self.method and self.method.value,
            "metrics": self.metric or None,
            "lower_is_better": self.lower_is_better or None,
            "ranges": self.range and {"score": self.range},
        }
        return {key: value for key, value in keys.items() if value is not None}


@dataclass
class FileKeys:
    """The keys under which another tool's file stores ids, scores and slices."""

    id_key: Annotated[str | None, Option(metavar="KEY", help="The key of a row's id. Use a.b for a nested key.")] = None
    score_key: Annotated[str | None, Option(metavar="KEY", help="The key, or the log's metric, to take as score.")] = (
        None
    )
    slice_keys: Annotated[
        list[str] | None, Option("--slice-key", metavar="KEY", help="A key whose values are slices. Can be repeated.")
    ] = None
    cluster_key: Annotated[
        str | None, Option(metavar="KEY", help="The key that groups related examples, such as a document id.")
    ] = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {**vars(self), "slice_keys": self.slice_keys or ()}


@commands.command()
@grouped
def gate(
    model: Annotated[str, Argument(metavar="MODEL", help="The candidate: a name from the config, or a source.")],
    work: WorkOptions,
    reports: Reports,
    baseline: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model, a run id or a packed run. [default: slmgate.lock, or the config's]"),
    ] = None,
    critical: Critical = None,
    early_stop: Annotated[
        bool, Option("--early-stop", help="Stop and block as soon as a large drop is clear.")
    ] = False,
    early_pass: Annotated[bool, Option("--early-pass", help="Also pass as soon as a drop is ruled out.")] = False,
    show_heldout: ShowHeldout = False,
) -> None:
    """Decide whether a model may replace the baseline."""
    import slmgate
    from slmgate.cli.output import deliver

    decision = slmgate.gate(
        model,
        baseline,
        early_stop=early_stop,
        early_pass=early_pass,
        show_heldout=show_heldout,
        **work.with_critical(critical),
    )
    deliver(decision, reports)


@commands.command()
@grouped
def compare(
    baseline: Annotated[str, Argument(metavar="BASELINE", help=_SIDE)],
    candidate: Annotated[str, Argument(metavar="CANDIDATE", help="The same.")],
    bounds: Bounds,
    keys: FileKeys,
    reports: Reports,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Compare only this task, or name the task of a file.")
    ] = None,
    critical: Critical = None,
    swapped: Annotated[bool, Option("--swapped", help="Let the project's baseline stand as the candidate.")] = False,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
) -> None:
    """Compare two sets of results and decide, without running a model."""
    import slmgate
    from slmgate.cli.output import deliver

    decision = slmgate.compare(
        baseline,
        candidate,
        critical=critical or (),
        task=task,
        policy=bounds.policy,
        swapped=swapped,
        show_heldout=show_heldout,
        config=config,
        **keys.arguments,
    )
    deliver(decision, reports)


@commands.command()
@grouped
def plan(
    keys: FileKeys,
    baseline: Annotated[str | None, Argument(metavar="[BASELINE]", help="With CANDIDATE, as for compare.")] = None,
    candidate: Annotated[
        str | None, Argument(metavar="[CANDIDATE]", help="Measure sizes and rates from these two results.")
    ] = None,
    suite: Annotated[str | None, Option(metavar="NAME", help="Take the sizes from this suite.")] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Take the sizes from this task.")] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="Take the sizes from this file or dataset.")] = None,
    size: Annotated[
        list[int] | None, Option(metavar="N", help="Assume a critical slice of N examples. Can be repeated.")
    ] = None,
    drop: Annotated[float, Option(help="The true drop to look for.")] = 0.05,
    churn: Annotated[
        float | None,
        Option(help="The share of examples that change between equally good models. [default: measured, or 0.06]"),
    ] = None,
    critical: Critical = None,
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Show which drops the suite can detect, and how many more labels it needs."""
    import slmgate
    from slmgate.cli.output import emit
    from slmgate.report.listings import show_plan

    planned = slmgate.plan(
        baseline,
        candidate,
        drop=drop,
        churn=churn,
        sizes=size or (),
        critical=critical or (),
        suite=suite,
        task=task,
        data=data,
        config=config,
        **keys.arguments,
    )
    emit(planned, json, show_plan)
