import shlex

import pytest
import typer

from slmgate.cli.help import EXAMPLES, SECTIONS
from slmgate.cli.main import app

COMMANDS = typer.main.get_command(app).commands


def test_every_command_is_under_one_heading(cli):
    assert sorted(name for names in SECTIONS.values() for name in names) == sorted(COMMANDS)
    assert "Check a quantized build:\n  build" in cli("--help").stdout
    assert EXAMPLES["gate"] in cli("gate", "--help").stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_is_a_valid_command_line(name):
    _, command, *arguments = shlex.split(EXAMPLES[name])
    assert COMMANDS[command].make_context(name, arguments).info_name == command
