import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slmgate.checks.shadow.session import Session, reopen
from slmgate.data.labels import LabelFile
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table

KEPT = "shadow-labels/traffic.jsonl"


def rows_of(path):
    return [row.values for row in read_rows(path)]


def mark(path, choose=lambda row: "A" if row["a"] == "yes" else " b "):
    rows = [row | {"right": choose(row)} for row in rows_of(path)]
    write_table(path, rows)
    return rows


def test_a_blind_sheet_is_filled_until_the_verdict_and_serves_the_next_candidate(traffic, run):
    shown = []
    while (decision := run("worse", sheet="sheet.csv", by="Ada")).shadow.next:
        shown += mark("sheet.csv")
    losses = [row["a"] for row in shown if int(row["id"][1:]) % 20]
    assert decision.decision == "block" and 0.25 < losses.count("yes") / len(losses) < 0.75
    assert {row["by"] for row in rows_of(KEPT)} == {"Ada"} and "question" not in str(rows_of(KEPT))
    traffic.model("next", lambda n: n % 4 == 1 or n == 899)
    traffic.model("other", answer=lambda n: "maybe" if n % 4 == 1 else "yes")
    assert run("next").decision == "block"
    assert run("other").decision == "block"  # A right answer is the gold for an exact match.


def test_skipped_items_count_as_losses_and_are_not_asked_again(traffic, run):
    while (decision := run("equal", sheet="sheet.csv", ask=200)).shadow.next:
        mark("sheet.csv", lambda row: "skip")
    assert (decision.decision, decision.shadow.skipped, decision.shadow.labelled) == ("inconclusive", 90, 0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "r0", "expected": "yes"}, {"id": "nope", "expected": "yes"}], "line 2: the traffic has no id 'nope'"),
        ([{"id": "r0", "expected": "yes"}, {"id": "r0", "expected": "no"}], "line 2: .* another label on line 1"),
        ([{"id": "r0", "right": "A"}], "line 1: `right` needs the sheet's column"),
        ([{"expected": "yes"}], "line 1: .* no `id`"),
        ([{"id": "r0", "label": "yes"}], "no column `expected`"),
        ([{"id": "r0", "expected": "yes", "model": "gpt"}], "line 1: this label is a model's"),
    ],
)
def test_a_bad_file_of_labels_is_refused_with_its_row(traffic, run, jsonl, project, rows, message):
    with pytest.raises(DataError, match=message):
        run("equal", labels=jsonl("bad.jsonl", rows))
    assert not (project / KEPT).exists()


def test_a_sheet_is_never_overwritten_with_its_labels_unread(traffic, run, project, configure):
    run("equal", sheet="sheet.csv")
    mark("sheet.csv", lambda row: "C")
    with pytest.raises(DataError, match="line 2: `right` is 'C'"):
        run("equal", sheet="sheet.csv")
    with pytest.raises(UsageError, match="not a shadow's sheet"):
        run("equal", sheet="old.jsonl")
    rows = mark("sheet.csv")
    filled = (project / "sheet.csv").read_bytes()
    configure(tasks={"other": {"data": "traffic.jsonl"}})
    with pytest.raises(DataError, match="line 2: this sheet was made for another task"):
        run("equal", sheet="sheet.csv")
    assert (project / "sheet.csv").read_bytes() == filled
    write_table("sheet.csv", [{"verdict" if name == "right" else name: row[name] for name in row} for row in rows])
    with pytest.raises(DataError, match=r"no column `right`.*verdict"):
        run("equal", sheet="sheet.csv")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_marks_are_kept_for_the_answers_that_were_seen_whatever_a_spreadsheet_did_to_the_ids(
    traffic, run, project, elsewhere
):
    run("equal", sheet="sheet.csv")
    rows = mark("sheet.csv")
    write_table("sheet.csv", [row | {"id": "1.87452E+18"} for row in rows])
    if elsewhere:
        shutil.rmtree(project / ".slmgate")
    traffic.model("equal", answer=lambda n: "worded otherwise")
    run("equal", sheet="sheet.csv")
    kept = [(row["id"], row["right"][0]["text"], row["wrong"][0]["text"]) for row in rows_of(KEPT)]
    assert kept == [(row["id"], "yes", "no") for row in rows]


