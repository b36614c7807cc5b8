"""`labels-of-format-2` was written by that release, through its commands and its viewer. It is never written again."""

import json
import shutil
from pathlib import Path

import pytest

import slmgate
from slmgate.data.corrections import Corrections
from slmgate.data.labels import LabelFile
from slmgate.data.registry import Registry
from slmgate.viewer.sheets import open_sheet


@pytest.fixture(autouse=True)
def released(project):
    shutil.copytree(Path(__file__).with_name("labels-of-format-2"), project, dirs_exist_ok=True)
    (project / "store").rename(project / ".slmgate")


def test_a_shadows_labels_count_as_they_did_and_its_sheets_are_read_once(project):
    def counts(**files):
        decision = slmgate.shadow("new.jsonl", traffic="log.jsonl", **files)
        shadow, row = decision.shadow, decision.rows[0]
        return {"labelled": shadow.labelled, "skipped": shadow.skipped, "worse": row.worse, "better": row.better}

    labels, then = LabelFile(project / "shadow-labels", "traffic"), json.loads(Path("counts.json").read_text())
    written = labels.path.read_bytes()
    # This sheet was read then, and one of its marks was corrected afterwards.
    assert counts() == counts(labels="read-sheet.csv") == then and labels.path.read_bytes() == written
    assert counts(sheet="sheet.csv")["labelled"] == then["labelled"] + 2
    [correction] = (label for label in labels.current().values() if label.expected)
    assert labels.undo(correction.entry) and labels.current()[correction.key].right[0].text == "yes"
    assert labels.path.read_bytes().startswith(written)


@pytest.mark.parametrize(("name", "typed"), [("sample", ["+49 30 123456", "two\nlines"]), ("judge", ["pass", "fail"])])
def test_the_labels_in_a_sheet_are_taken_over(project, name, typed):
    queue = open_sheet(project / f"{name}.csv", None)
    with queue.changing():
        assert queue.state()[1][:2] == (2, 1)
    assert [one.expected for one in LabelFile(project / "slmgate-labels/sheets", name).current().values()] == typed
    assert queue.state()[1][:2] == (2, 1)


def test_pending_corrections_are_taken_over_and_published(project):
    corrections = Corrections(project, "answers")
    corrections.migrate(project / ".slmgate")
    slmgate.data_relabel(corrections.path, name="answers")
    corrections.migrate(project / ".slmgate")
    published = [(one.expected, one.slices) for one in Registry(project).load("answers", 2).examples]
    assert published == [("no", ()), ("yes", ("incident",)), ("yes", ())] and not corrections.current()
