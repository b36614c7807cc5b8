"""The entry point. It registers the commands and turns every failure into a message and an exit status."""

import gc
import os
import sys
from typing import Annotated

import typer

from slmgate.cli import canary as canaries
from slmgate.cli import data, gate, ledger, run, schema, starter
from slmgate.cli import device as devices
from slmgate.cli import history as lookback
from slmgate.cli import judge as judges
from slmgate.cli import shadow as shadowing
from slmgate.cli import trace as tracing
from slmgate.cli import view as viewer
from slmgate.cli.help import Sections
from slmgate.errors import SlmgateError

_INTERRUPTED = 130

app = typer.Typer(
    cls=Sections,
    help="Decide whether a small language model may ship.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for module in (
    starter,
    run,
    gate,
    shadowing,
    ledger,
    viewer,
    data,
    judges,
    devices,
    tracing,
    canaries,
    lookback,
    schema,
):
    app.add_typer(module.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"slmgate {version('slmgate')}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    from slmgate.cli.messages import show_messages

    show_messages()


def _run() -> None:
    """Only a command may choose the status 1. Typer also gives it for an EOFError, and a library may call `exit`."""
    try:
        app(prog_name="slmgate")
    except SystemExit as stop:
        if stop.code in (None, 0, 2, _INTERRUPTED) or isinstance(stop.__context__, typer.Exit):
            raise
        cause = getattr(stop.__context__, "__cause__", None) or stop.__context__
        raise cause or RuntimeError(f"Some code called exit({stop.code!r}).") from None


def main() -> None:
    gc.set_threshold(200_000)  # Records have no reference cycles, and looking for cycles took a third of a large run.
    try:
        _run()
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            from slmgate.cli.messages import say

            say(
                "Interrupted. Finished outputs are stored. "
                "Run the same command to continue (for a server, add --resume)."
            )
        raise
    except Exception as error:
        if os.environ.get("SLMGATE_DEBUG"):
            raise
        from slmgate.cli.messages import say

        if isinstance(error, SlmgateError):
            say(f"error: {error}")
            sys.exit(error.exit_status)
        # Python exits with status 1 on a crash, which would look like a block.
        hint = "" if isinstance(error, OSError) else " (SLMGATE_DEBUG=1 shows where)"
        say(f"error: {type(error).__name__}: {error}{hint}")
        sys.exit(3)
