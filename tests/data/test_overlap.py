"""What counts as a find in training data, where it is said to be, and the cleaned copy."""

import csv
import gzip
import json
import random
import re
import unicodedata
from concurrent.futures import ProcessPoolExecutor

import openpyxl
import pytest

import slmgate
from slmgate.data import overlap
from slmgate.data.loading import load_dataset
from slmgate.data.overlap import find_overlap
from slmgate.errors import DataError, UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table
from slmgate.records import Dataset, Example

LONG = "Zoë paid the café twice on Monday and now she wants the second charge back on her card"
FILLER = "The committee met again later and went through the remaining points one at a time without much haste."
TEMPLATE = (
    "You are a support agent for a large bank so read the message below with care and name the queue it belongs to:"
)
CHINESE = "我上个星期买的手机屏幕坏了，请问可以免费更换吗？"


def words(seed, n=20):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(10**6)}" for _ in range(n))


def dataset(*inputs):
    return Dataset("d", None, "", [Example(str(index), asked) for index, asked in enumerate(inputs)])


@pytest.fixture
def found(project):
    def search(training, *inputs, name="train.txt", **options):
        (project / name).write_bytes(training if isinstance(training, bytes) else training.encode())
        return [(match.id, match.line) for match in find_overlap([project / name], [dataset(*inputs)], **options)]

    return search


@pytest.mark.parametrize(
    ("question", "training", "is_found"),
    [
        (LONG, f"{FILLER} {LONG.upper().replace(' ', ' – ')} {FILLER}", True),
        (LONG, unicodedata.normalize("NFD", LONG).replace("Monday", "Ｍｏｎ\u00adｄａｙ"), True),
        (LONG, LONG.replace(" ", "\r\n"), True),
        (LONG, " ".join(LONG.split()[3:16]), True),
        (LONG, " ".join(LONG.split()[3:15]), False),
        ("Is it too late to cancel my last order?", f"{FILLER} is it too late to cancel my last order {FILLER}", True),
        ("Where is my card?", "WHERE is my card", True),
        ("Where is my card?", "Customer: where is my card?", True),
        ("Where is my card?", f"{FILLER} Where is my card? {FILLER}", False),
        ("Where is my card?", "Where is my card number printed?", False),
        ("Thank you", "thank you!", True),
        ("Thank you", "She wrote: thank you", False),
        (CHINESE, f"客服记录显示{CHINESE.replace('，', ' ')}随后结束", True),
        ("注文した商品がまだ届かないのですが", "昨日の問い合わせは注文した商品がまだ届かないのですがという内容", True),
        ("谢谢你", "他说谢谢你然后离开了房间", False),
        ("谢谢你", "谢谢你！", True),
        ("Где моя карта?", "ГДЕ МОЯ КАРТА", True),
        ("?!", "?! text", False),
        ([{"role": "system", "content": FILLER}, {"role": "user", "content": LONG}], FILLER, False),
        ([{"role": "user", "content": LONG}, {"role": "user", "content": "yes"}], "yes", False),
        ([{"role": "user", "content": [{"type": "text", "text": LONG}]}], LONG, True),
    ],
)
def test_what_counts_as_a_find(found, question, training, is_found):
    assert found(f"First line\n{training}\n", question) == [("0", 2)] * is_found


def test_a_template_is_no_find_but_what_fills_it_is(found):
    own = [f"Why {words(i, 20 if i % 2 else 5)}" for i in range(40)]
    questions = [f"{TEMPLATE} {text}" for text in own]
    same_start = " ".join(questions[9].split()[:-17])
    assert found(f"{TEMPLATE} Why not\n{same_start} other words\n", *questions) == []
    assert found(f"{own[1]}\n{own[2]}\n{FILLER} {questions[4]} {FILLER}", *questions) == [("1", 1), ("2", 2), ("4", 3)]