def test_a_gold_arrives_as_it_was_copied_and_a_mark_is_no_gold(traffic, run):
    traffic.model("dashed", answer=lambda n: "- no" if n % 9 == 1 else "yes")
    run("dashed", sheet="sheet.csv")
    rows = rows_of("sheet.csv")
    write_table("sheet.csv", [rows[0] | {"expected": "A"}])
    with pytest.raises(DataError, match="line 2: `expected` is 'A', which looks like a mark"):
        run("dashed", sheet="sheet.csv")
    write_table("sheet.csv", [rows[0] | {"expected": "- no"}])
    assert "'- no" in Path("sheet.csv").read_text()
    run("dashed", sheet="sheet.csv")
    assert [row["expected"] for row in rows_of(KEPT)] == ["- no"]


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.jsonl"])
def test_notes_and_marks_that_are_saved_while_the_models_run_stay(traffic, run, project, monkeypatch, name):
    run("equal", sheet=name)
    first, second, third, *_ = rows_of(name)
    write_table(name, [first | {"right": "both", "My notes": "ask Bo"}, second | {"My notes": "=hard"}, third])
    advance, saves = Session.advance, [lambda: write_table(name, [*rows_of(name)[:2], third | {"right": "neither"}])]
    monkeypatch.setattr(Session, "advance", lambda *a, **k: (advance(*a, **k), saves and saves.pop()()))
    (project / name).chmod(0o600)
    run("equal", sheet=name)
    assert [row["id"] for row in rows_of(KEPT)] == [first["id"], third["id"]]
    ids = [row["id"] for row in rows_of(name)]
    assert ids[-2:] == [first["id"], second["id"]] and third["id"] not in ids and len(set(ids)) == len(ids) > 10
    assert all(note in (project / name).read_text() for note in ("ask Bo", "=hard"))
    assert stat.S_IMODE((project / name).stat().st_mode) == 0o600


def test_an_old_file_undoes_no_correction_and_a_label_can_be_changed_back(traffic, run, jsonl, caplog):
    def counted(**files):
        run("equal", **files)
        [label] = LabelFile(Path("shadow-labels"), "traffic").current().values()
        return label.expected or len(label.right)

    run("equal", sheet="sheet.csv")
    row = rows_of("sheet.csv")[0]
    for typed, right in (("both", 2), ("neither", 0), ("both", 2)):
        write_table("old.csv", [row | {"right": typed}])
        assert counted(labels="old.csv") == right
    for name, gold in (("one", "x"), ("two", "y"), ("three", "x"), ("two", "z")):
        assert counted(labels=jsonl(f"{name}.jsonl", [{"id": row["id"], "expected": gold}])) == gold
    shutil.copy("old.csv", "copy.csv")
    assert counted(labels="old.csv") == counted(sheet="copy.csv") == counted(labels="one.jsonl") == "z"
    assert "holds older labels" in caplog.text


@pytest.mark.parametrize(("pattern", "text"), [(".slmgate/shadows/*.npy", ""), (KEPT, '{"id": "r0", "ke')])
def test_a_damaged_file_is_named(traffic, run, jsonl, project, pattern, text):
    run("equal", labels=jsonl("gold.jsonl", [{"id": "r0", "expected": "yes"}]))
    [damaged] = project.glob(pattern)
    damaged.write_text(text)
    with pytest.raises(DataError, match=damaged.name):
        run("equal")
    assert damaged.read_text() == text


def test_a_corrected_label_lifts_a_block(traffic, run, finish, jsonl):
    decision, asked = finish("equal", gold=lambda id: "no" if int(id[1:]) % 20 == 0 else "yes")
    assert decision.decision == "block"
    run("equal", labels=jsonl("fixed.jsonl", [{"id": id, "expected": "yes"} for id in asked]))
    assert finish("equal")[0].decision == "pass"


def test_a_stored_decision_is_labelled_item_by_item(traffic, run):
    with reopen(run("worse")) as session:
        first = session.next_disagreement()
        entry = session.label(first, right="neither", by="Ada").entry
        assert session.next_disagreement() != first
        assert session.labels.undo(entry) and session.next_disagreement() == first and not session.labels.undo(entry)
        while shown := session.next_disagreement():
            session.label(shown, right="A" if shown.texts["A"] == "yes" else "B")
        assert session.progress().state == session.decide().decision == "block"


def test_labelling_goes_on_when_the_models_are_gone(traffic, run, project):
    decision = run("equal")
    (project / "equal.jsonl").unlink()
    with reopen(decision) as session:
        assert session.next_disagreement().id == decision.shadow.next[0]


def test_sessions_beside_each_other_lose_no_label(traffic, run):
    decision = run("equal")

    def label(ids):
        with reopen(decision) as session:
            for id in ids:
                session.label(session.disagreement(id), expected="yes")

    with ThreadPoolExecutor() as pool:
        list(pool.map(label, [decision.shadow.next[start::4] for start in range(4)]))
    assert sorted(row["id"] for row in rows_of(KEPT)) == sorted(decision.shadow.next)
