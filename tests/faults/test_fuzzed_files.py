"""A damaged file is read or refused with a message. It never crashes its reader."""

import io
import json
from pathlib import Path

import pytest
from support.fuzzing import altered, crashes, draws, spliced

import slmgate
from slmgate.api.verdicts import Verdicts
from slmgate.data.hashing import content_hash
from slmgate.data.loading import load_examples
from slmgate.errors import SlmgateError
from slmgate.files.rows import read_rows

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"x": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLING = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"x": "1"}'}}]}
COMPLETION = {"choices": [{"message": CALLING, "finish_reason": "stop"}]}
PATCHES = [
    b"\0",
    b"\xff",
    b"\n",
    b"\n\n",
    b" ",
    b'"',
    b",",
    b"[" * 2000,
    b"\xff\xff\xff\x7f",
    b"\x01",
    b"O",
    b"\\ud800",
]

DATASET_ROWS = [
    {"custom_id": "a", "body": {"model": "m", "messages": [USER], "tools": TOOLS}, "response": {"body": COMPLETION}},
    {"request": {"model": "m", "input": "Hi", "instructions": "Be brief."}, "response": COMPLETION},
    {"query": "q", "tools": [FUNCTION], "answers": [{"name": "f", "arguments": {"x": "1"}}]},
    {"question_id": 1, "turns": ["a", "b"], "reference": ["c", "d"], "category": "math"},
    {"topic": "t", "__expected1": "contains: a", "__expected2": "regex: b+", "__prefix": "p"},
    {"tokens": ["Ada", "ran"], "ner_tags": ["B-PER", "O"]},
    {"title": "t", "paragraphs": [{"context": "c", "qas": [{"id": "a", "question": "q", "answers": [{"text": "c"}]}]}]},
    {"question": "q", "context": "c", "answers": {"text": ["c"], "answer_start": [0]}},
    {"instruction": "i", "input": "x", "output": "o"},
    {
        "question": {"stem": "q", "choices": [{"label": "A", "text": "a"}, {"label": "B", "text": "b"}]},
        "answerKey": "A",
    },
    {"input": "q", "target_scores": {"a": 1, "b": 0}},
    {"ctx": "q", "endings": ["a", "b"], "label": 1},
    {"prompt": "Hi", "chosen": [USER, REPLY], "rejected": [USER, REPLY]},
    {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "\n\nHuman: a\n\nAssistant: c"},
    {"prompt": [USER], "completion": [REPLY], "label": True},
    {"id": 1, "messages": [USER, CALLING, {"role": "tool", "content": "1"}, REPLY | {"weight": 1}], "tools": TOOLS},
]
PROMPTFOO = {"testIdx": 0, "promptIdx": 0, "success": True, "score": 1, "namedScores": {"tone": 1}, "error": None}
PROMPTFOO |= {"vars": {"id": "a", "topic": "q"}, "response": {"output": "o"}, "failureReason": 0}
RESPONSE = [{"type": "message", "content": [{"text": "o"}]}, {"type": "function_call", "name": "f", "arguments": "{}"}]
OUTPUT_ROWS = [
    {"custom_id": "a", "error": None, "response": {"status_code": 200, "body": COMPLETION}},
    {"custom_id": "a", "response": {"body": {"output": RESPONSE}}},
    {"question_id": "a", "choices": [{"turns": ["o"]}]},
    PROMPTFOO,
]


