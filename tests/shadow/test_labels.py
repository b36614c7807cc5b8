from concurrent.futures import ThreadPoolExecutor

import pytest

from slmgate.errors import DataError, UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table
from slmgate.shadowing.session import reopen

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


def test_a_sheet_is_never_overwritten_with_its_labels_unread(traffic, run, project):
    run("equal", sheet="sheet.csv")
    mark("sheet.csv")
    filled = (project / "sheet.csv").read_bytes()
    traffic.model("other", answer=lambda n: "maybe")
    with pytest.raises(DataError, match=r"line 2: this sheet was made for other answers"):
        run("other", sheet="sheet.csv")
    assert (project / "sheet.csv").read_bytes() == filled
    mark("sheet.csv", lambda row: "C")
    with pytest.raises(DataError, match="line 2: `right` is 'C'"):
        run("equal", sheet="sheet.csv")
    with pytest.raises(UsageError, match="not a shadow's sheet"):
        run("equal", sheet="old.jsonl")


def test_a_corrected_label_lifts_a_block(traffic, run, finish, jsonl):
    decision, asked = finish("equal", gold=lambda id: "no" if int(id[1:]) % 20 == 0 else "yes")
    assert decision.decision == "block"
    run("equal", labels=jsonl("fixed.jsonl", [{"id": id, "expected": "yes"} for id in asked]))
    assert finish("equal")[0].decision == "pass"


def test_a_stored_decision_is_labelled_item_by_item(traffic, run):
    with reopen(run("worse")) as session:
        item = session.next_item()
        session.label(item.id, right="neither", by="Ada")
        assert session.next_item() != item
        assert session.undo(item.id) and session.next_item() == item and not session.undo(item.id)
        while item := session.next_item():
            session.label(item.id, right="A" if item.a == "yes" else "B")
        assert session.progress().state == session.decide().decision == "block"


def test_labelling_goes_on_when_the_models_are_gone(traffic, run, project):
    decision = run("equal")
    (project / "equal.jsonl").unlink()
    with reopen(decision) as session:
        assert session.next_item().id == decision.shadow.next[0]


def test_sessions_beside_each_other_lose_no_label(traffic, run):
    decision = run("equal")

    def label(ids):
        with reopen(decision) as session:
            for id in ids:
                session.label(id, expected="yes")

    with ThreadPoolExecutor() as pool:
        list(pool.map(label, [decision.shadow.next[start::4] for start in range(4)]))
    assert sorted(row["id"] for row in rows_of(KEPT)) == sorted(decision.shadow.next)
