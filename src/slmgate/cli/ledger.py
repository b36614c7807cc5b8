"""The ledger's commands: decisions, status, waive and promote."""

from typing import Annotated

import typer
from typer import Argument, Option

import slmgate
from slmgate.cli.options import ConfigFile, Json, Target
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
    from slmgate.report.listings import show_decisions

    emit(slmgate.decisions(model=model, last=last, config=config), json, show_decisions)


@commands.command()
def status(
    model: Annotated[str, Argument(metavar="MODEL", help="The candidate.")],
    target: Target = None,
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """List what a model must still show to be promoted, and what to run next.

    Exits 0 if `promote` would accept it, 1 if a requirement has failed, and 3 if one is open.
    """
    from slmgate.report.terminal import show

    found = slmgate.status(model, target=target, config=config)
    emit(found, json, show)
    has_failed = any(requirement.state == "failed" for requirement in found.requirements)
    raise typer.Exit(0 if found.ready else 1 if has_failed else 3)


@commands.command()
def waive(
    model: Annotated[str, Argument(metavar="MODEL", help="The blocked model.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Why the regression is accepted.")],
    by: Annotated[str, Option(metavar="NAME", help="Who accepts it.")],
    slice: Annotated[str | None, Option("--slice", metavar="SLICE", help="The slice that is blocked.")] = None,
    check: Annotated[str | None, Option("--check", metavar="CHECK", help="The check, as `status` names it.")] = None,
    rule: Annotated[str | None, Option("--rule", metavar="RULE", help="The rule that blocks, such as floor.")] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="The task, if several requirements match.")] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The metric, if several requirements match.")] = None,
    target: Target = None,
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Accept one failed or open requirement of one model, and record who did it and why."""
    from slmgate.report.listings import show_waiver

    waiver = slmgate.waive(
        model,
        reason=reason,
        by=by,
        slice=slice,
        check=check,
        rule=rule,
        task=task,
        metric=metric,
        target=target,
        config=config,
    )
    emit(waiver, json, show_waiver)


@commands.command()
def promote(
    model: Annotated[str, Argument(metavar="MODEL", help="A model whose `status` is ready.")],
    target: Target = None,
    json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Make a model the baseline, in slmgate.lock."""
    from slmgate.report.listings import show_lock

    emit(slmgate.promote(model, target=target, config=config), json, show_lock)