@pytest.mark.parametrize("name", ["train.jsonl", "train.txt"])
@pytest.mark.parametrize(("own", "others"), [(15, 5), (80, 1)])
def test_a_letterhead_is_no_find_but_a_near_copy_is(found, name, own, others):
    def rows(*texts):
        return "".join(
            (json.dumps({"text": text}) if name == "train.jsonl" else f"{text} {words(0, 60)}") + "\n" for text in texts
        )

    receipt = f"{words('shop', 30)} {words('mine', own)}"
    neighbours = [f"{words('shop', 30)} {words(n, own)}" for n in range(1, others + 1)]
    edited = receipt.replace(receipt.split()[-3], "other")
    assert found(rows(*neighbours), receipt, name=name) == []
    assert found(rows(*neighbours, edited), receipt, name=name) == [("0", others + 1)]
    assert found(rows(*neighbours, *(f"{n} {receipt}" for n in range(9))), receipt, name=name) == [("0", others + 1)]


def test_a_row_that_is_a_piece_of_a_long_example_is_a_find(found):
    assert found(json.dumps({"text": words("b")}), f"{words('a', 90)} {words('b')}", name="t.jsonl") == [("0", 1)]


def test_a_repeated_question_is_no_template(found):
    assert len(found(" ".join(LONG.split()[:14]), *[LONG] * 12)) == 12


def test_a_word_repeated_on_both_sides_is_one_find(found):
    assert found("0 " * 100_000, "0 " * 10_000) == [("0", 1)]


def test_the_ngram_can_be_chosen(found):
    assert found("and now she wants the moon", LONG, ngram=5) == [("0", 1)]
    assert found(" ".join(LONG.split()[:14]), LONG, ngram=15) == []


CHAT = [{"messages": [{"role": "user", "content": text}]} for text in (FILLER, f'Hello!\n"{LONG}"', "Bye")]
CHAT_LINES = "\n\n".join(map(json.dumps, CHAT)) + "\n"
TABLE = f'"two\nlines",a\n"{LONG[:21]}\n{LONG[21:]}",b\nlast,c\n'
FORMS = {
    "a.jsonl": (CHAT_LINES.encode(), 3),
    "windows.jsonl": (CHAT_LINES.replace("\n", "\r\n").encode("utf-16"), 3),
    "a.jsonl.gz": (gzip.compress(CHAT_LINES.encode()), 3),
    "a.json": (json.dumps(CHAT).encode(), 1),
    "no-header.csv": (TABLE.encode(), 3),
    "ansi.txt": (f"{FILLER} It’s “fine”.\n{LONG}\nlast".encode("cp1252"), 2),
    "wide.md": (f"{FILLER}\r\n{LONG}\r\nlast".encode("utf-16"), 2),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_searched_and_cleaned(found, jsonl, name):
    content, line = FORMS[name]
    assert found(content, LONG, name=name) == [("0", line)]
    against = [jsonl("eval.jsonl", [{"input": LONG}])]
    assert slmgate.overlap(name, against=against, clean=f"clean-{name}").cleaned.removed == 1
    assert slmgate.overlap(f"clean-{name}", against=against).flagged == []
    assert slmgate.overlap(
        f"clean-{name}", against=[jsonl("rest.jsonl", [{"input": "last"}, {"input": "bye"}])]
    ).flagged


def test_cleaning_leaves_the_other_rows_as_they_were(project, jsonl):
    against = [jsonl("eval.jsonl", [{"input": LONG}])]
    (project / "a.csv").write_text(TABLE, encoding="utf-8")
    (project / "a.jsonl").write_text(CHAT_LINES)
    write_table("a.parquet", [{"text": text, "n": 1} for text in ("first", LONG, "last")])
    for suffix in ("csv", "jsonl", "parquet"):
        slmgate.overlap(f"a.{suffix}", against=against, clean=f"b.{suffix}")
    assert (project / "b.csv").read_text() == '"two\nlines",a\nlast,c\n'
    assert (project / "b.jsonl").read_text() == CHAT_LINES.replace(json.dumps(CHAT[1]) + "\n", "")
    assert [row.values for row in read_rows("b.parquet")] == [{"text": "first", "n": 1}, {"text": "last", "n": 1}]
    with pytest.raises(UsageError, match="the training file itself"):
        slmgate.overlap("a.csv", against=against, clean="./a.csv")


def test_a_folder_and_every_sheet_are_searched(project):
    (project / "train").mkdir()
    (project / "train/.hidden").write_bytes(b"\0\0")
    book = openpyxl.Workbook()
    book.create_sheet("Second").append([7, LONG])
    book.save(project / "train/a.xlsx")
    assert [match.file for match in find_overlap([project / "train"], [dataset(LONG)])] == [
        str(project / "train/a.xlsx")
    ]


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_phrase_is_found_across_chunks_and_workers(found, monkeypatch, line_end):
    monkeypatch.setattr(overlap, "CHUNK_BYTES", 300)
    questions = [words(i, 13) for i in range(200)]
    training = " ".join(questions).replace(" ", line_end)
    assert found(training, *questions) == [(str(i), 1 + 13 * i * (line_end == "\n")) for i in range(200)]


def test_an_executor_can_be_given(found, monkeypatch):
    monkeypatch.setattr(overlap, "REMOTE_CHUNK_BYTES", 1000)
    with ProcessPoolExecutor(1) as executor:
        assert found(f"{FILLER}\n" * 100 + LONG, LONG, executor=executor) == [("0", 101)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.jsonl", b'{"a": "b"}\n' * 999 + b'{"a": \n', "line 1000: "),
        ("a.bin", bytes(64) + b"text", "is not text"),
    ],
    ids=["empty", "cut", "binary"],
)
def test_a_file_that_cannot_be_searched_is_no_pass(found, monkeypatch, name, content, cause):
    monkeypatch.setattr(overlap, "CHUNK_BYTES", 300)
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        found(content, LONG, name=name)