def written(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def altered_rows(rows, count):
    return [altered(row, draw) for draw in draws(count) for row in rows]


def hash_of(path):
    return content_hash(load_examples(path))


def test_rows_of_every_shape(project):
    assert all(hash_of(written("a.jsonl", [row])) for row in DATASET_ROWS)
    assert not crashes(lambda row: hash_of(written("a.jsonl", [row])), altered_rows(DATASET_ROWS, 30), SlmgateError)


def arrow_bytes():
    pyarrow = pytest.importorskip("pyarrow")
    features = {"info": {"features": {"expected": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    table = pyarrow.table({"input": ["ab", "cd"], "expected": [0, 1]}, metadata={"huggingface": json.dumps(features)})
    with pyarrow.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return stream.getvalue()


@pytest.mark.parametrize("name", ["a.arrow", "a.conll", "a.txt"])
def test_damaged_bytes(project, name):
    def read(data):
        (project / name).write_bytes(data)
        return hash_of(project / name)

    def overwritten(draw):
        start = draw.randrange(len(whole))
        return whole[:start] + draw.randbytes(1) + whole[start + 1 :]

    whole = arrow_bytes() if name == "a.arrow" else b"-DOCSTART- O\n\n1 Ada NNP B-PER\n2 ran VBD O\n\nRome S-LOC\n"
    assert read(whole)
    cases = [case for draw in draws(40) for case in (spliced(whole, draw, PATCHES), overwritten(draw))]
    assert not crashes(read, cases, SlmgateError)


def test_other_tools_outputs(project):
    def run(row):
        return slmgate.run(written("outputs.jsonl", [row]), data="data.jsonl", scorer="exact")

    written("data.jsonl", [{"id": "a", "input": "q", "expected": "o"}])
    assert [run(row).runs[0].errors for row in OUTPUT_ROWS] == [0] * 4
    assert not crashes(run, altered_rows(OUTPUT_ROWS, 8), SlmgateError)


def test_promptfoo_results(project):
    def compare(row):
        return slmgate.compare("a.jsonl", written("b.jsonl", [row, PROMPTFOO | {"testIdx": 1}]))

    written("a.jsonl", [PROMPTFOO, PROMPTFOO | {"testIdx": 1}])
    assert compare(PROMPTFOO).rows[0].n == 2
    assert not crashes(compare, altered_rows([PROMPTFOO], 50), SlmgateError)


def test_a_judges_sheet(project):
    def read(row):
        path = written("a.jsonl", [row])
        labels = Verdicts(path, read_rows(path))
        return labels.recorded(), labels.to_judge("rubric")

    row = {"id": 1, "input": [USER], "output": "o", "expected": "e", "human": "pass", "judge": "fail"}
    assert read(row)
    assert not crashes(read, altered_rows([row], 60), SlmgateError)


@pytest.fixture
def models(project, configure):
    """`old` is right on all 30 examples, and `new` on 10."""
    written("data.jsonl", [{"id": f"r{n}", "input": f"q{n}", "expected": "yes"} for n in range(30)])
    for name, right in (("old", 30), ("new", 10)):
        written(f"{name}.jsonl", [{"id": f"r{n}", "output": "yes" if n < right else "no"} for n in range(30)])
    sources = {name: {"source": f"{name}.jsonl"} for name in ("old", "new")}
    configure(models=sources, tasks={"t": {"data": "data.jsonl"}}, gate={"baseline": "old"})


def test_a_shadows_sheet_and_labels(project, models):
    def shadow(**options):
        return slmgate.shadow("new", traffic="traffic.jsonl", policy={"max_drop": 0.3}, **options)

    def with_sheet(row):
        kept.unlink(missing_ok=True)
        shadow(labels=written("filled.jsonl", [row]))

    def with_labels(row):
        written(kept, [row])
        shadow()

    written("traffic.jsonl", [{"id": f"r{n}", "input": f"q{n}"} for n in range(30)])
    kept = project / "shadow-labels" / "t.jsonl"
    shadow(sheet="sheet.jsonl")
    row = next(read_rows(Path("sheet.jsonl"))).values
    filled = {"id": row["id"], "pair": row["pair"], "right": "AB"[row["B"] == "yes"], "expected": "yes", "by": "me"}
    with_sheet(filled)
    label = json.loads(kept.read_text())
    assert not crashes(with_sheet, altered_rows([filled], 10), SlmgateError)
    assert not crashes(with_labels, altered_rows([label], 10), SlmgateError)


@pytest.mark.parametrize("name", ["slmgate-ledger/waivers/*", "slmgate-ledger/failures/*/*", "slmgate.lock"])
def test_the_waivers_and_the_lock(project, models, name):
    def gate(data):
        path.write_bytes(data)
        slmgate.gate("new")

    assert slmgate.gate("new").decision == "block"
    slmgate.waive("new", reason="It is accepted.", by="me", slice="overall")
    if name == "slmgate.lock":
        slmgate.promote("new")
    (path,) = project.glob(name)
    whole = path.read_bytes()
    cases = [json.dumps(value).encode() for value in altered_rows([json.loads(whole)], 12)]
    assert not crashes(gate, [*cases, *(spliced(whole, draw, PATCHES) for draw in draws(4))], SlmgateError)
