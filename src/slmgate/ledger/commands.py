"""The ledger's commands: decisions, waive and promote."""

from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import ConfigFile, Json
from slmgate.cli.output import emit

commands = typer.Typer()


@commands.command()
def decisions(
    model: Annotated[str | None, Option(metavar="NAME", help="Only this candidate. * matches any text.")] = None,
    last: Annotated[int | None, Option(min=1, metavar="N", help="Only the newest N.")] = None,
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """List the stored decisions, oldest first."""
    from slmgate.ledger.terminal import show_decisions

    emit(slmgate.decisions(model=model, last=last, config=config), json, show_decisions)


@commands.command()
def waive(
    model: Annotated[str, Argument(metavar="MODEL", help="The blocked model.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Why the regression is accepted.")],
    by: Annotated[str, Option(metavar="NAME", help="Who accepts it.")],
    slice: Annotated[str | None, Option("--slice", metavar="SLICE", help="The slice that is blocked.")] = None,
    rule: Annotated[str | None, Option("--rule", metavar="RULE", help="The rule that blocks, such as floor.")] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task, if several blocks match.")] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The metric, if several blocks match.")] = None,
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Accept one regression of one model, and record who did it and why."""
    from slmgate.ledger.terminal import show_waiver

    waiver = slmgate.waive(model, reason=reason, by=by, slice=slice, rule=rule, task=task, metric=metric, config=config)
    emit(waiver, json, show_waiver)


@commands.command()
def promote(
    model: Annotated[str, Argument(metavar="MODEL", help="A model whose gate passed or only warned.")],
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Make a model the baseline, in slmgate.lock."""
    from slmgate.ledger.terminal import show_lock

    emit(slmgate.promote(model, config=config), json, show_lock)
