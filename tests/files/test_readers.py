"""Files as people save them give the clean file's dataset, or a message with the file, the place and the cause."""

import bz2
import datetime
import gzip
import json
import lzma
import subprocess
import sys
import unicodedata

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

from slmgate.data.loading import load_dataset, load_examples
from slmgate.errors import DataError
from slmgate.files import rows as rows_module
from slmgate.files import text
from slmgate.files.rows import Reading, read_rows
from slmgate.files.tables import write_table
from slmgate.files.text import read_text

ROWS = [
    {"id": "00123", "input": "Größe ändern, s’il vous plaît: 5 €", "expected": 12, "category": "de"},
    {"id": "00124", "input": 'He said "no";\nthen left', "expected": 0.3, "category": "en"},
    {"id": "00125", "input": "Where is my card?", "expected": "NA", "category": "en"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = (
    "id¦input¦expected¦category\n"
    '00123¦"Größe ändern, s’il vous plaît: 5 €"¦12¦de\n'
    '00124¦"He said ""no"";\nthen left"¦0.3¦en\n'
    "00125¦Where is my card?¦NA¦en\n"
)
COMMAS = CSV.replace("¦", ",")
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]

SAVED = {
    "commas.csv": COMMAS.encode(),
    "semicolons.csv": CSV.replace("¦", ";").encode(),
    "bars.csv": CSV.replace("¦", "|").encode(),
    "tabs.tsv": CSV.replace("¦", "\t").encode(),
    "padded.csv": CSV.replace("¦", ", ").encode(),
    "unicode-text.txt": CSV.replace("¦", "\t").replace("\n", "\r\n").encode("utf-16"),
    "space-after-quote.csv": COMMAS.replace('",', '" ,').encode(),
    "MARK.CSV": COMMAS.encode("utf-8-sig"),
    "old-mac.csv": COMMAS.replace("\n", "\r").encode(),
    "decomposed.csv": unicodedata.normalize("NFD", COMMAS).encode(),
    "header-case.csv": COMMAS.replace("id,input,expected,category", "ID,Input ,EXPECTED,Category").encode(),
    "title.csv": ("Tickets, March;;;\n;;;\n" + CSV.replace("¦", ";") + ";;;\n\n").encode(),
    "comments.csv": ("# Exported: May 1, 2026, 9:00, by export\n" + COMMAS).encode(),
    "hint.csv": ("sep=;\n" + CSV.replace("¦", ";")).encode(),
    "indexed.csv": ("," + COMMAS.replace("\n00", "\n7,00")).encode(),
    "joined.csv": COMMAS.replace("00125", "\ufeffid,input,expected,category\n00125").encode(),
    "packed.csv.gz": gzip.compress(COMMAS.encode()),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "escaped.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "reordered.jsonl": "\n".join(json.dumps(row, sort_keys=True) for row in reversed(ROWS)).encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"name": "x", "data": ROWS}, indent=2).encode(),
    "wrapped-on-one-line.json": json.dumps({"data": ROWS}).encode(),
    "wrapped-after-a-key.json": json.dumps({"canary": ["x"], "examples": ROWS}).encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl.bz2": bz2.compress(LINES.encode()),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstd.compress(line.encode()) for line in LINES.splitlines(keepends=True)),
}


@pytest.fixture
def clean_hash(project):
    (project / "clean.jsonl").write_text(LINES, encoding="utf-8")
    return load_dataset("clean.jsonl", project).sha256


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_form_gives_the_same_dataset(project, clean_hash, name):
    (project / name).write_bytes(SAVED[name])
    dataset = load_dataset(name, project)
    assert {example.id: example.input for example in dataset.examples} == {row["id"]: row["input"] for row in ROWS}
    assert dataset.sha256 == clean_hash


def test_a_workbook_with_notes_a_title_and_a_margin_gives_the_same_dataset(project, clean_hash):
    table = [["Tickets"], [], *([None, *row] for row in CELLS)]
    workbook(project / "book.xlsx", Notes=[["Exported in May"]], Tickets=table)
    assert load_dataset("book.xlsx", project).sha256 == clean_hash


def test_parquet_gives_the_same_dataset(project, clean_hash):
    rows = [{**row, "expected": str(row["expected"]), "note": None} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project / "rows.parquet")
    assert load_dataset("rows.parquet", project).sha256 == clean_hash


def test_a_workbook_cell_reads_as_it_was_typed(project):
    cells = [["a", "b", "c", "d", "e"], [12.0, 0.1 + 0.2, True, datetime.datetime(2026, 3, 1), "007"]]
    (row,) = read_rows(workbook(project / "book.xlsx", Sheet=cells))
    assert list(row.values.values()) == ["12", "0.3", "true", "2026-03-01", "007"]


def test_a_workbook_with_two_tables_needs_the_sheet(project):
    path = workbook(project / "book.xlsx", Old=CELLS, New=CELLS[:2])
    with pytest.raises(DataError, match="several sheets: Old, New"):
        load_examples(path)
    assert len(load_examples(path, reading=Reading(sheet="New"))) == 1


def test_an_error_cell_is_told_and_a_sheet_without_end_refused(project, caplog):
    load_examples(workbook(project / "book.xlsx", Sheet=[["input", "category"], ["a", "#N/A"]]))
    assert "read as empty: B2" in caplog.text
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "input", "stray"
    book.save(project / "book.xlsx")
    with pytest.raises(DataError, match="reaches to XFD1048576"):
        load_examples(project / "book.xlsx")


def test_a_number_that_excel_rounded_is_refused(project):
    with pytest.raises(DataError, match=r"row 2: .* Excel keeps only 15 digits"):
        load_examples(workbook(project / "book.xlsx", Sheet=[["input", "id"], ["a", 12345678901234567890]]))


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("São João não", "cp1252"),
        ("¿Dónde está el niño?", "cp1252"),
        ("café", "cp1252"),
        ("Где моя карта", "cp1251"),
        ("我上个星期买的手机屏幕坏了，请问可以免费更换吗？", "gbk"),
        ("カードはどこですか", "cp932"),
        ("내 카드는 어디에 있나요", "cp949"),
    ],
)
def test_a_guessed_encoding_is_told(project, caplog, words, encoding):
    (project / "a.csv").write_text(f"input,expected\n{words},yes\n", encoding=encoding)
    assert load_examples(project / "a.csv")[0].input == words
    assert "a.csv was read as" in caplog.text


