"""The store of labels, as two people use it in two clones."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import unicodedata
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.fuzzing import ROUNDS

import slmgate
from slmgate.data.labels import Label, LabelFile, LabelledMeanwhileError
from slmgate.data.registry import Registry
from slmgate.data.sheets import Sheet, labelled_rows, labels_of, write_sheet
from slmgate.files.tables import write_table
from slmgate.viewer.sheets import SampleQueue

ROWS = [f"sample-{n:016x}" for n in range(3)]
people, rows = st.sampled_from(["ada", "bo"]), st.sampled_from(ROWS)
starts = st.sampled_from(["", "  ", "+49 30 ", "'=", "'", '{"a": 1}', "007", "\t", "\n", '"', "<<<<<<< ", "\u2028"])
ends = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), max_size=4)


def git(folder, *arguments):
    quiet = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | quiet).stdout


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-m", "Label")


class Killed(BaseException):
    pass


class Clone:
    """One person's project. `given` and `undone` are what was acknowledged here, or was merged in."""

    def __init__(self, root):
        self.root, self.sheet, self.config = root, root / "sample.csv", root / "slmgate.yaml"
        self.given, self.undone, self.own, self.copies, self.unread = {}, set(), [], [], {}
        write_sheet(self.sheet, [{"id": row, "input": "Q", "expected": None} for row in ROWS], root, "expected")
        self.restart()

    def restart(self):
        self.queue, self.labels = SampleQueue(self.sheet, self.config, self.root.name), labels_of(self.sheet, self.root)

    def standing(self, row):
        return [text for text, of in self.given.items() if of == row and text not in self.undone]

    def have_read_the_sheet(self):
        self.given |= {text: row for row, text in self.unread.items()}
        self.unread = {}
        self.copies.append(self.sheet.read_bytes())


class Team(RuleBasedStateMachine):
    """Each text is typed once, so a text names its label."""

    @initialize()
    def clone(self):
        self.top, self.numbers = Path(tempfile.mkdtemp(dir=".")).resolve(), count()
        git(self.top, "init", "-b", "main", "ada")
        (self.top / "ada/slmgate.yaml").write_text("{}")
        (self.top / "ada/.gitignore").write_text("sample.csv\n")
        commit(self.top / "ada")
        git(self.top, "clone", "ada", "bo")
        self.clones = {name: Clone(self.top / name) for name in ("ada", "bo")}

    def text(self, start, end):
        return f"{start}x{next(self.numbers)}_{end}"

    def look(self, clone):
        with clone.queue.changing():
            clone.have_read_the_sheet()

    @rule(who=people, row=rows, start=starts, end=ends, knowingly=st.booleans())
    def label(self, who, row, start, end, knowingly):
        clone, text = self.clones[who], self.text(start, end)
        self.look(clone)
        shown = clone.queue.state(row)[0].label
        if shown and not knowingly:
            with pytest.raises(LabelledMeanwhileError):
                clone.queue.give(row, row, "", text, "")
            return
        clone.own.append(clone.queue.give(row, row, "", text, shown.entry if shown else ""))
        clone.given[text] = row
        assert clone.labels.current()[row].expected == text

    @rule(who=people)
    def undo(self, who):
        if (clone := self.clones[who]).own:
            label = clone.own.pop()
            clone.queue.undo(label.entry)
            clone.have_read_the_sheet()
            clone.undone.add(label.expected)

    @rule(who=people, row=rows, start=starts, end=ends, published=st.booleans())
    def type_in_the_sheet(self, who, row, start, end, published):
        clone, text = self.clones[who], unicodedata.normalize("NFC", self.text(start, end))
        lines = [one.values for one in Sheet(clone.sheet).rows]
        write_table(clone.sheet, [one | {"expected": text} if one["id"] == row else one for one in lines])
        clone.unread[row] = text
        if published:
            assert labelled_rows(clone.sheet, clone.root, "expected")[ROWS.index(row)].values["expected"] == text
            clone.have_read_the_sheet()

    @rule(who=people, whose=people, age=st.integers(0, 20))
    def save_an_old_sheet(self, who, whose, age):
        clone, other = self.clones[who], self.clones[whose]
        self.merge(who, whose)
        self.look(clone)
        before = clone.labels.current()
        if other.copies:
            clone.sheet.write_bytes(other.copies[age % len(other.copies)])
            typed = {one.values["expected"] for one in Sheet(clone.sheet).rows}
            self.look(clone)
            # Only a cell that was typed in this very file can go back: that looks like typing the old text again.
            for row, label in clone.labels.current().items():
                assert label == before[row] or (label.expected in typed and label.source == before[row].source != "")

    @rule(who=people, row=rows, renames=st.integers(0, 4), after=st.booleans())
    def kill(self, who, row, renames, after):
        """Stops at one of the renames by which anything reaches the disk, and cleans nothing up."""
        clone, text, calls, rename = self.clones[who], self.text("", ""), count(), Path.replace
        self.look(clone)
        shown = clone.labels.current().get(row)

        def dying(draft, target):
            if next(calls) != renames:
                return rename(draft, target)
            if after:
                rename(draft, target)
            raise Killed

        with suppress(Killed), patch.object(Path, "replace", dying), patch.object(Path, "unlink"):  # noqa: SIM117
            with patch.object(shutil, "rmtree"):
                clone.queue.give(row, row, "", text, shown.entry if shown else "")
                clone.given[text] = row
        clone.restart()
        if text in [label.expected for label in clone.labels.read().get(row, ())]:
            clone.given[text] = row

    @rule(who=people, whose=people)
    def merge(self, who, whose):
        if who != whose:
            clone, other = self.clones[who], self.clones[whose]
            commit(clone.root)
            commit(other.root)
            git(clone.root, "pull", "--no-rebase", "--no-edit", other.root, "main")
            clone.given, clone.undone = other.given | clone.given, other.undone | clone.undone
            assert "draft" not in git(clone.root, "ls-files")

    @invariant()
    def each_label_is_there_as_typed(self):
        for clone in self.clones.values():
            kept = labels_of(clone.sheet, clone.root).read()
            for row in ROWS:
                assert {label.expected for label in kept.get(row, ())} == set(clone.standing(row))

    def teardown(self):
        if hasattr(self, "clones"):
            self.merge("ada", "bo")
            self.merge("bo", "ada")
            ada, bo = (clone.labels.read() for clone in self.clones.values())
            assert ada == bo


