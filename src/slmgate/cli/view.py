"""The `view` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from slmgate.cli.options import ConfigFile, ShowHeldout

commands = typer.Typer()


@commands.command()
def view(
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 picks a free one.")] = 0,
    no_open: Annotated[bool, Option("--no-open", help="Print the address without opening a browser.")] = False,
    label: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A sheet from `judge sheet` or `data sample` to label. Can be repeated."),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="NAME", help="Your name, for labels and waivers. [default: your login]")
    ] = None,
    show_heldout: ShowHeldout = False,
    config: ConfigFile = None,
) -> None:
    """Browse, compare, label and decide in a browser."""
    import contextlib
    import time
    import webbrowser

    from slmgate.api.ledger import decisions
    from slmgate.cli.messages import say
    from slmgate.config.loading import load_config
    from slmgate.data.labels import current_user
    from slmgate.viewer.server import Viewer
    from slmgate.viewer.sheets import open_sheet
    from slmgate.viewer.visit import Site

    # A mistake in the config or a sheet is reported here, and not first in the browser.
    if (load_config(config).store_folder / "store.sqlite").exists():
        decisions(config=config)  # Brings an older store up to date, which no page may do.
    site = Site(config, show_heldout, label or (), by or current_user())
    for sheet in site.sheets:
        with open_sheet(sheet, config, site.by).changing():
            pass  # The sheet and the kept labels now agree.
    with contextlib.suppress(KeyboardInterrupt), Viewer(site, port) as viewer:
        viewer.prepare_overview()
        print(viewer.url, flush=True)
        say("The viewer is at the address above. Anyone on this machine who has it can use it. Ctrl-C stops it.")
        if not no_open:
            webbrowser.open(f"{viewer.url}queues" if label else viewer.url)
        while True:
            time.sleep(0.5)  # A signal that reaches another thread is handled only when this one wakes.
