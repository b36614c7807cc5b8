"""How rows become examples, which of them a run holds, and the built-in smoke set."""

import json
from collections import Counter

import pytest

import slmgate
from slmgate.data.examples import Columns
from slmgate.data.loading import load_dataset, load_examples
from slmgate.data.selection import check_fewshot, select
from slmgate.errors import DataError
from slmgate.records import Dataset, Example

ASK = {"role": "user", "content": "Weather in Oslo?"}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"question": "q", "answer": "a"}, {"input": "q", "expected": "a", "extra": {}}),
        ({"Prompt": "q", "Gold": 0}, {"input": "q", "expected": 0}),
        ({"input": "q", "question": "other", "id": 7}, {"input": "q", "id": "7", "extra": {"question": "other"}}),
        ({"input": "q", "category": "math", "slices": ["b", "b"]}, {"slices": ("b", "category:math")}),
        ({"input": "q", "slices": "lang:de; tier:gold"}, {"slices": ("lang:de", "tier:gold")}),
        ({"input": "q", "slices": {"lang": "de", "tier": None}}, {"slices": ("lang:de",)}),
        ({"input": "q", "heldout": True, "split": "test"}, {"split": "dev", "extra": {"split": "test"}}),
        ({"input": " q\n", "source": "mail", "label_version": "2"}, {"input": " q\n", "label_version": 2}),
        ({"messages": [ASK, answer("Cold")]}, {"input": [ASK], "expected": "Cold"}),
        ({"messages": [ASK, answer([{"type": "text", "text": "Cold"}])]}, {"expected": "Cold"}),
        ({"messages": [ASK, answer("Wrong")], "expected": "Cold"}, {"input": [ASK], "expected": "Cold"}),
        ({"messages": [ASK]}, {"input": [ASK], "expected": None}),
        (
            {
                "conversations": [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": "a"}],
                "system": "s",
            },
            {"input": [{"role": "system", "content": "s"}, ASK], "expected": "a", "extra": {}},
        ),
        (
            {"messages": [ASK, answer(None, tool_calls=[CALL])], "tools": TOOLS},
            {"expected": [{"name": "weather", "arguments": {"city": "Oslo"}}], "extra": {"tools": TOOLS}},
        ),
        (
            {"messages": [ASK, answer("No idea")], "tools": json.dumps(TOOLS)},
            {"expected": [], "extra": {"tools": TOOLS}},
        ),
    ],
)
def test_a_row_is_read(project, jsonl, row, parts):
    (example,) = load_dataset(jsonl("a.jsonl", [row]).name, project).examples
    assert {part: getattr(example, part) for part in parts} == parts


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": "a", "input": "again"}, "the id 'a' is already used on line 1"),
        ({"input": "q", "slices": ["overall"]}, "'overall' is reserved"),
        ({"input": {"text": "q"}}, "must be text or a list of messages"),
        ({"messages": [{"content": "q"}]}, 'message 1 needs a "role"'),
        ({"messages": [answer("a")]}, "no message before the assistant's answer"),
        ({"input": "q", "label_version": "new"}, "must be a whole number"),
        ({"expected": "a"}, "no column holds the input"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(jsonl, row, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{message}"):
        load_examples(jsonl("a.jsonl", [{"id": "a", "input": "q"}, row]))


def test_a_missing_id_is_the_inputs_hash_numbered_where_it_repeats(jsonl):
    first, other, again = load_examples(jsonl("a.jsonl", [{"input": text} for text in "aba"]))
    assert again.id == f"{first.id}-2"
    assert other.id == load_examples(jsonl("b.jsonl", [{"input": "b", "expected": "x"}]))[0].id


def test_columns_are_mapped_and_the_rest_kept(project):
    (project / "a.csv").write_text(
        'Ticket No,Body,Gold Label,Lang,Input\n007,hi,"{""total"": 5}",de,x\n008,ho,"[1, 2]",,y\n'
    )
    columns = Columns(id="ticket no", input="Body", expected="Gold Label", slices=("LANG",))
    assert load_examples(project / "a.csv", columns) == [
        Example("007", "hi", {"total": 5}, ("lang:de",), extra={"original_input": "x"}),
        Example("008", "ho", "[1, 2]", extra={"original_input": "y"}),
    ]
    with pytest.raises(DataError, match=r"no column 'lnag'\. Did you mean 'lang'"):
        load_examples(project / "a.csv", Columns(slices=("lnag",)))


def test_the_shared_samples_load(shared):
    assert len(load_dataset("cases/answers.jsonl", shared).examples) == 31
    first = load_dataset("data/smoke/small_eval.jsonl", shared).examples[0]
    assert (first.slices, first.extra["check"]["type"]) == (("category:factual",), "substr")
    call = load_dataset("data/bfcl/BFCL_v4_simple_python.json", shared).examples[0]
    assert call.expected[0]["name"] == call.extra["tools"][0]["function"]["name"]


def dataset_of(**sizes):
    examples = [
        Example(f"{name}{i}", f"{name} {i}", slices=(name,)) for name, size in sizes.items() for i in range(size)
    ]
    return Dataset("d", None, "", examples)


def test_a_limit_is_stratified_and_a_larger_one_only_adds():
    dataset = dataset_of(en=700, de=200, fr=100)
    small, large = select(dataset, "dev", 100), select(dataset, "dev", 300)
    assert Counter(example.slices[0] for example in small) == {"en": 70, "de": 20, "fr": 10}
    assert {example.id for example in small} < {example.id for example in large}
    assert select(Dataset("other", 2, "x", dataset.examples[::-1]), "dev", 100) == small[::-1]


@pytest.mark.parametrize(("incidents", "others"), [(3, 17), (30, 10)])
def test_a_limit_keeps_every_incident_and_room_for_the_rest(incidents, others):
    chosen = select(dataset_of(en=500, incident=incidents), "dev", 20)
    assert Counter(example.slices[0] for example in chosen) == {"incident": incidents, "en": others}


def test_a_plain_file_has_no_heldout_split():
    with pytest.raises(DataError, match="a plain file has only the dev split"):
        select(dataset_of(en=3), "heldout", None)


def test_shots_may_not_come_from_any_evaluated_split():
    evaluated = Dataset("tickets", 1, "", [Example("t", "Weather in  OSLO?", split="heldout")])
    check_fewshot(Dataset("shots", None, "", [Example("t", "Weather in Rome?")]), evaluated)
    with pytest.raises(DataError, match="'s' of shots is also in the heldout split of tickets@1"):
        check_fewshot(Dataset("shots", None, "", [Example("s", [ASK])]), evaluated)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (lambda example: f"{example.expected}.", 1),
        (lambda example: f"{example.expected}0" if example.expected.isdigit() else "", 0),
        (
            lambda example: (
                f"1{example.expected}, -{example.expected}, {example.expected}.5" * example.expected.isdigit()
            ),
            0,
        ),
        (lambda example: example.input, 0),
    ],
    ids=["right", "digit added", "other numbers", "echo"],
)
def test_the_smoke_checks_pass_only_the_right_answer(project, jsonl, reply, score):
    examples = load_dataset("smoke", project).examples
    jsonl("out.jsonl", [{"id": example.id, "output": reply(example)} for example in examples])
    (run,) = slmgate.run("out.jsonl", task="smoke").runs
    assert (run.n, run.metrics["score"]) == (21, score)
