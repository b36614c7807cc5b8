import os
import pickle
import subprocess
import sys

import pytest
from msgspec.structs import replace
from support.decisions import HOSTILE, saying, tickets

from slmgate.report import terminal, wording


@pytest.fixture
def show(capsys, monkeypatch):
    def show(decision, width=80):
        monkeypatch.setattr(terminal.console, "width", width)
        terminal.show(decision)
        return capsys.readouterr().out

    return show


def row_of(text, name):
    return next(line for line in text.splitlines() if line.startswith(name))


def test_it_gives_the_decision_reasons_slices_differences_and_examples_in_that_order(show):
    text = show(tickets(), 100)
    parts = [
        "BLOCK  v7.Q4_K_M may not replace prod",
        "[critical-regression]",
        "Checklist",
        "lang:de*",
        "kv_cache",
        '"USD"',
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert (
        text.splitlines()[-1]
        == text.splitlines()[0]
        == f"{parts[0]}; it is 33.3 points worse on lang:de, and 15.4 overall"
    )


def test_a_row_is_one_line_of_80_columns_with_its_figures(show):
    text = show(tickets())
    assert row_of(text, "lang:de").split()[:6] == ["lang:de*", "120", "100.0", "66.7", "-33.3", "-42.2..-25.5"]
    assert row_of(text, "lang:de").endswith("regressed")
    assert all(len(line) <= 80 and line == line.rstrip() for line in text.splitlines())


@pytest.mark.parametrize(
    "name", ["category:card_payment_fee_charged", "category:balance_not_updated_after_cheque_deposit"]
)
def test_a_long_name_is_never_broken(show, name):
    decision = tickets()
    rows = [replace(row, slice=name) if row.slice == "lang:de" else row for row in decision.rows]
    lines = show(replace(decision, rows=rows)).splitlines()
    assert lines[lines.index(f"{name}*") + 1].split()[:3] == ["120", "100.0", "66.7"]
    assert max(map(len, lines)) <= 80


def test_bars_share_one_axis_with_drops_left_of_the_tolerance(show):
    text = show(tickets(), 120)
    fell, rose = row_of(text, "lang:de"), row_of(text, "lang:en")
    assert fell.index("●") < fell.index("┊") < fell.index("│") == rose.index("│") < rose.index("●")


def test_hundreds_of_rows_do_not_flood_it_or_hide_what_blocks(show):
    decision = tickets(3000, teams=300)
    text = show(decision)
    assert len(decision.rows) > 1000
    assert len(text.splitlines()) < 70
    assert row_of(text, "lang:de*").endswith("regressed")
    assert f"{len(decision.rows) - 8:,} more rows" in text


@pytest.mark.parametrize("width", [40, 80, 200])
def test_markup_and_escape_codes_are_shown_and_not_obeyed(show, width):
    text = show(saying(HOSTILE), width)
    assert not set(text) & set("\x1b\x9b\x00\r\u202e")
    assert r"[boldred]x[/][/nope]:smile:\x1b[2J" in "".join(text.split())


def test_it_prints_in_ascii_where_the_locale_allows_nothing_else():
    script = "import pickle, sys, slmgate.report.terminal as t; t.show(pickle.load(sys.stdin.buffer))"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "COLUMNS": "80"}
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(tickets()), capture_output=True, env=env)
    text = done.stdout.decode("ascii")
    assert "=o=" in row_of(text, "lang:de")
    assert r"besch\xe4digt" in text
    assert max(map(len, text.splitlines())) <= 80


def test_long_outputs_are_shortened_around_their_first_difference():
    shared = "word " * 200
    before, after = wording.shorten_both(shared + "EUR" + shared, shared + "USD" + shared, 60)
    assert "EUR" in before and "USD" in after
    assert len(before) == len(after) == 60


def test_a_wide_interval_around_no_drop_is_not_called_a_drop(show):
    decision = tickets(broken=False)
    row = next(row for row in decision.rows if (row.metric, row.slice) == ("score", "lang:de"))
    assert (row.verdict, row.delta) == ("possible-regression", 0)
    assert row_of(show(decision), "lang:de").endswith("thin evidence")