def test_a_code_page_that_is_not_recognised_is_asked_for(project, clean_hash):
    (project / "a.csv").write_bytes(CSV.replace("¦", ";").replace("\n", "\r\n").encode("cp1252"))
    with pytest.raises(DataError, match=r"line 2: .* such as cp1252, with --encoding"):
        load_dataset("a.csv", project)
    assert load_dataset("a.csv", project, reading=Reading(encoding="cp1252")).sha256 == clean_hash


def test_the_limit_on_a_line_counts_bytes(project):
    (project / "a.csv").write_text("input\n" + "語" * (text.MAX_LINE_BYTES // 2), encoding="utf-8")
    with pytest.raises(DataError, match="line 2: the line is longer than"):
        load_examples(project / "a.csv")


def test_a_replaced_file_keeps_its_mode_and_its_link(project):
    (project / "real.csv").touch(0o640)
    (project / "link.csv").symlink_to("real.csv")
    write_table("link.csv", [{"a": 1}])
    assert (project / "link.csv").is_symlink()
    assert (project / "real.csv").stat().st_mode & 0o777 == 0o640
    assert [row.values for row in read_rows("real.csv")] == [{"a": "1"}]


def test_an_encoding_can_be_named(project):
    (project / "a.csv").write_text("input\nZażółć gęślą\n", encoding="cp1250")
    assert load_examples(project / "a.csv", reading=Reading(encoding="cp1250"))[0].input == "Zażółć gęślą"
    with pytest.raises(DataError, match="not an encoding"):
        load_examples(project / "a.csv", reading=Reading(encoding="polish"))


def test_a_long_text_is_not_misjudged_by_a_character_cut_in_two(project):
    (project / "long.txt").write_text("中文。\n" * 500_000, encoding="utf-8")
    assert set(read_text(project / "long.txt")) == set("中文。\n")


def test_one_column_may_hold_other_separators(project):
    (project / "a.csv").write_text("input\nhello there\nwhat; now\nthis | that\n")
    assert [e.input for e in load_examples(project / "a.csv")] == ["hello there", "what; now", "this | that"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"input,expected\nhi,1\nho,2\nhey, you,3\n", "line 4: column 3 holds '3' but has no name"),
        ("a.csv", b"input,expected\nhey, you,3\n", "line 2: column 3 holds '3' but has no name"),
        ("a.csv", b"input,expected\nhi,1\nbroken\nline,2\n", "line 3: the row has 1 of the header's 2 cells"),
        ("a.csv", b'input,expected\n"open,1\nnext,2\n', "line 2: a quote is never closed"),
        ("a.csv", b'input,expected\n"open,1\nnext,"2"\n', "line 2: a quote is never closed"),
        ("a.yml", b"- &a {input: q}\n- *a\n", "line 2: data cannot use an alias"),
        ("a.csv", b"input,Input\na,b\n", "line 1: two columns are named 'input'"),
        ("a.csv", b"input,expected\na,1\n,2\n", "line 3: the input is empty"),
        ("a.csv", b"id,input\n1.23457E+11,a\n", "line 2: a spreadsheet has rounded the id"),
        ("a.csv", b"input,expected\na,#REF!\n", "line 2: a cell holds the spreadsheet error #REF!"),
        ("a.csv", b"body,label\na b,c\n", "--input body    or    columns: {input: body}"),
        ("a.csv", b"input,expected\n", "holds no examples"),
        ("a.jsonl", b"", "holds no examples"),
        ("a.jsonl", b'{"input": "a"}\n\n{"input": "b"\n', "line 3: Input data was truncated"),
        ("a.jsonl", b'{"input": "a"}\n{"input": "caf\xe9"}\n', "line 2: the text is not utf-8"),
        ("a.jsonl", b'{"input": "a"}\n"b"\n', "line 2: a row must be a JSON object"),
        ("a.jsonl", b'{"input": "a", "expected": NaN}\n', "line 1: JSON is malformed"),
        ("a.jsonl", b'{"input": ' + b"[" * 101 + b"]" * 101 + b"}", "line 1: the JSON is nested more than 100"),
        ("a.jsonl", b'{"input": ' + b"[" * 100_000, "line 1: the JSON is nested more than 100"),
        ("a.json", b'[\n{"input": "a"},\n{"input": "b"},\n]', "line 4: JSON is malformed"),
        ("a.json", b'[\n{"input": "a"},\n\n{"input": null}]', "line 4: the input is empty"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cannot be read"),
        ("a.jsonl.xz", b"plain", "cannot be read"),
        ("a.jsonl.zst", b"plain", "cannot be read"),
        ("a.jsonl.zst", zstd.compress(LINES.encode())[:-20], "cannot be read"),
        ("a.xlsx", b"input\na\n", "not a workbook"),
        ("a.parquet", b"input\na\n", "not a Parquet file"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_input_is_named(project, name, content, message):
    (project / name).write_bytes(content)
    with pytest.raises(DataError) as refusal:
        load_examples(project / name)
    assert name in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_an_endless_line_is_refused(project, name):
    (project / name).write_bytes(gzip.compress(b"a" * (text.MAX_LINE_BYTES + 9), compresslevel=1))
    with pytest.raises(DataError, match="line 1: the line is longer than"):
        load_examples(project / name)


def test_what_unpacks_beyond_the_bound_is_refused(project, monkeypatch):
    for module in (text, rows_module):
        monkeypatch.setattr(module, "MAX_UNPACKED_BYTES", 1000)
    (project / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * 5000))
    for path in (project / "a.jsonl.gz", workbook(project / "a.xlsx", Sheet=CELLS)):
        with pytest.raises(DataError, match="unpacks to more than"):
            load_examples(path)


def test_json_lines_load_with_no_heavy_import(project, clean_hash):
    code = "from slmgate.data.loading import *; load_dataset('clean.jsonl', Path()); import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "xopen", "jmespath", "clevercsv", "pyarrow", "python_calamine", "regex"} & set(loaded)


def test_a_written_csv_holds_no_formula(project):
    write_table("out.csv", [{"=a": value} for value in ("=1+1", " @x", "-2+3", "\tx", "-2", -2, {"k": "=1"})])
    lines = (project / "out.csv").read_text(encoding="utf-8-sig").splitlines()
    assert lines == ["'=a", "'=1+1", "' @x", "'-2+3", "'\tx", "-2", "-2", '"{""k"":""=1""}"']


def test_written_parquet_keeps_numbers_and_spells_objects(project):
    write_table("out.parquet", [{"n": 1.5, "gold": {"a": 1}}, {"gold": {"b": 2}, "late": ["x"]}])
    assert [row.values for row in read_rows("out.parquet")] == [
        {"n": 1.5, "gold": '{"a":1}', "late": None},
        {"n": None, "gold": '{"b":2}', "late": ["x"]},
    ]
