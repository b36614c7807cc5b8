"""Who the viewer answers, and what a page may show or change."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support.viewing import SECRET

import slmgate


def pages(runs):
    picked = "&".join(f"run={runs[name]}" for name in ("prod", "bad"))
    ids = [decision.id for decision in slmgate.decisions().decisions]
    return [
        *("", "runs", "decisions", "queues", "corrections", f"compare?{picked}", f"table?{picked}&page=99"),
        *(f"run?id={runs['bad']}&{query}" for query in ("page=99", "example=h0", "grade=wrong&page=2")),
        *(f"decision?id={decision}" for decision in ids),
    ]


def contents(project):
    with closing(sqlite3.connect(project / ".slmgate" / "store.sqlite")) as db:
        dump = list(db.iterdump())
    return dump, {
        path: path.read_bytes() for path in project.rglob("*") if path.is_file() and "store." not in path.name
    }


def test_it_answers_only_with_its_token_at_its_own_host_and_origin(runs, serve, fetch):
    url = serve()
    site, token = url.rstrip("/").rsplit("/", 1)
    form = {"run": runs["bad"], "example": "e1", "expected": "return"}
    assert site.startswith("http://127.0.0.1:")
    assert [fetch(address)[0] for address in (url, url.rstrip("/"))] == [200, 200]
    assert {fetch(f"{site}/{path}")[0] for path in ("", "runs", f"{token[:-1]}/", "%C3%A9/")} == {403}
    assert fetch(url, Host="other.invalid")[0] == 403
    for origin in ("http://other.invalid", "null", "http://127.0.0.1:1"):
        assert fetch(url + "correct", form, Origin=origin)[0] == 403
    assert fetch(f"{url}correct?run={runs['bad']}&example=e1&expected=return")[0] == 404
    assert "No correction is waiting" in fetch(url + "corrections")[1]


def test_no_page_changes_anything_or_shows_held_out_text(runs, project, serve, fetch):
    before, url = contents(project), serve()
    for page in pages(runs):
        status, text = fetch(url + page)
        assert (status, SECRET in text) == (200, False), page
    assert contents(project) == before
    search = f"run?id={runs['bad']}&search={SECRET}"
    assert ">0 examples<" in fetch(url + search)[1]
    assert fetch(url + "correct", {"run": runs["bad"], "example": "h0", "incident": "on"})[0] == 400
    assert ">4 examples<" in fetch(serve(show_heldout=True) + search)[1]


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("run?id=nothing", "has no run"),
        ("compare?run=prod.jsonl&run=bad.jsonl", "has no run"),
        ("table", "Pick 2 to 8 runs"),
        ("label?queue=sheet-0", "nothing to label"),
    ],
)
def test_a_wrong_address_says_what_is_wrong(runs, serve, fetch, page, message):
    status, text = fetch(serve() + page)
    assert status == 400 and message in text


def test_an_empty_project_says_what_to_run_first_and_stays_empty(project, serve, fetch):
    url = serve()
    assert "slmgate run MODEL" in fetch(url)[1]
    assert {fetch(url + page)[0] for page in ("runs", "decisions", "queues", "corrections")} == {200}
    assert list(project.iterdir()) == []


def test_a_run_that_is_stored_meanwhile_appears(runs, serve, fetch):
    url = serve()
    assert "3 runs" in fetch(url + "runs")[1]
    slmgate.run("good", limit=10)
    assert "4 runs" in fetch(url + "runs")[1]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_the_command_prints_its_address_and_loses_no_label_when_it_is_stopped(jsonl, fetch, stop, status):
    sheet = jsonl("sheet.jsonl", [{"id": "one", "input": "Hello", "expected": None}])
    command = [sys.executable, "-m", "slmgate", "view", "--port", "0", "--no-open", "--label", sheet]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert fetch(url + "label", {"queue": "sheet-0", "item": "one", "typed": "greeting"})[0] == 200
        finally:
            server.send_signal(stop)
    assert server.returncode == status
    assert '"expected":"greeting"' in sheet.read_text()
