import json
import os
import subprocess
import sys

import pytest
from support.decisions import tickets

from slmgate.cli.messages import describe
from slmgate.progress import Step
from slmgate.report.html import render_html
from slmgate.report.junit import render_junit
from slmgate.report.markdown import render_markdown

COMPARE = ("compare", "old.jsonl", "new.jsonl")


@pytest.fixture
def scores(jsonl):
    """Writes 300 paired scores, of which the candidate loses some."""

    def write(lost):
        jsonl("old.jsonl", [{"id": f"ü{n}", "score": 1, "slices": ["語"]} for n in range(300)])
        jsonl("new.jsonl", [{"id": f"ü{n}", "score": int(n >= lost), "slices": ["語"]} for n in range(300)])

    return write


def test_every_report_is_written_beside_the_json(cli, scores, project):
    scores(lost=40)
    done = cli(*COMPARE, "--json", "--html", "out/r.html", "--markdown", "out/r.md", "--junit", "out/r.xml", status=1)
    assert done.json["decision"] == "block"
    for name in ("r.html", "r.md", "r.xml"):
        assert "may not replace" in (project / "out" / name).read_text(encoding="utf-8")
        assert f"Wrote out/{name}" in done.stderr


@pytest.mark.parametrize(("lost", "status"), [(0, 2), (40, 1)])
def test_an_unwritable_report_fails_a_pass_and_leaves_a_block_a_block(cli, scores, project, lost, status):
    scores(lost)
    (project / "taken").mkdir()
    done = cli(*COMPARE, "--html", "taken", "--junit", "r.xml", status=status)
    assert "error: taken: the report cannot be written: Is a directory." in done.stderr
    assert "replace" in done.stdout
    assert (project / "r.xml").exists()


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize(("lost", "status"), [(0, 0), (40, 1)])
def test_a_reader_that_leaves_early_changes_neither_status_nor_files(scores, project, form, lost, status):
    scores(lost)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "slmgate", *COMPARE, "--junit", "r.xml", *form]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, "Wrote r.xml\n")


def test_json_is_utf8_in_any_locale_and_loads_no_renderer(scores):
    scores(lost=1)
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-X", "importtime", "-m", "slmgate", *COMPARE, "--json"]
    done = subprocess.run(command, capture_output=True, env=env)
    assert json.loads(done.stdout)["changed"][0]["id"] == "ü0"
    imported = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert "msgspec" in imported
    assert not imported & {"rich", "jinja2"}


@pytest.mark.parametrize("render", [render_html, render_markdown, render_junit])
def test_every_report_marks_weights_that_are_not_verified(render):
    assert "NOT VERIFIED" not in render(tickets())
    assert "NOT VERIFIED: declared" in render(tickets(pinned="declared"))


def test_work_that_may_stop_early_promises_no_time():
    assert describe(Step("m", 200, 3000, 100.0)) == "m: 200/3000, 2.0/s, 23:20 left"
    assert describe(Step("m", 200, 3000, 100.0, may_stop=True)) == "m: 200 of at most 3000"
