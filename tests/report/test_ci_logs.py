"""Data that looks like a CI server's log command."""

import json
import re

import pytest
from support.decisions import saying

from slmgate.cli.messages import say
from slmgate.cli.output import emit
from slmgate.report import terminal
from slmgate.report.markdown import render_markdown

COMMANDS = "::error::a\n \u3000::stop-commands::b ##[error]c ##VSO[task.complete]d ##teamcity[e]" + " ::warning::f" * 30


def commands_in(log):
    return re.findall(r"(?im)^\s*::.*|##(?:vso|teamcity)?\[.*", log)


@pytest.mark.parametrize("width", [40, 80, 200])
def test_no_wrapped_line_of_a_decision_is_a_command(capsys, monkeypatch, width):
    monkeypatch.setattr(terminal.console, "width", width)
    terminal.show(saying(COMMANDS))
    printed = capsys.readouterr().out
    assert commands_in(printed) == []
    assert "\\::" in printed


def test_no_message_is_a_command(capsys):
    say(COMMANDS)
    printed = capsys.readouterr().err
    assert commands_in(printed) == []
    assert printed.replace("\\", "") == COMMANDS + "\n"


def test_json_keeps_its_value(capsysbinary):
    value = {COMMANDS: [COMMANDS, "\\##[error]", "###[error]"]}
    emit(value, True, print)
    printed = capsysbinary.readouterr().out.decode()
    assert commands_in(printed) == []
    assert json.loads(printed) == value


def test_markdown_may_be_printed_in_a_log():
    assert commands_in(render_markdown(saying(COMMANDS))) == []
