"""Each well-known shape gives the prompt, gold and scorer that its authors meant."""

import json

import pyarrow
import pyarrow.ipc
import pytest

import slmgate
from slmgate.config.loading import load_config
from slmgate.data.examples import Columns
from slmgate.data.loading import load_dataset, load_examples, load_traffic
from slmgate.errors import DataError
from slmgate.runs.prompts import build_prompting, build_requests
from slmgate.runs.review import preview, review
from slmgate.runs.tasks import prepare_tasks

FRUIT = "Which is a fruit?"
ASKED = f"{FRUIT}\n\nA. leek\nB. plum\nC. kale\n\nReply with the letter of the right answer."
OPTIONS = ["leek", "plum", "kale"]
TOOLS = [{"type": "function", "function": {"name": "ring", "parameters": {"type": "object", "properties": {}}}}]
RING = {"name": "ring", "arguments": {}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def task(jsonl, configure):
    """A task on these rows, or on this file."""

    def prepare(data, **keys):
        configure(tasks={"t": {"data": data if isinstance(data, str) else jsonl("d.jsonl", data).name, **keys}})
        [prepared] = prepare_tasks(load_config(None), {"split": "all"})
        return prepared

    return prepare


def prompts(task):
    requests = build_requests(build_prompting(task, {}, task.place), task, task.examples)
    return [request.messages[-1]["content"] for request in requests]


def seen(task):
    first = preview(task)
    return first.messages[-1]["content"], first.expected, first.scorers[0]


@pytest.mark.parametrize(
    "row",
    [
        {"Question": FRUIT, "A": "leek", "B": "plum", "C": "kale", "D": "", "Answer": "B"},
        {"question": FRUIT, "choices": OPTIONS, "answer": 1},
        {"question": FRUIT, "choices": str(OPTIONS), "answer": "(b)"},
        {"question": FRUIT, "choices": "['leek' \"plum\"\n 'kale']", "answer": "1"},
        {"question": FRUIT, "choices": f"{{'text': array({OPTIONS},\n dtype=object)}}", "answerKey": "B"},
        {"question": FRUIT, "options": OPTIONS, "answer": "plum"},
        {"question": FRUIT, "options": ["A) leek", "B) plum", "C) kale"], "correct": "B"},
        {"question": FRUIT, "options": dict(zip("ABC", OPTIONS, strict=True)), "answer_idx": "B"},
        {"question": FRUIT, "choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"question": {"stem": FRUIT, "choices": [{"text": text} for text in OPTIONS]}, "answerKey": "B"},
        {"ctx": FRUIT, "endings": OPTIONS, "label": "1"},
        {"sentence": FRUIT, "option1": "leek", "option2": "plum", "option3": "kale", "answer": "2"},
        {"input": FRUIT, "target_scores": {"leek": 0, "plum": 1, "kale": 0}},
    ],
)
def test_multiple_choice_brings_its_prompt_and_scorer(task, row):
    assert seen(task([row])) == (ASKED, "B", "choice")


def test_the_whole_file_decides_whether_positions_start_at_one(task, caplog):
    def golds(*numbers):
        rows = [{"question": f"q{i}", "choices": OPTIONS, "answer": number} for i, number in enumerate(numbers)]
        return "".join(example.expected for example in task(rows).examples)

    assert (golds(1, 3), golds(1, 0), caplog.text) == ("AC", "BA", "")
    assert golds(0, "C") == "AC"
    assert golds(1, 2) == "BC"
    assert "positions from 0" in caplog.text
    with pytest.raises(DataError, match="names none of its options"):
        golds(0, 1, 3)


def test_shots_are_lettered_as_the_examples_are(task, jsonl):
    jsonl("shots.jsonl", [{"question": "A metal?", "choices": ["tin", "oak"], "answer": 0}])
    first = preview(task([{"question": FRUIT, "choices": OPTIONS, "answer": "B"}], fewshot="shots.jsonl"))
    assert [turn["content"][:17] for turn in first.messages[:2]] == ["A metal?\n\nA. tin\n", "A"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Invert.", "input": "cold", "output": "hot"}, ("Invert.\n\ncold", "hot", "exact")),
        ({"instruction": "Coal?", "input": "", "output": "black"}, ("Coal?", "black", "exact")),
        ({"instruction": "When?", "context": "In May.", "response": "May"}, ("In May.\n\nWhen?", "May", "exact")),
        (
            {"question": "When?", "context": "In May.", "answers": {"text": ["May"]}},
            ("In May.\n\nWhen?", ["May"], "f1"),
        ),
        (
            {"paragraphs": [{"context": "In May.", "qas": [{"question": "When?", "answers": [{"text": "May"}] * 2}]}]},
            ("In May.\n\nWhen?", ["May"], "f1"),
        ),
        ({"prompt": "q", "completion": "a"}, ("q", "a", "exact")),
        ({"input": "Add 3 and 4", "a": 3, "b": 4, "expected": 7}, ("Add 3 and 4", 7, "exact")),
        ({"prompt": [user("q")], "completion": [assistant("a")]}, ("q", "a", "exact")),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ("q", "a", "exact")),
        ({"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, ("q", "a", "exact")),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}, ("q", "a", "exact")),
        (
            {"input": {"messages": [user("q")]}, "preferred_output": [assistant("a")], "non_preferred_output": []},
            ("q", "a", "exact"),
        ),
        ({"prompt": "q", "completion": "a", "label": True}, ("q", "a", "exact")),
        ({"question_id": 1, "turns": ["q", "and then?"], "reference": ["a", "b"]}, ("q", "a", "exact")),
        (
            {"request": {"messages": [user("q")]}, "response": {"choices": [{"message": assistant("a")}]}},
            ("q", "a", "exact"),
        ),
        ({"custom_id": "r1", "body": {"messages": [user("q")]}}, ("q", None, "exact")),
        ({"messages": [user("q"), assistant([{"type": "text", "value": "a"}])]}, ("q", "a", "exact")),
        (
            {"messages": [user("q"), assistant([{"type": "tool_call", "value": json.dumps(RING)}])], "tools": TOOLS},
            ("q", [RING], "tool_calls"),
        ),
        (
            {"messages": [user("q"), assistant(f"<tool_call>{json.dumps(RING)}</tool_call>")], "tools": TOOLS},
            ("q", [RING], "tool_calls"),
        ),
        ({"query": "q", "tools": '[{"name": "ring"}]', "answers": json.dumps([RING])}, ("q", [RING], "tool_calls")),
    ],
)
def test_a_shape_is_read(task, row, expected):
    assert seen(task([row])) == expected


@pytest.mark.parametrize(
    ("row", "prompt", "sent"),
    [
        ({"instruction": "Coal?", "input": "", "output": "black"}, "{{ instruction }}|{{ input }}", "Coal?|"),
        ({"question": "When?", "context": "In May.", "answer": "May"}, "{{ context }}|{{ input }}", "In May.|When?"),
        ({"question": FRUIT, "choices": {"text": OPTIONS}, "answer": "B"}, "{{ choices.text[1] }}", "plum"),
    ],
)
def test_a_task_with_its_own_prompt_keeps_its_requests(task, row, prompt, sent):
    assert prompts(task([row], prompt=prompt)) == [sent]


def test_a_rejected_answer_is_never_gold(jsonl, caplog):
    rows = [
        {"messages": [user("2 + 2?"), assistant("5")], "label": False},
        {"prompt": "2 + 3?", "completion": "6", "label": "false"},
        {"messages": [user("2 + 4?"), assistant("7", weight=0)]},
        {"messages": [user("3 + 3?"), assistant("6")], "label": True},
    ]
    assert [example.expected for example in load_examples(jsonl("d.jsonl", rows))] == ["6"]
    assert "3 rows were left out because the answer is marked as a bad one" in caplog.text
    pair = jsonl("p.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    with pytest.raises(DataError, match="never gold"):
        load_examples(pair, Columns(expected="rejected"))


def test_each_call_of_a_conversation_is_tested(task):
    call = assistant(None, tool_calls=[{"function": RING}])
    turns = [user("Ring"), call, {"role": "tool", "content": "ok"}, assistant("Done.")]
    prepared = task([{"id": "c", "messages": turns, "tools": TOOLS}])
    assert [(e.id, len(e.input), e.expected) for e in prepared.examples] == [("c/call-1", 1, [RING]), ("c", 3, [])]
    assert prepared.spec.cluster == "part_of"


def test_python_type_names_become_json_schema(task):
    properties = {"to": {"type": "float"}, "type": {"type": "List[int]"}, "any": {"type": "Any"}}
    tool = {"name": "heat", "parameters": {"type": "dict", "properties": properties}}
    [example] = task([{"input": "q", "tools": [tool], "expected": []}]).examples
    properties = {"to": {"type": "number"}, "type": {"type": "array"}, "any": {}}
    assert example.extra["tools"][0]["parameters"] == {"type": "object", "properties": properties}


@pytest.mark.parametrize("name", ["d.txt", "d.conll", "eng.testb"])
def test_conll_gives_text_with_spans(project, name):
    lines = "-DOCSTART- -X- O O\n\nNew NNP B-NP I-LOC\nYork NNP I-NP I-LOC\nOslo NNP I-NP B-LOC\n\nRain NN B-NP O\n"
    (project / name).write_text(lines)
    first, second = load_examples(project / name)
    assert (first.input, second.input, second.expected) == ("New York Oslo", "Rain", [])
    assert first.expected == [
        {"type": "LOC", "text": "New York", "start": 0, "end": 8},
        {"type": "LOC", "text": "Oslo", "start": 9, "end": 13},
    ]


@pytest.mark.parametrize(
    ("assertions", "right", "wrong"),
    [
        ("icontains:ciao,", "Ciao a te", "Salve"),
        ("contains: Ciao,", "Oh, Ciao", "ciao"),
        ("Note: 5,", "Note: 5", "Note: 55"),
        ('"contains-any:a1,b2",not-icontains:sorry', "x\nb2", "b2, Sorry"),
        (r"regex:^\d+$,starts-with:4", "42", "24"),
    ],
)
def test_promptfoo_assertions_become_checks(project, jsonl, assertions, right, wrong):
    (project / "d.csv").write_text(f"id,body,__expected1,__expected2\n1,a,{assertions}\n2,b,{assertions}\n")
    jsonl("o.jsonl", [{"id": 1, "output": right}, {"id": 2, "output": wrong}])
    [run] = slmgate.run("o.jsonl", data="d.csv").runs
    assert (run.metrics["score"], [example.id for example in slmgate.show(run.id).examples]) == (0.5, ["2"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "q", "__expected": "llm-rubric: is kind"}, "assertion 'llm-rubric'"),
        ({"messages": [user("q"), assistant([{"type": "audio"}])]}, "the gold would be empty"),
        ({"messages": [user("q"), assistant("<functioncall> x")], "tools": TOOLS}, "holds a call as text"),
        ({"input": " ", "expected": "a"}, "the input is empty"),
        ({"tokens": ["Oslo"], "ner_tags": [5]}, "Save the tags by name"),
        ({"paragraphs": [1]}, "shape 'SQuAD'"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(jsonl, row, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        load_examples(jsonl("d.jsonl", [row]))


def test_an_empty_prompt_is_an_error(task):
    with pytest.raises(DataError, match="'b': its prompt is empty"):
        prompts(task([{"id": "a", "input": "q", "n": 1}, {"id": "b", "input": "", "n": 2}]))


def test_a_saved_dataset_gives_the_names_of_its_classes(project):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}}}
    table = pyarrow.table({"text": ["Fine."], "label": [1]}, metadata={"huggingface": json.dumps(features)})
    (project / "ds/test").mkdir(parents=True)
    with pyarrow.ipc.new_stream(str(project / "ds/test/data.arrow"), table.schema) as writer:
        writer.write_table(table)
    (project / "ds/test/state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    (project / "ds/dataset_dict.json").write_text("{}")
    for reference in ("ds", "ds/test", "ds/test/data.arrow"):
        assert [(e.input, e.expected) for e in load_dataset(reference, project).examples] == [("Fine.", "good")]


def test_one_file_or_release_serves_two_tasks(task, jsonl):
    rows = [{"id": "1", "input": "Wake me", "gold": {"intent": "alarm"}, "meta": {"lang": "en", "turns": ["Hi"]}}]
    slmgate.data_add(jsonl("d.jsonl", rows), name="released", heldout=1)
    [plain] = task(rows, columns={"expected": "gold.intent", "slices": ["meta.lang"]}).examples
    [released] = task("released", columns={"input": "meta.turns.0", "expected": "meta.lang"}).examples
    assert (plain.expected, plain.slices) == ("alarm", ("lang:en",))
    assert (released.id, released.input, released.expected, released.split) == ("1", "Hi", "en", "heldout")


@pytest.mark.parametrize(
    ("keys", "warned"),
    [
        ({}, True),
        ({"prompt": "{{ Body }} {{ input }}"}, False),
        ({"columns": {"ignore": ["body"]}}, False),
        ({"scorers": [{"type": "python", "function": "grade.py:grade"}]}, False),
    ],
)
def test_a_column_of_text_that_nothing_uses_is_named(task, project, caplog, keys, warned):
    (project / "grade.py").write_text("def grade(output, example): return output in example['Body']")
    rows = [{"Body": "A shelf holds 9 jars.", "Question": "How many?", "Answer": "9", "Type": "sum"}]
    review(task(rows, **keys), show_first=False)
    assert ("the column `Body` is not sent" in caplog.text) == warned


def test_data_add_shows_the_first_example_that_is_not_held_out(cli, jsonl):
    rows = [{"question": "Secret?", "choices": OPTIONS, "answer": "A", "heldout": True}]
    rows += [{"question": FRUIT, "choices": OPTIONS, "answer": "B"}] * 3
    shown = cli("data", "add", jsonl("d.jsonl", rows), "--name", "d", "--heldout", 0).stdout
    assert all(part in shown for part in ("| B. plum", "gold      | B", "scorer    | choice", "2 distinct questions"))
    assert "Secret" not in shown


def test_a_group_stays_on_one_side_of_the_split(jsonl, project):
    def sides(languages, **options):
        rows = [{"input": f"{lang} {n}", "expected": "a", "meta": {"doc": n}} for n in range(60) for lang in languages]
        slmgate.data_add(jsonl("d.jsonl", rows), name="d", **options)
        return {(e.extra["meta"]["doc"], e.split) for e in load_dataset("d", project).examples}

    first = sides(["en", "de"], group="meta.doc", heldout=0.5)
    assert len(first) == 60
    assert {split for _, split in first} == {"dev", "heldout"}
    assert sides(["fr"], heldout=0.1) == first
    with pytest.raises(DataError, match="no example has a value for 'dco'"):
        sides(["fr"], group="dco")


def test_options_that_are_scored_by_likelihood_count_as_sent(task):
    rows = [{"question": "Which is wet?", "choices": ["rain", "sand"], "answer": "A"}]
    review(task(rows, prompt="Q: {{ input }}", choose="options"), show_first=False)
    with pytest.raises(DataError, match="the column `choices` is not sent"):
        review(task(rows, prompt="Q: {{ input }}", choose="letters"), show_first=False)


SYSTEM = {"role": "system", "content": "Be brief."}
ASK = [SYSTEM, user("q")]
ITEMS = [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": "a"}]}]
LOGS = {
    "JSON in texts": {"input": json.dumps(ASK), "output": json.dumps(assistant("a"))},
    "a message": {"input": {"messages": ASK}, "output": assistant("a")},
    "Chat Completions": {"request": {"messages": ASK}, "response": {"choices": [{"message": assistant("a")}]}},
    "Responses": {"request": {"model": "m", "instructions": "Be brief.", "input": "q"}, "response": {"output": ITEMS}},
    "Messages": {
        "request": {"system": [{"type": "text", "text": "Be brief."}], "messages": [user("q")]},
        "response": assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "a"}]),
    },
    "Ollama's chat": {"model": "m", "messages": ASK, "options": {"seed": 1, "top_k": 2}, "response": "a"},
    "Ollama's generate": {
        "request": {"model": "m", "system": "Be brief.", "prompt": "q"},
        "response": {"model": "m", "response": "a", "done": True},
    },
    "roles in capitals": {"input": [SYSTEM, user("q") | {"role": "User"}], "output": assistant("a", role="Assistant")},
    "a system column": {"system": "Be brief.", "query": "q", "response": "a"},
    "Langfuse": {
        "observations": [{"type": "SPAN", "input": "x"}, {"type": "GENERATION", "input": ASK, "output": assistant("a")}]
    },
    **{
        prompt[:12]: {"prompt": prompt, "completion": "a"}
        for prompt in (
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n",
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|><|start_header_id|>user"
            "<|end_header_id|>\n\nq<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
            "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nq [/INST]",
            "system\nBe brief.\nuser\nq\nassistant\n",
        )
    },
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_read_alike_as_data_traffic_and_outputs(task, project, name):
    first = preview(task([LOGS[name]]))
    assert (first.messages, first.expected) == (ASK, "a")
    assert [example.expected for example in load_traffic(project / "d.jsonl")] == ["a"]
    assert slmgate.run("d.jsonl", task="t").runs[0].metrics["score"] == 1


def annotated(*results, **data):
    return {"data": data or {"text": "In Oslo"}, "annotations": [{"result": list(results)}]}


OSLO = {"start": 3, "end": 7}
PLACE = {"from_name": "places", "value": {**OSLO, "labels": ["LOC"]}}
MOOD = {"from_name": "mood", "value": {"choices": ["calm"]}}


@pytest.mark.parametrize(
    "row",
    [
        {"text": "In Oslo", "label": [[3, 7, "LOC"]]},
        {"text": "In Oslo", "entities": [{"start_offset": 3, "end_offset": 7, "label": "LOC"}]},
        {"text": "In Oslo", "_task_hash": 1, "answer": "accept", "spans": [{**OSLO, "label": "LOC"}]},
        {"text": "I\u0301n Oslo", "label": [[4, 8, "LOC"]]},
        ["In Oslo", {"entities": [[3, 7, "LOC"]]}],
        annotated(PLACE),
    ],
)
def test_an_annotation_tools_spans_bring_their_prompt_and_scorer(task, row):
    asked, gold, scorer = seen(task([row, row]))
    assert ("The types are: LOC." in asked, gold, scorer) == (True, [[3, 7, "LOC"]], "spans")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (annotated(MOOD, review="q"), ("q", "calm", "exact")),
        ({"text": "q", "cats": {"bug": 1.0, "idea": 0.0}}, ("q", "bug", "exact")),
        ({"text": "q", "cats": {"bug": 1.0, "idea": 1.0}}, ("q", ["bug", "idea"], "spans")),
        ({"text": "q", "label": ["bug", "idea"]}, ("q", ["bug", "idea"], "spans")),
        ({"rasa_nlu_data": {"common_examples": [{"text": "q", "intent": "a", "entities": []}]}}, ("q", "a", "exact")),
        ({"messages": [user("q"), assistant("b")], "response": "b", "labels": "a"}, ("q", "a", "exact")),
        ({"prompt": "q", "predict": "b", "label": "a"}, ("q", "a", "exact")),
        ({"prompt": "user\nname is wrong", "label": "a"}, ("user\nname is wrong", "a", "exact")),
    ],
)
def test_a_label_is_found(task, row, expected):
    assert seen(task([row])) == expected


