import shlex
from pathlib import Path

import pytest
import typer

from slmgate.cli.help import EXAMPLES, FIRST, OTHERS, example, with_subcommands
from slmgate.cli.main import app
from slmgate.cli.reference import pages

TOP = typer.main.get_command(app).commands
COMMANDS = {name: command for top in TOP.items() for name, command in with_subcommands(*top)}


def test_the_help_leads_with_a_few_commands_and_names_each_other_once(cli):
    assert sorted([*FIRST, *(name for names in OTHERS.values() for name in names)]) == sorted(TOP)
    lead, _, rest = cli("--help").stdout.partition("Other commands")
    assert [line.split()[1] for line in lead.splitlines() if line.startswith("    slmgate")] == list(FIRST)
    assert "build, device" in rest
    assert cli("data", "add", "--help").stdout.startswith(f"Example: {example('data add')}\n")


@pytest.mark.parametrize("name", sorted({*EXAMPLES, *COMMANDS}))
def test_each_help_starts_with_a_valid_command_line(name):
    command = COMMANDS[name]
    context = command.make_context(name, shlex.split(EXAMPLES[name]))
    assert command.get_help(context).startswith(f"Example: slmgate {name}")


def test_the_generated_pages_are_current():
    for page, text in pages(Path(__file__).parents[2] / "docs").items():
        assert page.read_text(encoding="utf-8") == text, "Run `python -m slmgate.cli.reference`."