@pytest.mark.slow
def test_no_acknowledged_label_is_lost_or_changed(project):
    chosen = settings(
        max_examples=10 * ROUNDS,
        stateful_step_count=25,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Team, settings=chosen)


WRITER = """
import itertools, pathlib
from slmgate.data.labels import Label, LabelFile
labels = LabelFile(pathlib.Path("labels"), "t")
for n in itertools.count():
    print(labels.add([Label(id="r", key=str(n), expected="x" * 50_000)])[0].entry, flush=True)
"""


@pytest.mark.slow
def test_writers_that_are_killed_lose_nothing_and_leave_nothing_to_commit(project):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        acknowledged = {writer.stdout.readline().strip() for writer in writers for _ in range(5)}
    finally:
        for writer in writers:
            writer.send_signal(signal.SIGKILL)
    acknowledged.update(entry for writer in writers for entry in writer.communicate()[0].split())
    assert acknowledged <= {one.entry for own in LabelFile(project / "labels", "t").read().values() for one in own}
    git(project, "init")
    assert git(project, "ls-files", "-o", "--exclude-standard").split() == [
        f"labels/{name}" for name in (".gitattributes", ".gitignore", "t.jsonl")
    ]


def test_a_conflict_needs_no_repair_and_different_labels_are_named(project, caplog):
    ours, theirs = LabelFile(project, "ours"), LabelFile(project, "theirs")
    ours.add([Label(id="r1", key="k", expected="early", by="Ada")])
    theirs.add([Label(id="r1", key="k", expected="late", by="Bo")])
    text = f"\ufeff<<<<<<< HEAD\n{theirs.path.read_text()}=======\n{ours.path.read_text()}>>>>>>> other"
    ours.path.write_bytes(text.replace("\n", "\r\n").encode())
    ours.warn_of_disputes()
    assert "different labels from two clones" in caplog.text and "r1" in caplog.text
    ours.add([Label(id="r2", key="other", expected="x")])
    assert [{one.expected for one in own} for own in ours.read().values()] == [{"early", "late"}, {"x"}]


def test_a_sheet_keeps_its_title_its_columns_and_a_save_that_comes_between(project):
    path = project / "s.csv"
    path.write_text("Week 3\nID;Input;Expected;My Notes\n1; Q ;;'=odd\n")
    queue = SampleQueue(path, None, "Ada")
    entry = queue.give("1", "", "", "-x", "").entry
    lines = ["Week 3", "ID,Input,Expected,My Notes,slmgate_entry", f"1, Q ,'-x,'=odd,{entry}"]
    assert path.read_text("utf-8-sig").splitlines() == lines
    with queue.changing() as sheet:
        sheet.labels.undo(entry)
        path.write_text(saved := "id,input,expected\n1, Q ,mine\n")
    assert path.read_text() == saved and queue.state("1")[0].said == "mine"


def test_a_sample_that_was_deleted_comes_back_with_its_labels(project, jsonl):
    log = jsonl("log.jsonl", [{"input": "Hello"}])
    slmgate.data_sample(log, output="sample.csv")
    [row] = Sheet(project / "sample.csv").rows
    for version, text in enumerate(["a", "b", "a"], 1):
        write_table("sample.csv", [row.values | {"expected": text}])
        slmgate.data_add("sample.csv", name="greetings")
        assert Registry(project).load("greetings", version).examples[0].expected == text
    Path("sample.csv").unlink()
    slmgate.data_sample(log, output="sample.csv")
    assert not slmgate.data_add("sample.csv", name="greetings").new