def test_rasas_examples_lose_their_markup_and_no_stays_a_word(project):
    (project / "nlu.yml").write_text("nlu:\n- intent: no\n  examples: |\n    - not [Oslo](city)\n- regex: x\n")
    assert [(e.input, e.expected) for e in load_examples(project / "nlu.yml")] == [("not Oslo", "no")]


def test_characters_are_joined_without_spaces_and_a_hashtag_is_no_comment(project):
    (project / "d.conll").write_text("# note\n去 O\n北 B-LOC\n京 I-LOC\n\n#oslo B-LOC\nnow O\n", encoding="utf-8")
    read = [(e.input, e.expected[0]["text"]) for e in load_examples(project / "d.conll")]
    assert read == [("去北京", "北京"), ("#oslo now", "#oslo")]


def test_all_the_right_letters_are_needed(task, jsonl):
    golds, said = (["A", "C"], "AB", "A, B", "B", "BC"), ("AC", "A and B", "A", "B, C", "Answer: C, B")
    task([{"id": n, "question": f"q{n}", "choices": OPTIONS, "answer": gold} for n, gold in enumerate(golds)])
    jsonl("o.jsonl", [{"id": n, "output": text} for n, text in enumerate(said)])
    assert {example.id for example in slmgate.show(slmgate.run("o.jsonl").runs[0].id).examples} == {"2", "3"}


