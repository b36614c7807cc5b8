"""`show` of a decision, and the views that the store offers beside the viewer."""

import re
import sqlite3
from contextlib import closing

import pytest
from support.viewing import SECRET

import slmgate
from slmgate.store.views import _views
from slmgate.viewer.runs import run_html


def test_a_stored_decision_is_shown_again_in_every_form(runs, project, cli):
    made = slmgate.gate("bad", split="all", show_heldout=True)
    assert slmgate.show(made.id[:6], show_heldout=True).changed == made.changed
    shown = cli("show", made.id, "--json", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
    assert (shown.json["id"], shown.json["heldout_changed"], SECRET in shown.stdout) == (made.id, 1, False)
    for name in ("r.html", "r.md", "r.xml"):
        assert "bad may not replace prod" in (project / name).read_text()
    assert "for a decision" in cli("show", runs["bad"], "--junit", "r.xml", status=2).stderr


def test_a_run_shows_its_corpus_metrics(project):
    rows = [{"input": f"q{n}", "expected": "spam" if n == 0 else "ham"} for n in range(4)]
    (run,) = slmgate.run(["ham"] * 4, data=rows, scorer="label").runs
    assert re.search(r"macro_f1</span>.*?<b>42\.9%", run_html(run.id), re.DOTALL)


@pytest.mark.parametrize(
    "join",
    [
        "scores JOIN slices USING (run, example)",
        "slices JOIN scores USING (run, example)",
        "outcomes JOIN slices USING (run, example)",
        "generations JOIN outcomes USING (run, example)",
        "runs JOIN scores ON run = id JOIN slices USING (run, example)",
    ],
)
def test_joining_the_views_takes_work_in_proportion_to_the_examples(runs, project, join):
    steps = []
    with closing(sqlite3.connect(project / ".slmgate" / "store.sqlite")) as db:
        for name, select in _views().items():
            db.execute(f"CREATE TEMP VIEW {name} AS {select}")
        db.set_progress_handler(lambda: steps.append(1), 1)
        [(rows,)] = db.execute(f"SELECT count(*) FROM {join}")
    assert rows >= 720
    assert len(steps) < 100 * rows
