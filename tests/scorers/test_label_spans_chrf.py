import json

import pytest
from support.scoring import example, outcome, scoring

from slmgate.errors import DataError
from slmgate.records import Generation

INTENTS = {"type": "label", "labels": ["card_arrival", "refund", "a: b"]}
TEXT = "Ann flew to New York"
GOLD = [
    {"type": "PER", "text": "Ann", "start": 0, "end": 3},
    {"type": "LOC", "text": "New York", "start": 12, "end": 20},
]
FORMS = [
    GOLD,
    {"intent": "fly", "entities": [{"entity": "LOC", "value": "New York"}, {"label": "per", "word": "Ann"}]},
    [{"entity": "Ann", "type": "PER", "start": 1, "end": 99}, {"entity_group": "LOC", "start": 12, "end": 20}],
    [[0, 3, "PER"], [12, 20, "LOC"]],
    [["Ann", "PER"], ["LOC", "New York"]],
    {"PER": ["Ann"], "LOC": "New York", "ORG": None},
    [{"PER": "Ann"}, {"LOC": "New York"}],
    ["B-PER", "O", "O", "B-LOC", "I-LOC"],
    "I-PER O O I-LOC I-LOC",
    "S-PER O O B-LOC E-LOC",
    "[Ann](PER) flew to [New York](LOC)",
    "[PER : Ann] flew to [LOC : New York]",
    "<PER>Ann</PER> flew to <LOC>New York</LOC>",
    "- PER: Ann\n- LOC: New York\n- ORG: none",
    f"Here they are:\n```json\n{json.dumps(GOLD)}\n```",
]


def spans(gold, answer, text=TEXT):
    return outcome("spans", example(gold, text), answer if isinstance(answer, str) else json.dumps(answer))


@pytest.mark.parametrize(
    "text",
    [
        "card_arrival",
        "**Card arrival.**",
        "Intent: card-arrival",
        '{"intent": "card_arrival"}',
        "card_arrival\nAs it is late",
    ],
)
def test_reads_a_label(text):
    assert outcome(INTENTS, "card_arrival", text).scores == {"score": 1, "outside_labels": 0}


@pytest.mark.parametrize("text", ["not card_arrival", "card_arrival or refund", "card_arrival\nrefund", "card", ""])
def test_anything_else_is_outside_the_labels(text):
    found = outcome(INTENTS, "card_arrival", text)
    assert (found.scores, found.counts) == ({"score": 0, "outside_labels": 1}, {"label": {"gold.card_arrival": 1}})


def test_an_answer_that_never_came_still_counts_against_recall():
    assert outcome(INTENTS, "refund", Generation("", "context_overflow")).counts == {"label": {"gold.refund": 1}}


def test_counts_are_the_mean_over_repeats():
    case = example("refund")
    [found] = scoring([INTENTS], [case]).outcomes([case], [[Generation("refund"), Generation("a: b")]])
    assert found.counts["label"] == {"gold.refund": 1, "said.refund": 0.5, "hits.refund": 0.5, "said.a: b": 0.5}


@pytest.mark.parametrize(
    ("scorer", "gold"), [(INTENTS, "refnd"), ("label", ["a"]), ("spans", [0, 1]), ("spans", "O O")]
)
def test_a_gold_that_cannot_be_graded_names_its_example(scorer, gold):
    with pytest.raises(DataError, match="example 'e-1'"):
        outcome(scorer, gold, "a")


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_reads_spans_in_each_form_as_gold_and_as_answer(form):
    assert spans(GOLD, form).scores == spans(form, GOLD).scores == {"score": 1}


@pytest.mark.parametrize(
    ("answer", "value", "failure"),
    [
        ({"PER": "Ann"}, 2 / 3, "missed span"),
        ({"PER": ["Ann", "Ann"], "LOC": "New York"}, 0.8, "extra span"),
        ({"PER": "Ann", "LOC": "York"}, 0.5, "wrong span boundary"),
        ({"PER": "Ann", "CITY": "New York"}, 0.5, "wrong span type"),
        ('[{"type": "PER", "text": "Ann"}', 0, "unreadable spans"),
    ],
)
def test_spans_earn_partial_credit(answer, value, failure):
    found = spans(GOLD, answer)
    assert (found.scores["score"], found.failure) == (pytest.approx(value), failure)


def test_no_spans_must_be_said():
    assert [spans([], text).scores["score"] for text in ("[]", "None.", TEXT, "", "Hm")] == [1, 1, 1, 0, 0]


def test_true_offsets_tell_two_equal_words_apart():
    assert spans("B-X O", "O B-X", "go go").scores["score"] == 0


def test_fields_gives_the_share_of_items_that_are_right():
    scorer, gold = {"type": "fields", "fields": {"order": "normalized"}}, {"order": {"lines": ["a", "b", "c", "d"]}}
    shares = [
        outcome(scorer, gold, json.dumps({"order": {"lines": lines}})).scores["items.order.lines"]
        for lines in (["A", "b", "c", "d"], ["D", "a"], list("abcdefgh"), ["a"] * 4, None)
    ]
    assert shares == [1, 0.5, 0.5, 0.25, 0]


@pytest.mark.parametrize(
    ("scorer", "gold", "output", "right"),
    [
        ("spans", ["O", "O", "O", "B", "I"], "O O O B I", 1),
        ("spans", ["O", "O", "O", "B", "I"], '["I", "B", "O", "O", "O"]', 0),
        ("spans", ["billing", "refund"], "refund, billing.", 1),
        ("spans", ["billing"], "<answer>billing</answer>", 1),
        ("spans", ["B", "E"], '["E", "B"]', 1),
        (INTENTS, "refund", "It fits best.\n<answer>refund</answer>", 1),
        (INTENTS, "refund", "<answer>refund</answer> <answer>card_arrival</answer>", 0),
        (INTENTS, "refund", '{"queue": "refund", "confidence": 0.9}', 1),
        (INTENTS, "refund", '{"label": "other", "runner_up": "refund"}', 0),
        (INTENTS, "refund", '{"first": "refund", "second": "card_arrival"}', 0),
    ],
)
def test_labels_and_tags_as_models_write_them(scorer, gold, output, right):
    assert outcome(scorer, example(gold, TEXT), output).scores["score"] == right