@pytest.mark.parametrize(
    ("rows", "keys", "remedy", "gold"),
    [
        ([{"question": "q", "answer": "b", "ground_truth": "a"}], {}, {"expected": "ground_truth"}, "a"),
        ([{"prompt": "q", "response": "b", "reference": "a"}], {}, {"expected": "reference"}, "a"),
        ([{"messages": [user("q"), assistant("b")], "ideal": "a"}], {}, {"expected": "messages.-1"}, "b"),
        ([{"text": f"q{n}", "answer": "ok", "topic": f"t{n}"} for n in range(5)], {}, {"expected": "topic"}, "t0"),
        ([{"text": "q", "_task_hash": 1, "label": "a", "answer": "accept"}], {}, {"expected": "label"}, "a"),
        ([{"text": "q", "cats": ["a"]}, {"text": "r", "entities": []}], {}, {"expected": "cats"}, "a"),
        ([annotated(MOOD), annotated(PLACE)], {}, {"expected": "mood"}, ["calm"]),
        ([{"train": [["x", "b"]], "test": [["q", "a"]]}], {}, {"rows": "test"}, "a"),
        ([{"id": 1, "ask": {"words": "q"}, "gold": "a"}], {}, {"input": "ask.words"}, "a"),
        (
            [{"question": "q", "context": "It rains in May.", "gold": "a"}],
            {"prompt": "{{ input }}"},
            {"ignore": ["context"]},
            "a",
        ),
        ([{"question": "q", "choices": list(range(27)), "gold": "a"}], {}, {"ignore": ["choices"]}, "a"),
    ],
)
def test_what_is_unclear_stops_with_a_remedy_that_works(task, rows, keys, remedy, gold):
    with pytest.raises(DataError) as refusal:
        review(task(rows, **keys), show_first=False)
    assert f"columns: {remedy}".replace("'", "") in str(refusal.value)
    settled = task(rows, **keys, columns=remedy)
    review(settled, show_first=False)
    assert settled.examples[0].expected == gold


def test_a_path_can_be_an_expression(task):
    row = {"turns": [{"by": "bot", "text": "a"}, {"by": "me", "text": "q"}], "tags": [{"name": "x"}, {"name": "y"}]}
    columns = {"input": "turns[?by=='me'].text | [0]", "expected": "turns[0].text", "slices": ["tags[].name"]}
    [example] = task([row], columns=columns).examples
    assert (example.input, example.expected, example.slices) == ("q", "a", ("name:x", "name:y"))
