"""The schema command."""

import typer

commands = typer.Typer()


@commands.command()
def schema() -> None:
    """Print the JSON Schema of slmgate.yaml, for editors."""
    from slmgate.cli.output import emit
    from slmgate.config.json_schema import config_schema

    emit(config_schema(), as_json=True, show=print)