def test_the_command_checks_every_evaluation_set(cli, jsonl, project):
    slmgate.data_add(jsonl("a.jsonl", [{"id": "kept-back", "input": LONG}]), name="released", heldout=1)
    jsonl("b.jsonl", [{"id": "in-task", "input": CHINESE}])
    (project / "slmgate.yaml").write_text("tasks: {t: {data: b.jsonl}}\n")
    (project / "train.txt").write_text(f"{LONG}\n{CHINESE}\n{LONG}\n", encoding="utf-8")
    (project / "other.txt").write_text(FILLER)
    flagged = cli("overlap", "other.txt", "train.txt", "--json", status=1).json["flagged"]
    assert [(m["id"], m["file"], m["line"], m["count"]) for m in flagged] == [
        ("in-task", "train.txt", 2, 1),
        ("kept-back", "train.txt", 1, 2),
    ]
    shown = cli("overlap", "train.txt", "--against", "released", status=1).stdout
    assert "train.txt:1, train.txt:3" in shown
    assert "monday" not in shown
    assert "None of 2 examples" in cli("overlap", "other.txt").stdout
    assert "does not exist" in cli("overlap", "missing.txt", status=2).stderr


@pytest.mark.parametrize(("leaked", "levels"), [(0, []), (1, ["warn"]), (3, ["block"])])
def test_the_gate_checks_a_models_training_data(cli, jsonl, project, leaked, levels):
    rows = [{"id": i, "input": words(i), "expected": "a", "slices": ["incident"] * (i == 0)} for i in range(200)]
    jsonl("eval.jsonl", rows)
    jsonl("train.jsonl", rows[: leaked + 1])
    jsonl("out.jsonl", [{"id": str(i), "output": "a"} for i in range(200)])
    (project / "slmgate.yaml").write_text("models: {new: {source: out.jsonl, training_data: [train.jsonl]}}\n")
    decision = cli("gate", "new", "--baseline", "out.jsonl", "--data", "eval.jsonl", "--json", status=None).json
    assert [reason["level"] for reason in decision["reasons"] if reason["rule"] == "contamination"] == levels


def test_banking77(shared):
    def folded(text):
        return " ".join(re.sub(r"[\W_]", " ", text.casefold()).split())

    train, test = shared / "data/banking77/train.csv", load_dataset("data/banking77/test.csv", shared)
    with train.open(encoding="utf-8", newline="") as file:
        trained = {folded(text) for text, _ in csv.reader(file)}
    equal = {example.id for example in test.examples if folded(example.input) in trained}
    flagged = {match.id for match in find_overlap([train], [test])}
    assert len(equal) == 25
    assert equal <= flagged
    assert len(flagged) <= 70


def test_gsm8k(shared):
    test = load_dataset("data/gsm8k/test.jsonl", shared)
    flagged = {match.id for match in find_overlap([shared / "data/gsm8k/train.jsonl"], [test])}
    assert [row for row, example in enumerate(test.examples) if example.id in flagged] == [581, 602, 632]
